"""What a deploy asks of a node. It holds no secret."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from .image import Image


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
    may_close: bool = False  # the user has chosen vllm_host, and may so shut out its clients


@dataclass(frozen=True)
class Request:
    """Packs, originals, checks and the runtime are in the user's words until the controller has read them."""

    state_dir: str
    env: Dict[str, Any]
    packs: List[Any]
    roots: str
    originals: Any
    kernels: Optional[Dict[str, Any]]
    overwrite_edits: bool
    keep_releases: int
    model: Optional[str] = None  # for `model:` targets, where there is no server
    install: str = "in_place"
    interpreter: Optional[str] = None  # the one that the user names
    runtime: Optional[Dict[str, Any]] = None
    preflight: bool = False
    # For a server
    server: Optional[ServerRequest] = None
    legacy: Optional[HandStartedRequest] = None
    checks: List[Dict[str, Any]] = field(default_factory=list)
    forbid_log: List[str] = field(default_factory=list)
    require_log: List[str] = field(default_factory=list)
    allow_log: List[str] = field(default_factory=list)
    force: bool = False
    start_stopped: bool = False
    packs_are_unset: bool = False  # which must not take away those of the node's release
    # Added on the way
    node: Dict[str, Any] = field(default_factory=dict)  # the probe's facts
    archive: Optional[str] = None
    sharing: Optional[Dict[str, Any]] = None
    environment: Optional[str] = None  # the name of the one that the collection has made of a lock
    image: Optional[Image] = None
    model_hashes: Optional[Dict[str, str]] = None  # by stamp, from whichever node has read the files

    @property
    def is_beside(self) -> bool:
        return self.install == "beside" or self.environment is not None or self.image is not None

    @property
    def model_folder(self) -> str | None:
        return self.server.model if self.server else self.model

    @property
    def python(self) -> str:
        return str(self.node["python"]["executable"])
