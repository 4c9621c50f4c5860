"""The ways of running the server, by name."""

from __future__ import annotations

from .._store.store import Store
from .legacy import Legacy
from .manager import Manager
from .process_group import Baked, ProcessGroup
from .records import Server
from .systemd import Systemd

MANAGERS: dict[str, type[Manager]] = {"systemd": Systemd, "process": ProcessGroup, "baked": Baked, "legacy": Legacy}


def manager_of(store: Store, server: Server) -> Manager:
    return MANAGERS[server["manager"]](store, server)
