"""What state.json holds under `service`."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Dict, List, Optional

from .._store import migrations
from .._store.records import State
from .._store.store import decoded
from .phases import Phase
from .release import Server

TICK = migrations.TICK


class Intent(Enum):
    DEPLOY = "deploy"
    ROLLBACK = "rollback"  # an operator's
    REVERT = "revert"  # the node's own, after a failure
    RESTART = "restart"  # of the last good release, also after a stop
    STOP = "stop"
    REMOVE = "remove"


@dataclass(frozen=True)
class Act:
    """One deploy, rollback or removal across the fleet."""

    intent: Intent
    id: str
    time: float  # its place in the fleet's order: the nodes' clock, but after every act that they know of
    label: str = ""
    marks: List[str] = field(default_factory=list)  # a deploy's; see Deploy
    undo: List[str] = field(default_factory=list)  # a rollback undoes these deploys,
    to: Optional[float] = None  # or returns to this time
    finished: bool = False  # a rollback that has reached all its nodes


@dataclass(frozen=True)
class Deploy:
    """A deploy as one node took it."""

    label: str
    time: float
    release: str
    undone: bool
    id: str = ""
    # Digests of its configuration and of what it changed. They tell the same deploy when another run takes it further.
    marks: List[str] = field(default_factory=list)


@dataclass(frozen=True)
class Attempt:
    """What the node is in the middle of, from before the stop until it is in service."""

    intent: Intent
    act: str
    release: str
    record: str
    deploy: Optional[Deploy] = None  # one that is not in the history, and that a rollback would have to undo
    as_of: Optional[float] = None  # a rollback undoes every deploy after this time
    keep_releases: Optional[int] = None
    token: str = ""  # of the call that began it, which may be repeated after a lost connection
    changes_secrets: Optional[float] = None  # the time of a deploy that does nothing else


@dataclass(frozen=True)
class Checkpoint:
    """What was true before `act` was verified, in case its server fails later in the run."""

    act: str
    last_good: Optional[str]
    history: List[Deploy]
    records: Dict[str, str]
    is_settled: bool = False  # its release has since been restarted, and a failure of that says nothing against it


@dataclass(frozen=True)
class Stop:
    """An operator's. It stands until a server is verified here again."""

    who: str
    time: float
    reason: str = ""


@dataclass(frozen=True)
class Service:
    release: Optional[str]  # whose files are committed
    phase: Phase
    last_good: Optional[str]
    installed: Optional[Server]  # what may be running
    started_at: float
    history: List[Deploy]
    attempt: Optional[Attempt]
    speeds: Dict[str, Dict[str, float]]  # by release
    records: Dict[str, str] = field(default_factory=dict)  # the verified record of a release, unless its id names it
    checkpoint: Optional[Checkpoint] = None
    rollback: Optional[Act] = None  # the latest
    on_other_model: bool = False  # a revert started it, when its model had been changed in place
    credentials: Optional[str] = None  # a digest of the certificates that it was started with, if that is known
    stop: Optional[Stop] = None
    changed_secrets: float = 0  # the time of the latest such deploy. It is not in the history, and cannot be undone.


EMPTY = Service(None, Phase.NEW, None, None, 0, [], None, {})


def read_service(state: State, path: str) -> Service:
    return EMPTY if state["service"] is None else decoded(Service, migrations.service(state), path)
