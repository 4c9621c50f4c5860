"""The service's secret environment. It is no part of any release."""

from __future__ import annotations

import base64
import json
import os
from typing import Any, Mapping

from .._base import durable
from .._base.errors import FleetError
from .._store.store import Store

API_KEY = "VLLM_API_KEY"
FILE = "secrets.json"
VERIFIED_FILE = "secrets.verified.json"  # only from a change of secrets until the next verification
SHORTEST_REDACTED = 4


def seal(given: object) -> dict[str, str]:
    """On the controller: the `secrets` option as one opaque value.

    Ansible blanks every occurrence of a no_log value in a result, so a secret "1" would ruin each hash in it.
    """
    if not isinstance(given, Mapping) or set(given) - {"api_key", "env"}:
        raise FleetError("`secrets` must be a mapping with `api_key`, `env` or both.")
    if not isinstance(given.get("env") or {}, Mapping):
        raise FleetError("vllm_secret_env must be a mapping of names to values.")
    env = {str(name): str(value) for name, value in (given.get("env") or {}).items()}
    if given.get("api_key") not in (None, ""):
        env[API_KEY] = str(given["api_key"])
    key = env.get(API_KEY, "")
    if key != key.strip() or not (key.isascii() and key.isprintable()):
        raise FleetError(
            "vllm_api_key has a line break, a space at one end, or a character outside ASCII, so no client could "
            "send it. If it comes from a file or a vault, add `| trim`."
        )
    return {"sealed": "sealed:" + base64.b64encode(json.dumps(env).encode()).decode()}


def unseal(option: Mapping[str, str] | None) -> dict[str, str]:
    return dict(json.loads(base64.b64decode(option["sealed"].partition(":")[2]))) if option else {}


def load(store: Store) -> dict[str, str]:
    return dict(durable.read_json(store.path(FILE)) or {})


def last_verified(store: Store) -> dict[str, str]:
    earlier = durable.read_json(store.path(VERIFIED_FILE))
    return load(store) if earlier is None else dict(earlier)


def confirm(store: Store) -> None:
    durable.remove(store.path(VERIFIED_FILE))


def save(store: Store, env: Mapping[str, str], owner: tuple[int, int] | None) -> None:
    """Only while the server is stopped, so that the file always says what the running one was given."""
    if load(store) != env and not os.path.exists(store.path(VERIFIED_FILE)):
        durable.write_json(store.path(VERIFIED_FILE), load(store), 0o400)
    durable.write(store.path(FILE), json.dumps(env).encode(), 0o400, owner)


def redact(value: Any, *secret_envs: Mapping[str, str]) -> Any:
    """`value` with the secrets blanked in each of its strings."""
    if isinstance(value, dict):
        return {name: redact(item, *secret_envs) for name, item in value.items()}
    if isinstance(value, list):
        return [redact(item, *secret_envs) for item in value]
    if isinstance(value, str):
        for secret in sorted((secret for env in secret_envs for secret in env.values()), key=len, reverse=True):
            if len(secret) >= SHORTEST_REDACTED:
                value = value.replace(secret, "********")
    return value
