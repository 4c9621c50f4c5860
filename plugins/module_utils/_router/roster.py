"""All that a router knows: its settings, its keys and its servers. Its configuration is made from this alone."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass, field, replace
from typing import Any, Dict, Iterator, List, Optional, Sequence

from .._base.errors import Damaged, FleetError, refuse
from .._store.store import Store

FILE = "router.json"  # root's alone, since it holds the keys
TLS = "FLEETOPS_VLLM_ROUTER_TLS"  # the name under which the router's certificate and its key travel among the secrets
CERTIFICATE = r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"


@dataclass(frozen=True)
class Settings:
    service_name: str
    listen: str
    port: int
    metrics_listen: str
    metrics_port: int
    policy: str
    request_timeout: int
    stop_timeout: int
    allow_unauthenticated: bool

    def check(self, has_key: bool) -> None:
        refuse("The router's variables cannot be used, and nothing was changed:", self._problems())
        if not (has_key or self.allow_unauthenticated or ipaddress.ip_address(self.listen).is_loopback):
            raise FleetError(
                f"The router would listen on {self.listen} without a key. Set vllm_api_key for its servers, or "
                "vllm_router_allow_unauthenticated if the network itself is trusted."
            )

    def _problems(self) -> Iterator[str]:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", self.service_name):
            yield f"vllm_router_service_name is {self.service_name!r}. Use up to 64 letters, digits, `_`, `.` and `-`."
        for name, address in (("listen", self.listen), ("metrics_listen", self.metrics_listen)):
            try:
                ipaddress.IPv4Address(address)
            except ValueError:
                yield f"vllm_router_{name} is {address!r}. Give an IPv4 address, such as 127.0.0.1 or 0.0.0.0."
        if self.port == self.metrics_port:
            yield f"vllm_router_port and vllm_router_metrics_port are both {self.port}. Change one."


@dataclass(frozen=True)
class Running:
    """What a server's own node says of it."""

    listen: str
    port: int
    certificates: str  # PEM, with its own first. Empty without TLS.


@dataclass(frozen=True)
class Trust:
    """What a server's certificate is checked against. It is read on the server's node, and never from the network."""

    certificate: str  # its own, as PEM
    name: str  # that it has, if any
    authorities: str  # PEM. If there are none, those of the router's machine.


@dataclass(frozen=True)
class Member:
    url: Optional[str]  # None once another member has it
    is_out: bool = False
    stays_out: bool = False  # it was stopped or removed, so no request waits for it
    trust: Optional[Trust] = None
    address: str = ""  # at which its URL has answered, so that neither a boot nor a reload needs DNS
    cards: List[Dict[str, Any]] = field(default_factory=list)  # of its /v1/models. Empty until it has answered.
    keys: Optional[List[str]] = None  # that it has accepted. None if it asks for none.

    @property
    def is_secured(self) -> bool:
        return str(self.url).startswith("https:")

    @property
    def models(self) -> list[str]:
        """The base model comes first."""
        return [card["id"] for card in self.cards]

    def accepts(self, key: str) -> bool:
        return bool(self.url and self.cards) and (self.keys is None or key in self.keys)


@dataclass(frozen=True)
class Roster:
    router: str  # its inventory name
    settings: Settings
    members: Dict[str, Member]  # by inventory name
    keys: List[str] = field(default_factory=list)
    removed_keys: List[str] = field(default_factory=list)  # the latest, to which a server may still revert
    certificate: str = ""  # PEM, with its private key

    def with_member(self, name: str, member: Member) -> Roster:
        """A URL has one owner. Otherwise a host's former name would keep its server in."""
        others = {
            key: replace(each, url=None) if each.url == member.url else each for key, each in self.members.items()
        }
        return replace(self, members={**others, name: member})

    def with_keys(self, keys: Sequence[str]) -> Roster:
        removed = sorted(set(self.keys).difference(keys))
        return replace(self, keys=sorted(set(keys)), removed_keys=removed or self.removed_keys)

    def serves(self, keys: Sequence[str]) -> bool:
        return any(member.accepts(key) for member in self.members.values() for key in keys or [""])


def read(store: Store, router: str) -> Roster | None:
    try:
        roster = store.read(Roster, FILE)
    except Damaged as error:
        raise Damaged(error.path, error.how, "Delete it and run router.yml, which puts every member in.") from error
    if roster and roster.router != router:
        raise FleetError(
            f"{store.folder} holds the router of {roster.router}, and not of {router}. Give each router on a machine "
            "its own vllm_router_state_dir, vllm_router_service_name and ports. If the host was renamed, run "
            "router.yml with `-e vllm_router_state=absent`, and then without."
        )
    return roster
