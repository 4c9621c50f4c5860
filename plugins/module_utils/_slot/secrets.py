"""The service's secret environment. It is no part of any release."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from contextlib import suppress
from typing import Any, Dict, Mapping

from .._base import durable, ports
from .._base.blanking import looks_secret
from .._base.errors import FleetError
from .._engine.traits import API_KEY, FURTHER_KEYS
from .._records.release import Server
from .._store.store import Store, decoded

FILE = "secrets.json"
VERIFIED_FILE = "secrets.verified.json"  # from a change of secrets until the new ones are verified
PREVIOUS_FILE = "secrets.previous.json"  # the same, from then until the run ends
FILES = (FILE, VERIFIED_FILE, PREVIOUS_FILE)
_KEYS = (API_KEY, FURTHER_KEYS)
# As _launcher/guard.py reads and writes them. It can import nothing of ours.
GUARDS_KEYS, GUARD_FOLLOWS = ("witness", "keys"), ("run", "follows-keys")


def seal(given: object) -> dict[str, str]:
    """On the controller: the `secrets` option as one opaque value.

    Ansible blanks every occurrence of a no_log value in a result, so a secret "1" would ruin each hash in it.
    """
    if not isinstance(given, Mapping) or set(given) - {"api_key", "env"}:
        raise FleetError("`secrets` must be a mapping with `api_key`, `env` or both.")
    if not isinstance(given.get("env") or {}, Mapping):
        raise FleetError("vllm_secret_env must be a mapping of names to values.")
    env = {str(name): str(value) for name, value in (given.get("env") or {}).items() if value is not None}
    for number, (name, value) in enumerate(env.items(), 1):
        if not name or "=" in name or "\0" in name + value:  # such a name may hold the secret, so it is not shown
            raise FleetError(
                f"Entry {number} of vllm_secret_env cannot be a variable: its name is empty or has `=`, or it holds a "
                "NUL character. Write `NAME: value`."
            )
    env.update(_as_variables(_keys(env.get(API_KEY) if given.get("api_key") in (None, "", []) else given["api_key"])))
    return {"sealed": "sealed:" + base64.b64encode(json.dumps(env).encode()).decode()}


def _as_variables(listed: list[str]) -> dict[str, str]:
    first, *further = listed or [""]
    return {name: value for name, value in ((API_KEY, first), (FURTHER_KEYS, "\n".join(further))) if value}


def _keys(given: object) -> list[str]:
    """No message shows one."""
    listed = [] if given in (None, "") else given if isinstance(given, list) else [given]
    if any(isinstance(key, (bool, float, list, Mapping)) for key in listed):
        raise FleetError("vllm_api_key must be one key or a list of keys, each a text. Put quotes around each.")
    found = list(dict.fromkeys("" if key is None else str(key) for key in listed))
    for key in found:
        if not key:
            raise FleetError("vllm_api_key lists an empty key, as a lookup gives that finds nothing. Correct it.")
        if key[0] + key[-1] == "[]":
            raise FleetError('vllm_api_key is the text of a list. With -e, write JSON: {"vllm_api_key": ["A", "B"]}.')
        if key != key.strip() or not (key.isascii() and key.isprintable()):
            raise FleetError(
                "vllm_api_key has a line break, a space at one end, or a character outside ASCII, so no client could "
                "send it. If it comes from a file or a vault, add `| trim`."
            )
    return found


def keys(env: Mapping[str, str]) -> list[str]:
    return list(filter(None, [env.get(API_KEY), *env.get(FURTHER_KEYS, "").splitlines()]))


def without_other_keys(env: Mapping[str, str], held: Mapping[str, str]) -> Mapping[str, str]:
    """A key that a server does not hold may have been removed. If that leaves it none, it keeps its own."""
    if not (keys(env) and keys(held)):
        return env
    kept = [key for key in keys(env) if key in keys(held)] or keys(held)
    return {**{name: value for name, value in env.items() if name not in _KEYS}, **_as_variables(kept)}


def among(plain_env: Mapping[str, Any]) -> dict[str, str]:
    """The secrets that stand in vllm_env. The key has a variable of its own, and is refused there."""
    texts = {str(name): str(value) for name, value in plain_env.items() if value is not None and name != API_KEY}
    return {name: value for name, value in texts.items() if looks_secret(name, value)}


def unseal(option: Mapping[str, str] | None) -> dict[str, str]:
    return dict(json.loads(base64.b64decode(option["sealed"].partition(":")[2]))) if option else {}


def _first(store: Store, *names: str) -> dict[str, str]:
    for path in map(store.path, names):
        stored = durable.read_json(path)
        if stored is not None:
            return decoded(Dict[str, str], stored, path)
    return {}


def load(store: Store) -> dict[str, str]:
    """Those that the server has."""
    return _first(store, FILE)


def last_verified(store: Store, before_this_run: bool = False) -> dict[str, str]:
    return _first(store, *[PREVIOUS_FILE] * before_this_run, VERIFIED_FILE, FILE)


def known(store: Store) -> list[dict[str, str]]:
    """All that a log could show."""
    return [_first(store, name) for name in FILES]


def save(store: Store, env: Mapping[str, str], owner: tuple[int, int] | None) -> None:
    """Only while the server is stopped, or `can_follow`, so that the file always says what the running one has."""
    if load(store) != env and not os.path.exists(store.path(VERIFIED_FILE)):
        durable.write_json(store.path(VERIFIED_FILE), load(store), 0o400)
    if keys(env) and os.path.isdir(store.path(GUARDS_KEYS[0])):
        durable.write(store.path(*GUARDS_KEYS), _digests(env), 0o400, owner)
    else:
        durable.remove(store.path(*GUARDS_KEYS))
    durable.write(store.path(FILE), json.dumps(env).encode(), 0o400, owner)


def _digests(env: Mapping[str, str]) -> bytes:
    return "".join(f"{hashlib.sha256(key.encode()).hexdigest()}\n" for key in keys(env)).encode()


def differ(store: Store, env: Mapping[str, str]) -> bool:
    """Also if a run was killed between the two writes of `save`."""
    with suppress(FileNotFoundError), open(store.path(*GUARDS_KEYS), "rb") as stream:
        if stream.read() != _digests(env):
            return True
    return load(store) != env


def can_follow(store: Store, server: Server, env: Mapping[str, str]) -> bool:
    """Whether the running server can take `env` without a restart. Its guard says whether it reads keys anew."""
    held, wanted = ({name: it for name, it in each.items() if name not in _KEYS} for each in (load(store), env))
    follows = server.is_headless or os.path.exists(store.path(*GUARD_FOLLOWS))
    return follows and held == wanted and bool(keys(env))


def described(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """How the keys differ."""
    counts = {"added": len({*keys(new)} - {*keys(old)}), "removed": len({*keys(old)} - {*keys(new)})}
    said = [f"{count} key{'s' * (count > 1)} {how}" for how, count in counts.items() if count]
    return ", ".join(said) or "keys changed"


def confirm(store: Store) -> None:
    with suppress(FileNotFoundError):
        os.rename(store.path(VERIFIED_FILE), store.path(PREVIOUS_FILE))


def take_back(store: Store) -> None:
    """Undo `confirm`."""
    with suppress(FileNotFoundError):
        os.rename(store.path(PREVIOUS_FILE), store.path(VERIFIED_FILE))


def has_previous(store: Store) -> bool:
    return os.path.exists(store.path(PREVIOUS_FILE))


def forget_previous(store: Store) -> None:
    durable.remove(store.path(PREVIOUS_FILE))


def refuse_exposure(server: Server, env: Mapping[str, str]) -> None:
    if not (env.get(API_KEY) or server.allow_unauthenticated or ports.resolve(server.host).is_loopback):
        raise FleetError(
            f"The server would listen on {server.host} without a key. Set vllm_api_key (in a container, "
            f"{API_KEY}), or set vllm_allow_unauthenticated if the network itself is trusted."
        )
