"""The server that a node is meant to run, as monitoring needs to know it. One that has died counts too."""

from __future__ import annotations

from dataclasses import dataclass

from .._base import ports
from .._slot import history
from .._slot.slot import Slot
from .._supervisor.registry import serves
from . import differences


@dataclass(frozen=True)
class Target:
    address: str  # that it listens on
    port: int
    release: str
    deploy: str  # its label
    configuration: str
    model: str


def read(slot: Slot) -> Target | None:
    service, server = slot.service, slot.service.installed
    if not (server and serves(server) and service.release) or server.is_headless or service.stop:
        return None
    deploys = filter(None, (*service.history, *history.standing(service.history), slot.unfinished))
    labels = [deploy.label for deploy in deploys if deploy.release == service.release]
    name = server.args.get("served-model-name") or server.model or ""
    return Target(
        address=str(ports.resolve(server.host)),
        port=server.port,
        release=service.release,
        deploy=labels[-1] if labels else "",
        configuration=differences.configuration(slot.release(service.release)),
        model=str(name[0] if isinstance(name, list) else name),
    )
