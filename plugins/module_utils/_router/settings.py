"""How a router is to run."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass
from typing import Iterator

from .._base.errors import FleetError, refuse
from . import keeper

STATE_DIR = "/var/lib/vllm-router"
FILE = "settings.json"  # root's alone, since it holds the key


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

    @property
    def url(self) -> str:
        """Where the router's own machine finds it."""
        return keeper.own_url(self.listen, self.port)

    def check(self, key: str) -> None:
        refuse("The router's variables cannot be used, and nothing was changed:", self._problems())
        if not (key or self.allow_unauthenticated or ipaddress.ip_address(self.listen).is_loopback):
            raise FleetError(
                f"The router would listen on {self.listen} without a key, and anyone could add workers to it. Set "
                "vllm_api_key for its servers, or vllm_router_allow_unauthenticated if the network itself is trusted."
            )

    def _problems(self) -> Iterator[str]:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,200}", self.service_name):
            yield f"vllm_router_service_name is {self.service_name!r}. Use letters, digits, `_`, `.` and `-`."
        for name, address in (("listen", self.listen), ("metrics_listen", self.metrics_listen)):
            try:
                ipaddress.IPv4Address(address)
            except ValueError:
                yield f"vllm_router_{name} is {address!r}. Give an IPv4 address, such as 127.0.0.1 or 0.0.0.0."
        for name, port in (("port", self.port), ("metrics_port", self.metrics_port)):
            if not 1024 <= port <= 65535:
                yield f"vllm_router_{name} is {port}. The router has no privileges, so give one from 1024 to 65535."
        if self.port == self.metrics_port:
            yield f"vllm_router_port and vllm_router_metrics_port are both {self.port}. Change one."
        if self.policy not in keeper.POLICIES:
            yield f"vllm_router_policy is {self.policy!r}. Choose one of {', '.join(keeper.POLICIES)}."
        for name, seconds in (("request_timeout", self.request_timeout), ("stop_timeout", self.stop_timeout)):
            if seconds < 1:
                yield f"vllm_router_{name} is {seconds}. Give at least 1 second."


@dataclass(frozen=True)
class Installed(Settings):
    """What the keeper reads."""

    state_dir: str
    key: str  # several are a line each
    stamp: str  # of all that a start depends on. The running keeper reports its own.
