"""A host's variables for a rollout, as one typed value."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Callable, Dict, Mapping, Optional, get_type_hints

from ansible.module_utils.common import validation

from ...module_utils._base.errors import FleetError
from ...module_utils._health.snapshot import Patience


@dataclass(frozen=True)
class Settings:
    """Each field is the variable of that name, without its `vllm_`."""

    state_dir: str
    python: Optional[str]
    env: Dict[str, Any]
    overwrite_edits: bool
    force_restart: bool
    fail_on_drift: bool
    log_lines: int
    drain_timeout: float
    rehearsal_timeout: float
    ready_timeout: float
    request_timeout: float
    min_tokens_per_second: float
    max_slowdown: float
    soak_seconds: float
    before_drain_tasks: Optional[str]
    after_verify_tasks: Optional[str]
    # Of these, the first host's count.
    label: Optional[str]
    rollback_to: Optional[str]
    rehearse_only: bool
    batch_size: str
    failure_budget: str
    min_available: str
    on_failure: str

    @property
    def patience(self) -> Patience:
        return Patience(self.ready_timeout, self.request_timeout)


def _amount(value: object) -> float:
    number = float(validation.check_type_float(value))
    if not 0 <= number < math.inf:
        raise TypeError("it must be a number of 0 or more")
    return number


_READERS: dict[object, Callable[[Any], object]] = {
    str: str,
    Optional[str]: lambda value: None if value in (None, "") else str(value),
    bool: validation.check_type_bool,
    int: validation.check_type_int,
    float: _amount,
    Dict[str, Any]: validation.check_type_dict,
}


def read(given: Mapping[str, Any]) -> Settings:
    """A survey or `-e` gives every value as text."""
    values: dict[str, Any] = {}
    for name, kind in get_type_hints(Settings).items():
        try:
            values[name] = _READERS[kind](given[name])
        except TypeError as error:
            raise FleetError(f"vllm_{name} is {given[name]!r}: {error}. Correct it.") from error
    if values["log_lines"] < 1:
        raise FleetError(f"vllm_log_lines is {values['log_lines']}. Give a whole number of 1 or more.")
    return Settings(**values)


def count(value: str, total: int, variable: str, least: int, rounding: Callable[[float], int] = math.floor) -> int:
    """A number of nodes, given as such or as a percentage of `total`."""
    match = re.fullmatch(r"\s*(\d+)\s*(%?)\s*", value)
    if not match or int(match[1]) < least:
        raise FleetError(f"{variable} is {value!r}. Give a whole number of {least} or more, or a percentage like 10%.")
    return max(rounding(int(match[1]) * total / 100), least) if match[2] else int(match[1])
