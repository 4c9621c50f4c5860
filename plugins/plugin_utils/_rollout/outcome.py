"""All that a run knows of one host. Steps write it, and the plan and the report read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Dict, List, Optional

from ...module_utils._operations.status import Reading
from ...module_utils._operations.todo import Prepared
from ...module_utils._records.calls import Cause, Event, Rehearsed, Watch
from ...module_utils._records.service import Stop
from ...module_utils._slot.stops import News
from ...module_utils._verify.agreement import Agreement
from ...module_utils._verify.snapshot import Snapshot
from .._inputs.settings import Hook, Settings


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
class Verdict:
    """A host's line of the report."""

    result: str
    summary: str
    release: Optional[str] = None  # where the run has not looked at the server
    details: List[str] = field(default_factory=list)  # lines above the nodes' own, once for all that have the same
    data: Dict[str, Any] = field(default_factory=dict)  # published with the node's result


@dataclass
class Turn:
    is_canary: bool = False
    hook: Optional[Hook] = None  # that is to run now
    watch: Optional[Watch] = None  # the server that this run has verified
    sentries: int = 0  # that were placed so far
    needs_closing: bool = False


@dataclass
class Measured:
    speed: Optional[Dict[str, float]] = None
    slowdown: Optional[float] = None  # against the last good release, as a factor
    agreement: Optional[Agreement] = None
    load: Optional[Dict[str, float]] = None
    seconds: Dict[str, float] = field(default_factory=dict)  # of the switch


@dataclass
class Replica:
    """The hosts that take one turn, restart together and fail together. Mostly that is one."""

    hosts: List[str] = field(default_factory=list)  # the first stands for them in the plan
    kinds: str = ""
    stopped_on: Optional[str] = None  # a host without which the others cannot start
    rejoins: bool = False  # this host restarts only because another does
    is_midway: bool = False  # it has stopped, and its new server is not accepted yet
    is_started: bool = False  # and is yet to be verified
    started: Optional[int] = None  # that process


@dataclass
class Failure:
    message: str
    then: Optional[str] = None  # a second one, on the way back
    is_shared: bool = False  # with the host of its replica that has failed


@dataclass
class WayBack:
    cause: Cause = Cause.STEP
    target: Optional[Prepared] = None
    reached: Optional[Prepared] = None  # only where that replaced the server or the files
    before_undo: Optional[Progress] = None  # set once an undo is tried, which may find nothing to take back


@dataclass
class Variant:
    name: str
    release: str = ""
    differences: List[str] = field(default_factory=list)  # from the release that was found
    rounds: List[Dict[str, float]] = field(default_factory=list)
    agreement: Optional[Agreement] = None
    failure: Optional[str] = None


@dataclass
class Comparison:
    found: str  # the release that the node had
    variants: List[Variant]


@dataclass
class Outcome:
    host: str
    verb: str = ""
    play: str = ""  # tells the playbooks of one run apart
    address: Optional[str] = None  # at which Ansible reaches it, unless it is the controller
    settings: Optional[Settings] = None
    progress: Progress = Progress.IDLE
    snapshot: Optional[Snapshot] = None  # the latest
    may_be_off: bool = False  # if it is stopped, since the playbook then has nothing to do there
    heard: List[News] = field(default_factory=list)  # of the fleet's stops, where there is no snapshot
    heard_stop: Optional[Stop] = None  # of a host that is off, as the others know it
    awaits_model: bool = False  # before it is staged
    reading: Optional[Reading] = None
    prepared: Optional[Prepared] = None
    kernels: Rehearsed = field(default_factory=lambda: Rehearsed([], []))
    replica: Replica = field(default_factory=Replica)
    turn: Turn = field(default_factory=Turn)
    measured: Measured = field(default_factory=Measured)
    comparison: Optional[Comparison] = None
    failure: Optional[Failure] = None
    way_back: WayBack = field(default_factory=WayBack)
    verdict: Optional[Verdict] = None  # of a playbook that takes no turns
    noted: Optional[str] = None  # the result that the node's history has of this playbook
    events: Optional[List[Event]] = None  # that history
    notes: List[str] = field(default_factory=list)  # sentences for the report, such as on requests that were cut

    @property
    def is_available(self) -> bool:
        return self.progress is not Progress.UNREACHABLE and self.snapshot is not None and self.snapshot.is_available

    @property
    def group(self) -> tuple[str, ...] | None:
        """The nodes that one canary stands for."""
        return (self.prepared.kind, self.prepared.configuration, self.replica.kinds) if self.prepared else None

    @property
    def members(self) -> list[str]:
        return self.replica.hosts or [self.host]

    @property
    def leads(self) -> bool:
        return self.members[0] == self.host

    @property
    def stop(self) -> Stop | None:
        return self.snapshot.stop if self.snapshot else self.heard_stop

    @property
    def is_passed_over(self) -> bool:
        return bool(self.replica.stopped_on or (self.stop and not (self.prepared and self.prepared.todo)))

    @property
    def runs_headless(self) -> bool:
        return bool(self.snapshot and self.snapshot.rank and self.snapshot.rank.number)

    def fail(self, message: str, cause: Cause = Cause.STEP) -> None:
        """The one way in which a host fails, whatever it was doing."""
        self.turn.hook = self.turn.watch = None
        if self.failure:
            self.failure.then, self.progress = message, Progress.BROKEN
            return
        may_have_moved = self.progress in (Progress.MOVING, Progress.DONE, Progress.REVERTING) or self.way_back.reached
        self.failure, self.way_back.cause = Failure(message), cause
        self.progress = Progress.FAILING if may_have_moved else Progress.ENDED

    def lose(self, message: str) -> None:
        self.fail(message)
        self.progress = Progress.UNREACHABLE
