"""A host's variables for a rollout, as one typed value."""

from __future__ import annotations

import math
import uuid
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Callable, Dict, Optional

from ...module_utils._records.calls import Inquiry
from ...module_utils._verify.agreement import Wanted
from ...module_utils._verify.load import Load
from ...module_utils._verify.snapshot import Patience
from . import loads
from .variables import Variables


class Hook(Enum):
    """The values are the names of the router's task files."""

    TAKE_OUT = "take_out"
    PUT_BACK = "put_back"


class Probing(Enum):
    """The values of vllm_agreement."""

    OFF = False
    ON = True
    SERIAL = "serial"


@dataclass(frozen=True)
class Looking:
    """What every playbook reads. Each field, here and below, is the variable of that name without its `vllm_`."""

    state_dir: str
    python: Optional[str]
    env: Dict[str, Any]
    ready_timeout: float
    request_timeout: float
    host: str = ""
    port: int = 0
    fail_on_drift: bool = False
    log_lines: int = 1


@dataclass(frozen=True)
class Stopping(Looking):
    rehearse_only: bool = False  # for the whole run
    overwrite_edits: bool = False
    drain_timeout: float = 0
    before_drain_tasks: Optional[str] = None
    after_verify_tasks: Optional[str] = None
    router_host: Optional[str] = None


@dataclass(frozen=True)
class Starting(Stopping):
    allow_unauthenticated: bool = False
    force_restart: bool = False
    rehearsal_timeout: float = 0
    min_tokens_per_second: Optional[float] = None
    max_slowdown: Optional[float] = None
    agreement: Probing = Probing.OFF
    agreement_limit: Optional[float] = None
    expect_change: bool = False
    reference: Optional[str] = None
    load: Optional[Load] = None
    soak_seconds: float = 0
    # For the whole run. The first host's count.
    label: Optional[str] = None
    rollback_to: Optional[str] = None
    batch_size: str = "1"
    failure_budget: str = "0"
    min_available: str = "0"
    on_failure: str = "halt"


@dataclass(frozen=True)
class Settings(Starting):
    """A playbook reads only the part that it needs, since other variables may be undefined. The rest do nothing."""

    compare_rounds: int = 0
    compare_silence: float = 0
    compare_dir: str = ""

    def tasks_of(self, hook: Hook) -> str | None:
        """The user's."""
        return self.before_drain_tasks if hook is Hook.TAKE_OUT else self.after_verify_tasks

    def has(self, hook: Hook) -> bool:
        return bool(self.router_host or self.tasks_of(hook))

    def name_of(self, hook: Hook) -> str:
        variable = "vllm_before_drain_tasks" if hook is Hook.TAKE_OUT else "vllm_after_verify_tasks"
        parts = [f"hook {variable}"] * bool(self.tasks_of(hook)) + ["call to the router"] * bool(self.router_host)
        return " or the ".join(parts)

    @property
    def patience(self) -> Patience:
        return Patience(self.ready_timeout, self.request_timeout)

    @property
    def switching(self) -> dict[str, Any]:
        """Fields of a new Switch."""
        return {
            "drain_timeout": self.drain_timeout,
            "self_test_timeout": self.rehearsal_timeout,
            "inquiry": Inquiry(self.request_timeout, self.expect_change) if self.agreement.value else None,
            "token": uuid.uuid4().hex,
        }

    @property
    def demands(self) -> dict[str, Any]:
        """What a new release must meet beyond its checks, as fields of Questions."""
        return {
            "agreement": Wanted(self.expect_change, self.agreement_limit) if self.agreement.value else None,
            "is_serial": self.agreement is Probing.SERIAL,
            "min_tokens_per_second": self.min_tokens_per_second,
            "max_slowdown": self.max_slowdown,
        }


def read(variables: Variables, needs: type[Looking] = Settings) -> Settings:
    values = dict(vars(variables.record(needs)))
    if issubclass(needs, Stopping) and values["drain_timeout"] is None:
        router = values["router_host"] or variables.host
        values["drain_timeout"] = variables.of(router)["vllm_router_request_timeout"]
    if issubclass(needs, Starting):
        probing, load = Probing(values["agreement"]), loads.settings(values["load"])
        if load and probing is Probing.SERIAL:
            load = replace(load, concurrency=load.concurrency or 1)
        values.update(agreement=probing, load=load)
    return Settings(**values)


def count(share: str, total: int, least: int, rounding: Callable[[float], int] = math.floor) -> int:
    """A number of nodes, given as such or as a percentage of `total`."""
    return max(rounding(int(share[:-1]) * total / 100), least) if share.endswith("%") else int(share)
