"""A release: everything that decides what a server answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from .._store.records import RootRecord, view_of
from .image import Image


@dataclass(frozen=True)
class Rank:
    """A node's place in a server over several nodes. Rank 0 is the head, which alone speaks HTTP."""

    replica: str
    hosts: List[str]  # the inventory's names, by rank
    number: int
    head: str  # its address
    port: int  # at which vLLM's ranks meet
    parts: List[str] = field(default_factory=list)  # by rank, a name for what each has of the release

    @property
    def tether_port(self) -> int:
        return self.port + 1


@dataclass(frozen=True)
class Server:
    manager: str  # the name of its supervisor
    name: str
    user: Optional[str]
    groups: List[str]
    argv: List[str]
    args: Dict[str, Any]
    host: str
    port: int
    reuses_address: bool  # whether it binds with SO_REUSEADDR
    allow_unauthenticated: bool
    model: Optional[str]
    stop_timeout: int
    commands: Dict[str, str]  # a hand-started server's `start` and `stop`
    hang_timeout: int = 0
    rank: Optional[Rank] = None
    needs_tmp: bool = False  # the node's own, where its manager would give it a private one
    image: Optional[Image] = None  # in which `argv` runs

    @property
    def is_headless(self) -> bool:
        return bool(self.rank and self.rank.number)


@dataclass(frozen=True)
class PackUsed:
    name: str
    commit: Optional[str]  # its payload's
    digest: str = ""  # of its content


@dataclass(frozen=True)
class Release:
    id: str
    owner: str
    roots: Dict[str, RootRecord]
    blobs: List[str]
    kernels: List[str]  # cache keys
    server: Optional[Server]  # None for a node that does not serve
    env: Dict[str, str]
    imports: List[str]
    checks: List[Dict[str, Any]]  # the user's
    pack_checks: List[Dict[str, Any]]
    forbid_log: List[str]
    packs: List[PackUsed]
    root: Optional[str]  # the vLLM that the server must run
    kind: str
    platform: str
    left_out: List[str] = field(default_factory=list)  # optional kernels, each with its reason
    require_log: List[str] = field(default_factory=list)
    allow_log: List[str] = field(default_factory=list)
    locked: Dict[str, str] = field(default_factory=dict)  # the versions in its lock, by package
    # Digests of the model, and of what each flag names: of what a loader opens, and of the rest if that is known.
    contents: Dict[str, str] = field(default_factory=dict)
    further_contents: Optional[Dict[str, str]] = None
    numbers: Dict[str, str] = field(default_factory=dict)  # digests of the model's weights, config and tokenizer
    shape: Optional[str] = None  # of a model whose content is not known
    was_open: bool = False  # a hand-started server answered without a key
    packed: str = ""  # a digest of `roots` without the kernels' files

    @property
    def image(self) -> Image | None:
        return self.server.image if self.server else None

    @property
    def vendors_version(self) -> str | None:
        """Of its vLLM, before any pack."""
        return self.roots[self.root]["base_version"] if self.root else None

    @property
    def imported(self) -> str | None:
        """Where the server finds its vLLM: the root itself, its view, or where an image has it."""
        if self.root and self.image:
            return self.image.inside(self.root)
        return self.root and (view_of(self.roots[self.root]) or self.root)
