"""A node's part in running each shell script once for all nodes of a kind.

The controller first calls with `ask`. A node that lacks a result then names it, and runs nothing. Of the nodes that
name the same, one is called with `make`, and answers with a parcel. All are then called with that.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from .._records.needs import Lacking, Need, Needs
from .._store import parcels
from .._store.blobs import MEMO, Blobs


class Sharing:
    """`keeps` is whether a result may be stored as soon as it is made, and `kind` the node's kind, if that is known."""

    def __init__(
        self, blobs: Blobs, order: Mapping[str, Any] | None = None, keeps: bool = False, kind: str = ""
    ) -> None:
        self.blobs, self.order, self.keeps, self.kind = blobs, order or {}, keeps, kind
        self._used: dict[str, list[Any]] = {}
        self._contents: set[str] = set()
        self.received: dict[str, list[Any]] = {}
        if "archive" in self.order:
            self.received = blobs.receive_made(self.order["archive"])

    def before_running(self, key: str) -> None:
        if self.order.get("ask"):
            raise _due(key)

    def note(self, key: str, result: Any, contents: Iterable[str]) -> None:
        self._used.setdefault(key, []).append(result)
        self._contents.update(contents)

    def hand_over(self) -> None:
        if not self.order.get("make"):
            return
        if self.keeps:  # the answer may be lost
            self.blobs.keep([*self._contents, *(MEMO + key for key in self._used)])
        raise _due(made=parcels.for_others(self._used, {sha: self.blobs.path(sha) for sha in sorted(self._contents)}))


def _due(key: str = "", made: str = "") -> Lacking:
    return Lacking(Needs(Need.SCRIPT, "A script has yet to run. Run again.", key, made=made))
