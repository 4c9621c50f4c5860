"""All that a run knows of one host. Steps write it, and the plan and the report read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Dict, List, Optional

from ...module_utils._operations.acceptance import Watch
from ...module_utils._operations.revert import Cause
from ...module_utils._operations.status import Reading
from ...module_utils._operations.todo import Prepared
from ...module_utils._records.service import Intent
from ...module_utils._verify.agreement import Agreement
from ...module_utils._verify.snapshot import Snapshot
from .._inputs.settings import Hook, Settings
from .comparison import Comparison


class Progress(Enum):
    IDLE = "idle"  # it has nothing to do
    WAITING = "waiting"  # for its turn
    MOVING = "moving"  # it is its turn
    DONE = "done"
    FAILING = "failing"  # it has failed in its turn or after it, and is yet to revert
    REVERTING = "reverting"
    ENDED = "ended"  # it has failed or was undone, and the run does no more for it
    BROKEN = "broken"  # reverting failed too
    UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class Note:
    """The end of a playbook that has one step."""

    result: str
    summary: str
    release: Optional[str] = None
    details: List[str] = field(default_factory=list)  # lines above the nodes' own, once for all that have the same
    data: Dict[str, Any] = field(default_factory=dict)  # published with the node's result


@dataclass
class Outcome:
    host: str
    settings: Optional[Settings] = None
    intent: Optional[Intent] = None
    progress: Progress = Progress.IDLE
    snapshot: Optional[Snapshot] = None  # the latest
    reading: Optional[Reading] = None
    facts: Optional[Dict[str, Any]] = None
    note: Optional[Note] = None
    log: Optional[str] = None
    # Preparation
    prepared: Optional[Prepared] = None
    left_out: List[str] = field(default_factory=list)
    untested: List[str] = field(default_factory=list)
    # Its turn
    is_canary: bool = False
    hook: Optional[Hook] = None  # that is to run now
    watch: Optional[Watch] = None  # the server that this run has verified
    speed: Optional[Dict[str, float]] = None
    slowdown: Optional[float] = None  # against the last good release, as a factor
    agreement: Optional[Agreement] = None
    load: Optional[Dict[str, float]] = None
    seconds: Dict[str, float] = field(default_factory=dict)
    comparison: Optional[Comparison] = None
    needs_closing: bool = False
    notes: List[str] = field(default_factory=list)  # sentences for the report, such as on requests that were cut
    # As one of a replica's hosts
    unit: List[str] = field(default_factory=list)  # all of them. The first stands for them in the plan.
    unit_kinds: str = ""
    rejoins: bool = False  # it restarts only because another does
    is_midway: bool = False  # it has stopped, and its new server is not accepted yet
    is_started: bool = False  # and is yet to be verified
    started: Optional[int] = None  # that process
    fails_with_unit: bool = False
    # Failure
    failure: Optional[str] = None
    cause: Cause = Cause.STEP
    reverting_to: Optional[Prepared] = None
    reverted_to: Optional[Prepared] = None  # only where that replaced the server or the files
    second_failure: Optional[str] = None
    before_undo: Optional[Progress] = None  # set once an undo is tried, which may find nothing to take back

    @property
    def is_available(self) -> bool:
        return self.progress is not Progress.UNREACHABLE and self.snapshot is not None and self.snapshot.is_available

    @property
    def group(self) -> tuple[str, ...] | None:
        """The nodes that one canary stands for."""
        return (self.prepared.kind, self.prepared.configuration, self.unit_kinds) if self.prepared else None

    @property
    def leads(self) -> bool:
        return self.unit[:1] in ([], [self.host])

    @property
    def runs_headless(self) -> bool:
        return bool(self.snapshot and self.snapshot.rank and self.snapshot.rank.number)

    def fail(self, message: str, cause: Cause = Cause.STEP) -> None:
        """The one way in which a host fails, whatever it was doing."""
        self.hook = self.watch = None
        if self.failure is None:
            may_have_moved = self.progress in (Progress.MOVING, Progress.DONE, Progress.REVERTING) or self.reverted_to
            self.failure, self.cause = message, cause
            self.progress = Progress.FAILING if may_have_moved else Progress.ENDED
        else:
            self.second_failure, self.progress = message, Progress.BROKEN

    def lose(self, message: str) -> None:
        self.fail(message)
        self.progress = Progress.UNREACHABLE
