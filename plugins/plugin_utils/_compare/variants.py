"""Reads vllm_variants: each is the inventory's release, with some things changed."""

from __future__ import annotations

from typing import Any, Mapping

from ...module_utils._base.errors import FleetError, refuse

BASE = "inventory"
MOST, LONGEST_NAME = 12, 60
KEYS = {"args": Mapping, "env": Mapping, "packs": list, "add_packs": list}
EXAMPLE = "{eager: {args: {enforce_eager: true}}}"


def releases(given: object, base: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The stage module's options for each. The inventory's own come last."""
    if not isinstance(given, Mapping) or not 0 < len(given) <= MOST:
        raise FleetError(f"vllm_variants must map 1 to {MOST} names to what each changes, such as {EXAMPLE}.")
    problems = []
    for name, variant in given.items():
        if name == BASE or not (str(name).isprintable() and 0 < len(str(name)) <= LONGEST_NAME):
            problems.append(f"{name!r} cannot be a name. Use up to {LONGEST_NAME} characters, and not {BASE!r}.")
        if not isinstance(variant, Mapping):
            problems.append(f"{name} is no mapping. Write it like {EXAMPLE}.")
            continue
        for key, value in variant.items():
            if key not in KEYS:
                problems.append(f"{name} has the key {key}, which is none of {', '.join(KEYS)}.")
            elif not isinstance(value, KEYS[key]):
                problems.append(f"{key} of {name} must be a {'list' if KEYS[key] is list else 'mapping'}.")
    refuse("vllm_variants cannot be used:", problems)
    return {str(name): _varied(base, variant) for name, variant in {**given, BASE: {}}.items()}


def _varied(base: Mapping[str, Any], variant: Mapping[str, Any]) -> dict[str, Any]:
    args = {
        _flag(name): value
        for flags in (base["server"]["args"], variant.get("args", {}))
        for name, value in flags.items()
    }
    env = {**base["env"], **variant.get("env", {})}
    return {
        **base,
        "server": {**base["server"], "args": args if variant.get("args") else base["server"]["args"]},
        "env": {name: value for name, value in env.items() if value is not None or name not in variant.get("env", {})},
        "packs": [*variant.get("packs", base["packs"]), *variant.get("add_packs", [])],
        "force": False,
    }


def _flag(name: object) -> str:
    head, dot, rest = str(name).removeprefix("--").partition(".")
    return head.replace("_", "-") + dot + rest
