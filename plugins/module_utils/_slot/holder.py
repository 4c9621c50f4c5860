"""Which run has the node, from before it leaves service until its new server has settled.

The store's lock lasts for one call, and this spans many. A run that dies cannot let go, so the next one decides whether
it is gone, and names it in `replaces`. Should it have been alive after all, its next call is refused.
"""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Iterator, Optional

from .._base.errors import FleetError
from .._store import codec
from .._store.store import Store

FILE = "holder.json"


@dataclass(frozen=True)
class Run:
    """One ansible-playbook process."""

    id: str
    who: str
    machine: str  # equal for runs that see each other's processes, and empty where that is unknown
    pid: int
    start: int
    replaces: Optional[str] = None
    host: str = ""  # what its inventory calls this node

    @property
    def name(self) -> str:
        """For a record that outlasts the process."""
        return self.who.replace(f" (pid {self.pid})", "")


@dataclass(frozen=True)
class Holder:
    run: Run
    active: bool  # otherwise it was only the last


def read(store: Store) -> Holder | None:
    return store.read_disposable(Holder, FILE)


def is_last(store: Store, run: Run) -> bool:
    """Whether nobody has taken the node since `run` did."""
    holder = read(store)
    return holder is not None and holder.run.id == run.id


def last_name(store: Store) -> str:
    holder = read(store)
    return f"The run of {holder.run.who}" if holder else "Another run"


def refuse_if_held(store: Store, run: Run) -> None:
    holder = read(store)
    if holder and holder.run.replaces == run.id:
        refuse_if_overtaken(store, run)
    if holder and holder.active and holder.run.id not in (run.id, run.replaces):
        raise FleetError(
            f"The run of {holder.run.who} holds this node, so it was not touched. Run again when that has ended.",
            held_by=codec.encode(holder.run),
            idle=idle(store),
        )


def refuse_if_overtaken(store: Store, run: Run) -> None:
    if not is_last(store, run):
        raise FleetError(f"{last_name(store)} has taken this node over, and it is left to that run.")


def take(store: Store, run: Run) -> None:
    refuse_if_held(store, run)
    store.write(Holder(run, active=True), FILE)


def let_go(store: Store, run: Run) -> None:
    """The caller holds the store's lock."""
    if is_held_by(store, run):
        store.write(Holder(run, active=False), FILE)


def is_held_by(store: Store, run: Run) -> bool:
    holder = read(store)
    return holder is not None and holder.active and holder.run.id == run.id


@contextmanager
def attending(store: Store, run: Run) -> Iterator[None]:
    """Around work that takes no lock: shows that `run` is alive, without needing any space on the disk."""
    refuse_if_overtaken(store, run)
    with open(store.path(FILE), "rb") as stream:
        fcntl.flock(stream, fcntl.LOCK_SH)
        try:
            yield
        finally:
            os.utime(stream.fileno())


def idle(store: Store) -> float:
    """Seconds since the holder's last call ended."""
    with open(store.path(FILE), "rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return 0
        return abs(time.time() - os.fstat(stream.fileno()).st_mtime)
