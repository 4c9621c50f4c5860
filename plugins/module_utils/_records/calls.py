"""What a rollout asks of a node, and the answers that hold no finding of another layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Dict, List, Optional

from .service import Act, Intent, Stop


@dataclass
class Said:
    """What a call has to say beside its answer, or its error."""

    warnings: List[str] = field(default_factory=list)
    notes: List[str] = field(default_factory=list)  # sentences for the report, such as on requests that were cut


@dataclass(frozen=True)
class Event:
    """One playbook's part in a node's history."""

    id: str  # the same on all its nodes
    verb: str
    who: str
    result: str = ""  # empty until it has ended
    act: str = ""
    label: str = ""
    reason: str = ""
    commit: str = ""  # the inventory's
    release: Optional[str] = None
    changes: str = ""
    failure: str = ""
    time: float = 0  # the node's


@dataclass(frozen=True)
class Expected:
    """The inventory's server, by which a run's first call tells a new node from a mistyped state folder."""

    python: Optional[str]
    env: Dict[str, Any]
    host: str
    port: int


@dataclass(frozen=True)
class Rehearsed:
    left_out: List[str]  # optional kernels, each with its reason
    untested: List[str]


@dataclass(frozen=True)
class Allowed:
    """Today, whatever a kept release was deployed with."""

    overwrite_edits: bool
    force: bool
    unauthenticated: bool


@dataclass(frozen=True)
class Rollback:
    act: Act
    as_of: float
    commit: Optional[str]  # the node's, when its history was read
    rehearse_only: bool
    allowed: Allowed


class Cause(Enum):
    STEP = "step"  # a hook failed, or a step was refused. A server that was verified and answers stays.
    SERVER = "server"  # it failed its checks, or did not stay well
    UNDO = "undo"  # the deploy failed elsewhere


@dataclass(frozen=True)
class Revert:
    failed: Optional[str]  # the release
    act: str
    cause: Cause = Cause.STEP
    was_in_service: bool = False  # with this act, before this run
    stop: Optional[Stop] = None  # that a start has ended, and that stands again


@dataclass(frozen=True)
class Line:
    """Of vllm_load's file."""

    number: int
    path: str
    body: Dict[str, Any]


@dataclass(frozen=True)
class Inquiry:
    """For an old server whose answers are not known."""

    timeout: float  # for each of its numbers, its features and the lines
    expect_change: bool = False
    lines: List[Line] = field(default_factory=list)


@dataclass(frozen=True)
class Switch:
    release: str
    act: Act
    intent: Intent
    restarts: bool = True  # False only takes up a server that runs the release already
    drain_timeout: float = 0
    self_test_timeout: float = 600
    token: str = ""
    inquiry: Optional[Inquiry] = None
    only_stops: bool = False  # a head stops before the other ranks switch, and a further call does the rest


@dataclass(frozen=True)
class Watch:
    """The server that was verified."""

    release: str
    pid: Optional[int]
    start: Optional[int]
    speed: Optional[Dict[str, float]] = None
    seconds: float = 0
    lets_go: bool = True


@dataclass(frozen=True)
class Guard:
    act: Act
    seconds: float  # without a call
    has_hook: bool  # only a later run can put such a node back in service
