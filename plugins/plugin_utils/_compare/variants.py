"""Reads vllm_variants: each is the inventory's release, with some things changed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from ...module_utils._base import errors
from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._records.request import Request
from ...module_utils._slot import secrets

BASE = "inventory"
MOST, LONGEST_NAME = 12, 60
KEYS = {"args": Mapping, "env": Mapping, "packs": list, "add_packs": list}
EXAMPLE = "{eager: {args: {enforce_eager: true}}}"


def releases(given: object, base: Request) -> dict[str, Request]:
    """The inventory's own comes last."""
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


def _varied(base: Request, variant: Mapping[str, Any]) -> Request:
    server, own = errors.given(base.server), variant.get("env", {})
    if hidden := sorted(secrets.among(own)):  # only those of the inventory travel sealed
        raise FleetError(f"A variant sets {', '.join(hidden)}, which is a secret. Put it in vllm_secret_env.")
    args = {_flag(name): value for flags in (server.args, variant.get("args", {})) for name, value in flags.items()}
    return replace(
        base,
        server=replace(server, args=args) if variant.get("args") else server,
        env={name: value for name, value in {**base.env, **own}.items() if value is not None or name not in own},
        packs=[*variant.get("packs", base.packs), *variant.get("add_packs", [])],
        force=False,
        packs_are_unset=False,
    )


def _flag(name: object) -> str:
    head, dot, rest = str(name).removeprefix("--").partition(".")
    return head.replace("_", "-") + dot + rest
