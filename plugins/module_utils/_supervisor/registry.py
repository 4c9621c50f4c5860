"""The supervisors, under the names that records and vllm_service_manager use."""

from __future__ import annotations

from .._records.release import Server
from .._store.store import Store
from .hand_started import HandStarted
from .process_group import Baked, ProcessGroup
from .supervisor import Supervisor
from .systemd import Systemd

HAND_STARTED = "legacy"
BY_NAME: dict[str, type[Supervisor]] = {
    "systemd": Systemd,
    "process": ProcessGroup,
    "baked": Baked,
    HAND_STARTED: HandStarted,
}


def supervisor_of(store: Store, server: Server) -> Supervisor:
    return BY_NAME[server.manager](store, server)


def serves(server: Server | None) -> bool:
    """Whether a release with this server answers on the node."""
    return server is not None and BY_NAME[server.manager].serves_here
