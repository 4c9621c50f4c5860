"""One call of a run to a node. Every operation takes this first, and may be repeated after a lost connection."""

from __future__ import annotations

import json
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Iterator, Mapping, TypeVar, cast

from .._base import detached, durable, processes
from .._base.errors import FleetError
from .._base.module import explain
from .._records.calls import Said
from .._slot import holder
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import codec
from .._store.store import LOCK_TIMEOUT, Store
from .._verify.snapshot import Patience

_T = TypeVar("_T")
DRAIN_NEWS = 10  # seconds after which a call returns to say how its drain stands


class Diary:
    """Lets a repeated call follow the drain that an earlier one has begun. The state folder may be about to go."""

    def __init__(self, token: str) -> None:
        self.path, self.told = os.path.join(tempfile.gettempdir(), f"fleetops-vllm-drain-{token}"), 0

    def tell(self, requests: int) -> None:
        if requests != self.told:
            self.told = requests
            self._write(requests=requests)

    def end(self, outcome: dict[str, Any]) -> dict[str, Any]:
        if self.last():
            self._write(outcome=outcome)
        return outcome

    def last(self) -> dict[str, Any]:
        with suppress(FileNotFoundError), open(self.path, encoding="utf-8") as stream:
            lines = stream.read().split("\n")[:-1]
            return json.loads(lines[-1]) if lines and os.fstat(stream.fileno()).st_uid == os.geteuid() else {}
        return {}

    def follow(self, meanwhile: Callable[[], None]) -> dict[str, Any] | None:
        """The outcome, unless there is no such drain, or it was killed."""
        while "requests" in (last := self.last()) and processes.get(last["pid"]):
            meanwhile()
            time.sleep(0.1)
        return self.last().get("outcome")

    def _write(self, **entry: object) -> None:
        flags = os.O_WRONLY | os.O_APPEND | (0 if self.last() else os.O_CREAT | os.O_EXCL)
        with suppress(OSError), open(os.open(self.path, flags, 0o600), "w", encoding="utf-8") as stream:
            detached.keep_sources()
            stream.write(json.dumps({**entry, "pid": os.getpid()}) + "\n")


@dataclass
class Visit:
    store: Store
    run: Run
    patience: Patience
    secrets: Mapping[str, str]  # today's, which need not be those of the server
    check_mode: bool
    diary: Diary
    said: Said = field(default_factory=Said)

    @contextmanager
    def slot(self) -> Iterator[Slot]:
        """Locked, unless another run holds the node."""
        with Slot.locked(self.store, self.check_mode) as slot:
            if not self.check_mode:
                holder.refuse_if_held(self.store, self.run)
            yield slot

    def slot_after_drain(self, timeout: float) -> ContextManager[Slot]:
        """The same call, whose connection was lost, may still be draining."""
        holder.refuse_if_held(self.store, self.run)
        with self.store.locked(create=False, timeout=timeout + LOCK_TIMEOUT):
            return self.slot()

    def take(self) -> None:
        holder.take(self.store, self.run)

    def attending(self) -> ContextManager[None]:
        return holder.attending(self.store, self.run)

    def outcome(self, work: Callable[[], object]) -> dict[str, Any]:
        """Its answer or its error as JSON, with what was said."""
        try:
            return {"answer": codec.encode(work()), "said": codec.encode(self.said)}
        except FleetError as error:
            return {"error": str(error), "details": error.details, "said": codec.encode(self.said)}
        except OSError as error:
            return {"error": explain(error), "details": {}, "said": codec.encode(self.said)}

    def outliving(self, kind: type[_T], work: Callable[[], _T]) -> _T:
        """For work that must not end with the connection."""
        diary, deadline = self.diary, time.monotonic() + DRAIN_NEWS

        def meanwhile() -> None:
            if time.monotonic() >= deadline and (requests := diary.last().get("requests")):
                raise FleetError("The server is still draining.", draining=requests)

        outcome = diary.follow(meanwhile) or detached.run(lambda: diary.end(self.outcome(work)), meanwhile)
        if diary.last():
            durable.remove(diary.path)
        self.said = codec.decode(Said, outcome["said"])
        return answer_of(kind, outcome)


def answer_of(kind: type[_T], outcome: Mapping[str, Any]) -> _T:
    if "error" in outcome:
        raise FleetError(outcome["error"], **outcome["details"])
    return cast(_T, None) if outcome["answer"] is None else codec.decode(kind, outcome["answer"])
