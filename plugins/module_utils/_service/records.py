"""The records of node state format 1 that describe a service."""

from __future__ import annotations

from typing import Any, TypedDict

from .._store.records import RootRecord, State

# Only IN_SERVICE counts as done. A run that finds any other phase finishes the job.
DRAINING, DRAINED, COMMITTED, STARTED, VERIFIED, IN_SERVICE, STOPPED = (
    "draining",
    "drained",
    "committed",
    "started",
    "verified",
    "in service",
    "stopped",
)


class Server(TypedDict):
    manager: str  # systemd, process, baked (an image's ENTRYPOINT) or legacy (the user's own commands)
    name: str
    user: str | None
    groups: list[str]
    argv: list[str]
    args: dict[str, Any]
    host: str
    port: int
    reuses_address: bool  # whether it binds with SO_REUSEADDR
    allow_unauthenticated: bool
    model: str | None
    model_id: str | None
    stop_timeout: int
    unit: str | None
    commands: dict[str, str]  # a legacy server's `start` and `stop`


class Release(TypedDict):
    id: str
    owner: str
    roots: dict[str, RootRecord]
    blobs: list[str]
    kernels: list[str]  # cache keys
    server: Server | None  # None for a node that does not serve
    env: dict[str, str]
    imports: list[str]
    checks: list[dict[str, Any]]  # the user's
    pack_checks: list[dict[str, Any]]
    forbid_log: list[str]
    packs: list[dict[str, Any]]  # name and commit
    root: str | None  # the vLLM that the server must import
    kind: str
    platform: str


class Deploy(TypedDict):
    label: str
    time: float  # the controller's, so it is the same across the fleet
    release: str
    undone: bool


class Service(TypedDict):
    release: str | None  # whose files are committed
    phase: str | None
    last_good: str | None
    installed: Server | None  # what may be running
    started_at: float
    history: list[Deploy]
    attempt: Deploy | None  # a deploy that is committed and not yet in service
    speeds: dict[str, dict[str, float]]  # by release


def service_of(state: State) -> Service:
    if state["service"] is None:
        state["service"] = Service(
            release=None, phase=None, last_good=None, installed=None, started_at=0, history=[], attempt=None, speeds={}
        )
    service: Service = state["service"]
    return service
