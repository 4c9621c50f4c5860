"""A node's part in running each shell script once for all nodes of a kind.

The action plugin first calls with `ask`. A node that lacks a result then names it, and runs nothing. Of the nodes that
name the same, one is called with `make`, and answers with an archive. All are then called with that.
"""

from __future__ import annotations

import base64
import io
import json
import tarfile
from typing import Any, Iterable, Mapping

from .._base.errors import FleetError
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
            blobs.receive(self.order["archive"])
            self.received = json.loads(blobs.read(self.order["index"]))

    def before_running(self, key: str) -> None:
        if self.order.get("ask"):
            raise Due(key)

    def note(self, key: str, result: Any, contents: Iterable[str]) -> None:
        self._used.setdefault(key, []).append(result)
        self._contents.update(contents)

    def hand_over(self) -> None:
        if not self.order.get("make"):
            return
        if self.keeps:  # the answer may be lost
            self.blobs.keep([*self._contents, *(MEMO + key for key in self._used)])
        index, archive = self.blobs.add_bytes(json.dumps(self._used).encode()), io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as members:
            for sha in sorted({index, *self._contents}):
                members.add(self.blobs.path(sha), sha)
        made = {"index": index, "archive": base64.b64encode(archive.getvalue()).decode()}
        raise FleetError("The scripts' results are ready for the other nodes. Run again.", script_results=made)


class Due(FleetError):
    """No step's problem: it ends the call."""

    def __init__(self, key: str) -> None:
        super().__init__("A script has yet to run. Run again.", script_due=key)
