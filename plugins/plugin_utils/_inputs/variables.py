"""Refuses a role's variable that has the wrong type, and a name that is a near miss of one.

Ansible's own check of a role's arguments answers with the whole spec, and passes over names that it does not know.
"""

from __future__ import annotations

import difflib
import functools
import json
import re
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from ansible.errors import AnsibleError
from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

from ...module_utils._base.errors import FleetError, refuse

SPECS = Path(__file__).resolve().parents[3] / "files" / "variables.json"
KINDS = {
    "str": "a text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "list": "a list",
    "dict": "a mapping",
}
CLOSE = 0.85
OTHER_WORDS = ("venv", "mode", "node", "installed", "labels", "replicas")  # close to a name of ours, and no slip


@functools.lru_cache(maxsize=None)
def specs() -> dict[str, dict[str, Any]]:
    return dict(json.loads(SPECS.read_bytes()))


def check(variables: Mapping[str, Any], template: Callable[[Any], Any]) -> None:
    problems = [*_near_misses(variables), *_wrong_types(variables, template)]
    if len(problems) == 1:
        raise FleetError(problems[0])
    refuse("Some variables cannot be used, and nothing was changed:", problems)


def _wrong_types(variables: Mapping[str, Any], template: Callable[[Any], Any]) -> Iterator[str]:
    for name, spec in specs().items():
        if spec["type"] == "raw" or name not in variables or variables[name] == spec.get("default"):
            continue
        try:
            value = template(variables[name])
        except AnsibleError:  # this playbook may not need it, and the task that does says what it lacks
            continue
        if not _fits(value, spec):
            wanted = f"one of {', '.join(spec['choices'])}" if "choices" in spec else KINDS[spec["type"]]
            wanted += f", with {KINDS[spec['elements']]} in each place" if spec.get("elements") in KINDS else ""
            yield f"{name} is {_shown(value, spec)}. Give {wanted}."


def _fits(value: Any, spec: Mapping[str, Any]) -> bool:
    if value is None:
        return spec.get("default") is None or spec["type"] in ("dict", "list")
    if spec["type"] == "str" and isinstance(value, (list, Mapping, bool)):  # Ansible would take Python's text of it
        return False
    wanted = {key: spec[key] for key in ("type", "choices", "elements") if key in spec}
    return not ArgumentSpecValidator({"value": wanted}).validate({"value": value}).error_messages


def _shown(value: Any, spec: Mapping[str, Any]) -> str:
    """What was meant for a list or a mapping may hold a secret."""
    if isinstance(value, (list, Mapping)) or spec["type"] in ("list", "dict"):
        return KINDS["list" if isinstance(value, list) else "dict" if isinstance(value, Mapping) else "str"]
    return json.dumps(value, ensure_ascii=False)[:80]


def _near_misses(variables: Mapping[str, Any]) -> Iterator[str]:
    for name in variables:
        meant = None if name in specs() else likely(str(name))
        if meant and not _is_users_own(name, meant, variables):
            yield f"{name} is no variable of fleetops.vllm. Write {meant}, or give your own variable another name."


def likely(name: str) -> str | None:
    """The variable of ours that `name` is a slip for."""
    prefixed = re.fullmatch(r"(?:v+l{1,3}m+|vll|vlml|lvlm)[_-]?(.+)", name.lower())
    if not prefixed or prefixed[1] in OTHER_WORDS:
        return None
    stem = re.sub(r"[_-]", "", prefixed[1])
    stems = {known[len("vllm_") :].replace("_", ""): known for known in specs()}
    slips = [each for each in stems if sorted(each) == sorted(stem) or _differs_in_one_letter(each, stem)]
    found = difflib.get_close_matches(stem, stems, 1, CLOSE) or slips
    return stems[found[0]] if found else None


def _differs_in_one_letter(one: str, other: str) -> bool:
    return len(one) == len(other) > 4 and sum(a != b for a, b in zip(one, other)) == 1


def _is_users_own(name: str, meant: str, variables: Mapping[str, Any]) -> bool:
    """Another variable's template reads it, or it is a list or a mapping where ours is one value.

    One that is only spelled otherwise has to be read by the variable that it stands for.
    """
    if len({re.sub(r"[_-]", "", each.lower()) for each in (name, meant)}) == 1:
        return _is_read(name, [variables.get(meant)])
    if isinstance(variables[name], (list, dict)) and specs()[meant]["type"] in ("str", "int", "float", "bool"):
        return True
    return _is_read(name, [variables[other] for other in variables if other not in ("hostvars", "vars", "groups")])


def _is_read(name: str, values: list[object]) -> bool:
    reads = re.compile(rf"\{{[{{%].*\b{re.escape(name)}\b", re.DOTALL)

    def is_in(value: object) -> bool:
        if isinstance(value, (dict, list)):
            return any(map(is_in, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and bool(reads.search(value))

    return is_in(values)
