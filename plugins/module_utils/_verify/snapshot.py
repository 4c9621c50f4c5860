"""What a node serves at one moment, and whether it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import List, Optional

from .._base import ports, processes
from .._base.processes import Process
from .._engine.client import Client
from .._launcher import draining, tether
from .._records.phases import Phase
from .._records.release import Rank, Server
from .._records.service import Stop
from .._slot import stops
from .._slot.slot import Slot
from .._supervisor.supervisor import Supervisor


class Health(Enum):
    ANSWERS = "answers"
    LOADING = "loading"
    DRAINING = "draining"
    SILENT = "does not answer"
    FROZEN = "frozen"
    DOWN = "down"
    NO_SERVER = "none"

    @property
    def is_ill(self) -> bool:
        return self in (Health.SILENT, Health.FROZEN, Health.DOWN)


@dataclass(frozen=True)
class Patience:
    """In seconds. A busy server must meet `request_timeout`, since one that does not is restarted."""

    ready_timeout: float = 1800
    request_timeout: float = 120


@dataclass(frozen=True)
class Api:
    """How a client calls the server."""

    scheme: str
    host: str  # that it listens on
    port: int
    model: str


@dataclass(frozen=True)
class Snapshot:
    release: Optional[str]
    phase: Phase
    health: Health
    pid: Optional[int] = None
    start: Optional[int] = None  # with the pid, it tells the process from a later one
    rank: Optional[Rank] = None
    api: Optional[Api] = None
    stop: Optional[Stop] = None
    heard: List[stops.News] = field(default_factory=list, compare=False)  # of the fleet's servers

    @property
    def is_available(self) -> bool:
        """Whether clients can count on it. On a new node, that is a server which was started by hand."""
        return self.health is Health.ANSWERS and self.phase in (Phase.IN_SERVICE, Phase.NEW)


def take(slot: Slot, patience: Patience, supervisor: Supervisor | None = None) -> Snapshot:
    supervisor, heard = supervisor or slot.supervisor, stops.read(slot.store)
    if supervisor is None or not supervisor.serves_here:
        return Snapshot(slot.service.release, slot.phase, Health.NO_SERVER, stop=slot.service.stop, heard=heard)
    main = supervisor.main()
    health = _health(supervisor, main, patience)
    pid, start = (main.pid, main.start) if main else (None, None)
    server, service = supervisor.server, slot.service
    return Snapshot(service.release, slot.phase, health, pid, start, server.rank, _api(server), service.stop, heard)


def _api(server: Server) -> Api | None:
    name = server.args.get("served-model-name") or server.model
    if server.is_headless or not name:
        return None
    scheme = "https" if server.args.get("ssl-certfile") else "http"
    return Api(scheme, server.host, server.port, str(name[0] if isinstance(name, list) else name))


def _health(supervisor: Supervisor, main: Process | None, patience: Patience) -> Health:
    server = supervisor.server
    if not (main or supervisor.is_running()):
        return Health.DOWN
    if any(map(processes.is_frozen, supervisor.members())):
        return Health.FROZEN
    if server.is_headless and main and not tether.is_waiting(supervisor.store, main):
        return Health.ANSWERS  # through its head
    if server.is_headless or not ports.listeners(server.host, server.port):
        return Health.LOADING if main and processes.age(main) < patience.ready_timeout else Health.SILENT
    if Client(server).is_healthy(patience.request_timeout):
        return Health.ANSWERS
    if draining.is_under_way(supervisor.store.path("run")):
        return Health.DRAINING
    return Health.SILENT if supervisor.still_runs(main) else Health.DOWN
