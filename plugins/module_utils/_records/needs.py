"""What a node answers while it cannot prepare a release. The controller serves that, and asks again."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Callable, List

from .._base.errors import FleetError
from .._store import codec


class Need(Enum):
    RUNTIME = "runtime"  # the environment of a lock, or an image
    BLOBS = "blobs"  # the packs' files
    SCRIPT = "script"  # the result of a shell step
    HASHES = "hashes"  # of a model's files, which are too large to read under the store's lock


@dataclass(frozen=True)
class Needs:
    what: Need
    otherwise: str  # the error, if it is not served
    key: str = ""  # equal on the nodes for which one can do the work
    names: List[str] = field(default_factory=list)  # hashes of blobs, or paths of files
    size: int = 0  # of those files
    made: str = ""  # by the node that has run the scripts for the others: their results, as a parcel in base64


class Lacking(FleetError):
    """Carries a need out of an assembly, to `answer`. Where nothing serves needs, it is an error like any other."""

    def __init__(self, needs: Needs) -> None:
        super().__init__(needs.otherwise, needs=codec.encode(needs))
        self.needs = needs


def answer(work: Callable[[], object]) -> dict[str, Any]:
    """A module's result: that of `work`, or what it needs first."""
    try:
        result = work()
    except Lacking as lacking:
        result = lacking.needs
    encoded: dict[str, Any] = codec.encode(result)
    return {"changed": False, "needs": encoded} if isinstance(result, Needs) else encoded
