"""What a deploy asks of a node: the stage module's options, without the secrets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Dict, List, Optional


@dataclass(frozen=True)
class RankRequest:
    replica: str
    hosts: List[str]
    number: int
    address: str  # this node's
    head: str
    port: int
    parts: Optional[List[str]] = None


@dataclass(frozen=True)
class ServerRequest:
    model: Optional[str]
    args: Dict[str, Any]
    host: str
    port: int
    allow_unauthenticated: bool
    manager: str
    name: str
    user: Optional[str]
    stop_timeout: int
    hang_timeout: int = 0
    rank: Optional[RankRequest] = None


@dataclass(frozen=True)
class HandStartedRequest:
    stop: Optional[str]
    start: Optional[str]
    port: Optional[int]


@dataclass(frozen=True)
class Request:
    state_dir: str
    node: Dict[str, Any]  # the probe's facts
    env: Dict[str, Any]
    packs: List[Any]
    roots: str
    originals: Any
    archive: Optional[str]
    kernels: Optional[Dict[str, Any]]
    server: Optional[ServerRequest]
    legacy: Optional[HandStartedRequest]
    checks: List[Dict[str, Any]]
    forbid_log: List[str]
    require_log: List[str]
    allow_log: List[str]
    force: bool
    overwrite_edits: bool
    keep_releases: int
    model: Optional[str] = None  # for `model:` targets, where there is no server
    install: str = "in_place"
    environment: Optional[str] = None  # the name of the one that the collection has made of a lock
    model_hashes: Optional[Dict[str, str]] = None  # by stamp, from whichever node has read the files

    @property
    def is_beside(self) -> bool:
        return self.install == "beside" or self.environment is not None

    @property
    def model_folder(self) -> str | None:
        return self.server.model if self.server else self.model

    sharing: Optional[Dict[str, Any]] = None

    @property
    def python(self) -> str:
        return str(self.node["python"]["executable"])
