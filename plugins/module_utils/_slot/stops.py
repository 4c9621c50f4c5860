"""Which servers of the fleet are stopped. Every node is told, since one that is switched off cannot say so itself.

Each server has a file of its own, so that telling a node needs no lock.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Optional

from .._base import digests, paths
from .._records.service import Stop
from .._store.store import Store

FOLDER = "stops"


@dataclass(frozen=True)
class News:
    host: str  # its inventory name
    stop: Optional[Stop]  # None once it has ended
    time: float  # of the stop, by that node's clock. Its end counts as just later.


def read(store: Store) -> list[News]:
    names = paths.names(store.path(FOLDER))
    found = (store.read_disposable(News, FOLDER, name) for name in names if name.endswith(".json"))
    return list(filter(None, found))


def keep(store: Store, news: list[News]) -> None:
    """Unless it knows better. Only a node that has state of ours keeps any."""
    newest = latest([*read(store), *news])
    for each in news:
        if store.exists and newest[each.host] == each:
            store.write(each, FOLDER, f"{digests.of_value(each.host)[:12]}.json")


def latest(heard: Iterable[News]) -> dict[str, News]:
    """By host. A node that was off has missed some."""
    return {each.host: each for each in sorted(heard, key=lambda each: each.time)}
