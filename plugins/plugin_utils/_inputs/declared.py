"""The variables as tools/roles.yml declares them: what each may be, and which names are slips for one."""

from __future__ import annotations

import difflib
import functools
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, List, Mapping, Optional

from ansible.module_utils.common import validation
from ansible.module_utils.parsing.convert_bool import BOOLEANS

from ...module_utils._base.errors import FleetError

FILE = Path(__file__).resolve().parents[3] / "files" / "variables.json"
CLOSE = 0.85
OTHER_WORDS = ("venv", "mode", "node", "installed", "labels", "replicas")  # close to a name of ours, and no slip


@dataclass(frozen=True)
class Variable:
    name: str
    type: str  # one of TYPES
    default: Any = None
    min: Optional[float] = None
    max: Optional[float] = None
    choices: List[Any] = field(default_factory=list)
    secret: bool = False  # it is read only where it is needed, so that other playbooks run without the vault

    @property
    def wanted(self) -> str:
        """What to give, in words. Empty where anything goes."""
        if self.choices:
            return f"one of {', '.join(str(choice).lower() for choice in self.choices)}"
        limits = f" of {self.min} or more" if self.max is None else f" from {self.min} to {self.max}"
        return TYPES[self.type].words.format("" if self.min is None else limits)

    def typed(self, given: Any) -> Any:
        """A survey or `-e` gives every value as text, and an empty one for none."""
        may_be_unset = self.default is None or isinstance(self.default, (list, dict)) or self.type == "raw"
        if given in (None, "") and may_be_unset:
            return self.default
        try:
            return self._within_limits(TYPES[self.type].read(given))
        except (TypeError, ValueError, OverflowError):
            raise FleetError(f"{self.name} is {self._shown(given)}. Give {self.wanted}.") from None

    def _within_limits(self, value: Any) -> Any:
        if self.choices and value not in self.choices:
            raise ValueError
        if self.min is not None:
            number = int(value.rstrip("%")) if self.type == "share" else value
            if not self.min <= number <= (math.inf if self.max is None else self.max):
                raise ValueError
        return value

    def _shown(self, value: Any) -> str:
        """What was meant for a list or a mapping may hold a secret."""
        if isinstance(value, (list, dict)):
            return "a list" if isinstance(value, list) else "a mapping"
        if isinstance(value, str) and not TYPES[self.type].is_one_value:
            return "a text"
        return json.dumps(value, ensure_ascii=False)[:80]


def _one_value(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Ansible would take Python's text of a list, and `true` for 1."""

    def checked(value: Any) -> Any:
        if value is None or isinstance(value, (list, dict, bool)):
            raise TypeError
        return read(value)

    return checked


def _matching(pattern: str, value: object) -> str:
    if not re.fullmatch(pattern, str(value), re.ASCII):
        raise ValueError
    return str(value)


def _finite(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _switch(value: Any) -> bool | str:
    word = str(value).strip().lower()
    return bool(validation.check_type_bool(word)) if word in BOOLEANS else word


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value


def _lines(value: Any) -> list[str]:
    return [_matching(r".*\S.*", _one_value(str)(item)) for item in _list(value)]


@dataclass(frozen=True)
class Type:
    words: str  # with a place for the limits
    read: Callable[[Any], Any]
    is_one_value: bool = True


TYPES = {
    "str": Type("a text", _one_value(str)),
    "name": Type(
        "a name of letters, digits, dots, dashes and underscores",
        _one_value(lambda value: _matching(r"[A-Za-z_][\w.-]*", value)),
    ),
    "int": Type("a whole number{}", _one_value(validation.check_type_int)),
    "float": Type("a number{}", _one_value(_finite)),
    "share": Type(
        "a whole number{}, or a percentage like 10%",
        _one_value(lambda value: _matching(r"\d+%?", re.sub(r"\s+%", "%", str(value).strip()))),
    ),
    "bool": Type("true or false", validation.check_type_bool),
    "switch": Type("", _switch),  # true, false, or another of its choices
    "list": Type("a list", _list, False),
    "names": Type(
        "a list", lambda value: value.replace(",", " ").split() if isinstance(value, str) else _list(value), False
    ),
    "lines": Type("a list of texts, each of one line and none of them empty", _lines, False),
    "dict": Type("a mapping", validation.check_type_dict, False),
    "raw": Type("", lambda value: value, False),  # which its one user checks
}


@functools.lru_cache(maxsize=None)
def variables() -> dict[str, Variable]:
    return {name: Variable(name, **spec) for name, spec in json.loads(FILE.read_bytes()).items()}


def near_misses(given: Mapping[str, Any]) -> list[str]:
    """Ansible passes over the names that it does not know."""
    slips = {name: likely(str(name)) for name in given if name not in variables()}
    return [
        f"{name} is no variable of fleetops.vllm. Write {meant}, or give your own variable another name."
        for name, meant in slips.items()
        if meant and not _is_users_own(name, meant, given)
    ]


def likely(name: str) -> str | None:
    """The variable of ours that `name` is a slip for."""
    prefixed = re.fullmatch(r"(?:v+l{1,3}m+|vll|vlml|lvlm)[_-]?(.+)", name.lower())
    if not prefixed or prefixed[1] in OTHER_WORDS:
        return None
    stem = re.sub(r"[_-]", "", prefixed[1])
    stems = {known[len("vllm_") :].replace("_", ""): known for known in variables()}
    slips = [each for each in stems if sorted(each) == sorted(stem) or _differs_in_one_letter(each, stem)]
    found = difflib.get_close_matches(stem, stems, 1, CLOSE) or slips
    return stems[found[0]] if found else None


def _differs_in_one_letter(one: str, other: str) -> bool:
    return len(one) == len(other) > 4 and sum(a != b for a, b in zip(one, other)) == 1


def _is_users_own(name: str, meant: str, given: Mapping[str, Any]) -> bool:
    """Another variable's template reads it, or it is a list or a mapping where ours is one value.

    One that is only spelled otherwise has to be read by the variable that it stands for.
    """
    if len({re.sub(r"[_-]", "", each.lower()) for each in (name, meant)}) == 1:
        return _is_read(name, [given.get(meant)])
    if isinstance(given[name], (list, dict)) and TYPES[variables()[meant].type].is_one_value:
        return True
    return _is_read(name, [given[other] for other in given if other not in ("hostvars", "vars", "groups")])


def _is_read(name: str, values: list[object]) -> bool:
    reads = re.compile(rf"\{{[{{%].*\b{re.escape(name)}\b", re.DOTALL)

    def is_in(value: object) -> bool:
        if isinstance(value, (dict, list)):
            return any(map(is_in, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and bool(reads.search(value))

    return is_in(values)
