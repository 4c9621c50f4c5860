"""Checks as data: their shape, their files, those that ship, and which apply to a server."""

from __future__ import annotations

import base64
import difflib
import json
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

import yaml

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._engine.tasks import Task
from .._inputs import expressions, limits
from .sources import Blobs, Sources

CATALOGUE = Path(__file__).resolve().parents[3] / "files" / "checks.yml"
SPEECH = CATALOGUE.with_name("speech.wav")
LONGEST = 86400  # seconds

# The keys that the validator allows, each with its JSON Schema.
_REQUEST_KEYS: dict[str, Any] = {
    "path": {"description": "URL-encoded, such as /v1/completions.", "type": "string", "pattern": r"^/\S*$"},
    "method": {"description": "The HTTP method.", "type": "string"},
    "body": {"description": "Sent as JSON, with `model` filled in.", "type": "object"},
    "raw": {"description": "Text that is sent as it is, in place of `body`.", "type": "string"},
    "auth": {"description": "false leaves out the API key.", "type": "boolean"},
}
_REQUEST = {
    "type": "object",
    "properties": _REQUEST_KEYS,
    "required": ["path"],
    "additionalProperties": False,
    "not": {"required": ["body", "raw"]},
}
_SOURCES: dict[str, Any] = {
    "request": {"description": "One request. The expectations see its answer.", **_REQUEST},
    "requests": {
        "description": "Names mapped to requests, sent in order. The expectations see each answer under its name.",
        "type": "object",
        "minProperties": 1,
        "additionalProperties": _REQUEST,
    },
    "inspect": {"description": "No request. The expectations see the server's processes.", "enum": ["processes"]},
    "command": {
        "description": "Runs on the node: a text under /bin/sh, a list as it is. Without `expect` it must exit with 0.",
        "anyOf": [{"type": "string", "minLength": 1}, {"type": "array", "items": {"type": "string"}, "minItems": 1}],
    },
}
_KEYS: dict[str, Any] = {
    "name": {"description": "Shown in the report.", "type": "string"},
    "description": {"description": "What the check shows."},
    "expect": {
        "description": "JMESPath expressions. Each must be true.",
        "type": "array",
        "items": {"type": "string"},
        "minItems": 1,
    },
    "when": {"description": "A JMESPath expression. The check runs only where it is true.", "type": "string"},
    "timeout": {
        "description": "Seconds for the command, or for each request. The default is vllm_request_timeout.",
        "type": "integer",
        "minimum": 1,
        "maximum": LONGEST,
    },
    "needs": {
        "description": "Further files, folders or globs of the payload that come with the command.",
        "type": "array",
        "items": {"type": "string"},
    },
    "payload": {
        "description": "In vllm_checks: the controller's folder that has the command's files.",
        "type": "string",
    },
    **_SOURCES,
}
MAX_BYTES = 4 << 20
Check = dict[str, Any]


def schema() -> dict[str, Any]:
    """The JSON Schema of one check."""
    return {
        "type": "object",
        "properties": _KEYS,
        "required": ["name"],
        "anyOf": [{"required": ["expect"]}, {"required": ["command"]}],
        "additionalProperties": False,
        "oneOf": [{"required": [key]} for key in _SOURCES],
    }


@lru_cache(maxsize=None)
def catalogue() -> dict[str, Any]:
    """`default` names, `checks` and `forbid_log`."""
    return dict(yaml.load(CATALOGUE.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def _unknown(names: Iterable[object], known: Collection[str], what: str) -> Iterator[str]:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(known)}."
            yield f"unknown {what} {str(name)!r}. {hint}"


def _request_problems(request: object) -> Iterator[str]:
    if not isinstance(request, Mapping):
        yield "a request must be a mapping with `path`."
        return
    yield from _unknown(request, _REQUEST_KEYS, "request key")
    path = request.get("path")
    if not (isinstance(path, str) and path.startswith("/") and path.isascii() and path.split() == [path]):
        yield f"a request's path must start with / and be URL-encoded, found {path!r}."
    if "body" in request and "raw" in request:
        yield "a request has `body` or `raw`, not both."
    for key, kind in (("body", Mapping), ("raw", str), ("method", str), ("auth", bool)):
        if key in request and not isinstance(request[key], kind):
            yield f"a request's {key} must be a {kind.__name__.lower()}, found {request[key]!r}."


def expectations(check: Mapping[str, Any]) -> Any:
    return check.get("expect", ["rc == `0`"] if "command" in check else None)


def _problems(check: object) -> Iterator[str]:
    if not isinstance(check, Mapping):
        yield "a check must be a mapping with `name`, `request` and `expect`."
        return
    yield from _unknown(check, _KEYS, "key")
    if not isinstance(check.get("name"), str):
        yield "a check needs a `name`."
    if sum(key in check for key in _SOURCES) != 1:
        yield f"a check needs exactly one of {', '.join(_SOURCES)}."
    if check.get("inspect", "processes") != "processes":
        yield f"`inspect` must be `processes`, found {check['inspect']!r}."
    named = check.get("requests", {"": check["request"]} if "request" in check else {})
    if not isinstance(named, Mapping) or ("requests" in check and not named):
        yield "`requests` must map at least one name to a request."
    else:
        yield from (problem for request in named.values() for problem in _request_problems(request))
    words = check.get("command", "-")
    words = words if isinstance(words, list) else [words]
    if not (words and words[0] and all(isinstance(word, str) and "\0" not in word for word in words)):
        yield f"`command` must be a text or a list of texts, found {check['command']!r}. Quote numbers."
    needs = check.get("needs", [])
    if not (isinstance(needs, list) and all(isinstance(each, str) for each in (*needs, check.get("payload", "")))):
        yield "`needs` must be a list of paths, and `payload` a folder."
    if "command" not in check and {"needs", "payload"}.intersection(check):
        yield "`needs` and `payload` are for a `command`. Remove them."
    timeout = check.get("timeout", 1)
    if isinstance(timeout, bool) or not isinstance(timeout, int) or not 0 < timeout <= LONGEST:
        yield f"`timeout` must be a whole number of seconds from 1 to {LONGEST}, found {timeout!r}."
    expect = expectations(check)
    if not isinstance(expect, list) or not expect:
        yield "`expect` must list at least one JMESPath expression, or the check could never fail."
    else:
        yield from filter(None, map(expressions.problem, [*expect, check["when"]] if "when" in check else expect))


def validate(check: object, where: str) -> list[str]:
    return [f"{where}: {problem}" for problem in _problems(check)]


def resolve(chosen: Sequence[object]) -> list[dict[str, Any]]:
    """The user's list of names and inline checks, as checks. `-NAME` takes a shipped one out."""
    shipped = {check["name"]: check for check in catalogue()["checks"]}
    resolved: dict[str, Any] = {}
    problems, left_out = [], set()
    entries = chosen.replace(",", " ").split() if isinstance(chosen, str) else chosen  # a survey gives a string
    if entries and all(isinstance(entry, str) and entry.startswith("-") for entry in entries):
        entries = [*entries, "default"]
    for number, entry in enumerate(entries, 1):
        where = f"vllm_checks, item {number}"
        if isinstance(entry, str) and entry.startswith("-"):
            problems += [f"{where}: {problem}" for problem in _unknown([entry[1:]], shipped, "check")]
            left_out.add(entry[1:])
        elif isinstance(entry, str):
            problems += [f"{where}: {problem}" for problem in _unknown([entry], ["default", *shipped], "check")]
            names = catalogue()["default"] if entry == "default" else [entry]
            resolved.update((name, shipped[name]) for name in names if name in shipped)
        elif found := validate(entry, where):
            problems += found
        else:
            check = json.loads(json.dumps(entry, default=str))
            try:
                resolved[check["name"]] = _with_users_files(check) if "command" in check else check
            except FleetError as error:
                problems.append(f"{where}: {error}")
    refuse("The checks cannot be used.", problems)
    return [ordered(check) for name, check in resolved.items() if name not in left_out]


def ordered(check: Mapping[str, Any]) -> dict[str, Any]:
    """The check with its `requests` as a list of pairs, since a stored mapping loses its order."""
    return {**check, "requests": list(map(list, check["requests"].items()))} if "requests" in check else dict(check)


def tasks_of(check: Mapping[str, Any], server: Mapping[str, Any]) -> list[str]:
    """Those for which the check runs. What a model does shows only once its server answers."""
    servers = {task.value: {**server, "task": task.value, "generates": task is Task.GENERATE} for task in Task}
    return [task for task, each in servers.items() if "when" not in check or expressions.evaluate(check["when"], each)]


def attach(check: Check, sources: Sources) -> Check:
    """With `files`: those that the command names by a relative path, and those that it `needs`.

    They travel inside the check, so each kept release has its own.
    """
    if "payload" in check:
        raise FleetError(f"check {check['name']} has a `payload`, and a pack's check uses the pack's. Remove it.")
    command, top = check.get("command", []), sources.payload or sources.folder
    words = re.findall(r"[\w./+-]+", command) if isinstance(command, str) else command
    named = [word for word in words if word[:1] != "/" and ".." not in word.split("/") and os.path.isfile(top / word)]
    files = [file for name in (*named, *check.get("needs", [])) for file in sources.select(name).files]
    size = sum(path.stat().st_size for path in {file.path for file in files})
    limits.check_size(f"What check {check['name']} needs", size, MAX_BYTES, "Put large data on the node.")
    sent = {
        file.name: [base64.b64encode(file.path.read_bytes()).decode(), os.access(file.path, os.X_OK)] for file in files
    }
    return {**check, "files": sent} if sent else check


def _with_users_files(check: Check) -> Check:
    """One of vllm_checks, which names its own payload."""
    if "payload" not in check:
        if "needs" in check:
            raise FleetError("`needs` has no `payload`. Name the controller's folder that holds those files.")
        return check
    folder = Path(os.path.expanduser(check["payload"]))
    if not os.path.isdir(folder):
        raise FleetError(f"its payload {folder} is no folder on the controller. Give the full path of one.")
    found = attach({key: value for key, value in check.items() if key != "payload"}, Sources(folder, folder, Blobs()))
    if "files" not in found:
        raise FleetError(f"its command names no file in {folder}. Use a path relative to that, or list `needs`.")
    return found
