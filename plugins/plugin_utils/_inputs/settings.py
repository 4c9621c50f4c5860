"""A host's variables for a rollout, as one typed value."""

from __future__ import annotations

import math
import re
import uuid
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Callable, Dict, Mapping, Optional, get_type_hints

from ansible.module_utils.common import validation

from ...module_utils._base.errors import FleetError
from ...module_utils._verify.agreement import Wanted
from ...module_utils._verify.load import Load
from ...module_utils._verify.snapshot import Patience
from . import command as options
from . import loads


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
class Settings:
    """Each field is the variable of that name, without its `vllm_`.

    A playbook passes only those that it needs, since the others may be undefined for it. Those do nothing.
    """

    state_dir: str
    python: Optional[str]
    env: Dict[str, Any]
    ready_timeout: float
    request_timeout: float
    fail_on_drift: bool = False
    log_lines: int = 1
    # For stopping a server
    overwrite_edits: bool = False
    drain_timeout: float = 0
    before_drain_tasks: Optional[str] = None
    after_verify_tasks: Optional[str] = None
    router_host: Optional[str] = None
    # For starting one
    force_restart: bool = False
    rehearsal_timeout: float = 0
    min_tokens_per_second: Optional[float] = None
    max_slowdown: Optional[float] = None
    agreement: Probing = Probing.OFF
    agreement_limit: Optional[float] = None
    expect_change: bool = False
    load: Optional[Load] = None
    soak_seconds: float = 0
    # For a comparison
    compare_rounds: int = 0
    compare_silence: float = 0
    compare_dir: str = ""
    # For the whole run. The first host's count.
    label: Optional[str] = None
    rollback_to: Optional[str] = None
    rehearse_only: bool = False
    batch_size: str = "1"
    failure_budget: str = "0"
    min_available: str = "0"
    on_failure: str = "halt"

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
            "baseline_timeout": self.request_timeout if self.agreement.value else 0,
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


def _amount(value: object) -> float:
    number = float(validation.check_type_float(value))
    if not 0 <= number < math.inf:
        raise TypeError("it must be a number of 0 or more")
    return number


def _probing(value: object) -> Probing:
    try:
        return Probing("serial" if str(value).strip().lower() == "serial" else validation.check_type_bool(value))
    except TypeError:
        raise TypeError("it must be true, false or serial") from None


_READERS: dict[object, Callable[[Any], object]] = {
    str: str,
    Optional[str]: lambda value: None if value in (None, "") else str(value),
    bool: validation.check_type_bool,
    int: validation.check_type_int,
    float: _amount,
    Optional[float]: lambda value: None if value in (None, "") else _amount(value),
    Probing: _probing,
    Optional[Load]: loads.settings,
    Dict[str, Any]: validation.check_type_dict,
}
_KINDS = get_type_hints(Settings)


def value_of(name: str, given: object) -> Any:
    """A survey or `-e` gives every value as text."""
    try:
        return _READERS[_KINDS[name]](given)
    except TypeError as error:
        raise FleetError(f"vllm_{name} is {given!r}: {error}. Correct it.") from error


def read(given: Mapping[str, Any]) -> Settings:
    values = {name: value_of(name, value) for name, value in options.for_interpreter(given).items()}
    if values.get("agreement") is Probing.SERIAL and values.get("load"):
        values["load"] = replace(values["load"], concurrency=values["load"].concurrency or 1)
    if values.get("log_lines", 1) < 1:
        raise FleetError(f"vllm_log_lines is {values['log_lines']}. Give a whole number of 1 or more.")
    return Settings(**values)


def count(value: str, total: int, variable: str, least: int, rounding: Callable[[float], int] = math.floor) -> int:
    """A number of nodes, given as such or as a percentage of `total`."""
    match = re.fullmatch(r"\s*(\d+)\s*(%?)\s*", value)
    if not match or int(match[1]) < least:
        raise FleetError(f"{variable} is {value!r}. Give a whole number of {least} or more, or a percentage like 10%.")
    return max(rounding(int(match[1]) * total / 100), least) if match[2] else int(match[1])
