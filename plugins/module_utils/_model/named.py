"""The paths that a server's flags name. Each is an input, unless its name says that it is something else."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from enum import Enum
from typing import Any, Iterator, Mapping, NamedTuple

CACHE_TAG = "CACHEDIR.TAG"  # the usual mark of a folder that programs write to
_PATH = re.compile(r"(?:[^=/\s]+=|file://)?(/[^\n{}]*)")  # also as NAME=PATH. A template's text is none.
_SHARED = re.compile(r"/(tmp|var/tmp|run|dev|dev/shm|(proc|sys)(/.*)?)?")
_CREDENTIAL = re.compile(r"^ssl |\b(key|token|secret|password|cert) ?file$")
# Of these words in a name, the last decides: log-config-file is read, and config_dump_path is written.
_READ = r"config|template|plugin|module|model|weight|scale|adapter|lora|name or path"
_WRITTEN = r"cache|download|dump|log|logfile|logdir|logging|out|output|save|profile|profiler|trace|tmp|temp|scratch"
_WORKED_IN = r"compilation|transfer|offload|offloading|storage|spill|swap|thp|shm|media|socket|uds|pid|lock"
_TEXT = r"name|prefix|route|endpoint|url|root path|pattern|regex|str|stop|kwargs|prompt(?! adapter)|token"
_PLACE = re.compile(r"path|file|dir|folder|tokenizer")
_WORD = re.compile(rf"\b(?:({_READ})|{_WRITTEN}|{_WORKED_IN}|{_TEXT})s?\b")


class Role(Enum):
    INPUT = "input"  # a part of the release
    CREDENTIAL = "credential"  # read at the start, and like a secret no part of the release
    OTHER = "other"  # written by the server, or no place on the disk


class Named(NamedTuple):
    flag: str  # a dotted one, without its keys
    path: str
    role: Role


def by(flags: Mapping[str, Any]) -> list[Named]:
    return [
        Named(flag.partition(".")[0], path, _role(keys, path))
        for flag in sorted(flags)
        for keys, text in _texts(flag.split("."), flags[flag])
        for path in _paths(text)
    ]


def read_by(flags: Mapping[str, Any]) -> list[str]:
    """The paths that the server must be able to read."""
    return [each.path for each in by(flags) if each.role is not Role.OTHER]


def _texts(keys: list[str], value: object) -> Iterator[tuple[list[str], str]]:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):  # a template
            value = json.loads(value)
    if isinstance(value, dict):
        for key in sorted(value, key=str):
            yield from _texts([*keys, str(key)], value[key])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(keys, item)
    elif isinstance(value, str):
        yield keys, value


def _paths(text: str) -> list[str]:
    """It may be a list of them, or FILE:CLASS."""
    found = _PATH.fullmatch(text)
    if not found:
        return []
    return [found[1]] if os.path.lexists(found[1]) else list(filter(os.path.isabs, re.split("[,:]", found[1])))


def _role(keys: list[str], path: str) -> Role:
    *outer, leaf = (re.sub(r"[-_]+", " ", key.lower()) for key in keys)
    if _CREDENTIAL.search(leaf):
        return Role.CREDENTIAL
    words = list(_WORD.finditer(" ".join([*(key.replace("config", "") for key in outer), leaf])))
    if (words and not words[-1][1]) or _SHARED.fullmatch(os.path.normpath(path)):
        return Role.OTHER
    top = "/".join(path.split("/")[:2])
    if not (words or _PLACE.search(leaf) or "." in path or os.path.exists(top)):  # such as a URL's /v2
        return Role.OTHER
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return Role.OTHER if os.path.exists(os.path.join(folder, CACHE_TAG)) else Role.INPUT
