"""The files of weights that a loader would open in a folder, and what is wrong with one."""

from __future__ import annotations

import fnmatch
import json
import os
import re
import struct
from typing import Any, Iterable

from .._engine.loaders import NOT_WEIGHTS, Layout

_SHARD = re.compile(r"(.+-)(\d{5})(-of-(\d{5})\.\w+)")
_LARGEST_HEADER = 100_000_000  # the safetensors format's own limit


def obstacle(path: str) -> str | None:
    """Why this file cannot be opened."""
    if os.path.islink(path) and not os.path.exists(path):
        return f"is a link to {os.readlink(path)}, which leads to no file"
    if not os.path.isfile(path):
        return "is missing"
    return None if os.access(path, os.R_OK) else "cannot be read by this account"


def json_object(path: str) -> dict[str, Any]:
    why = obstacle(path)
    if why:
        raise ValueError(f"{os.path.basename(path)} {why}")
    with open(path, "rb") as stream:
        value = json.load(stream)
    if not isinstance(value, dict):
        raise ValueError("it holds no JSON object")
    return value


def wanted(folder: str, layouts: Iterable[Layout]) -> set[str]:
    """With those that are missing. Raises ValueError for a damaged index."""
    names = [name for name in os.listdir(folder) if not name.startswith(".") and not name.endswith(NOT_WEIGHTS)]
    absent: set[str] = set()
    for pattern, index in layouts:
        found = set(fnmatch.filter(names, pattern))
        try:
            listed = _listed(os.path.join(folder, index)) if index and index in names else _with_all_shards(found)
        except ValueError:
            if found:
                raise
            continue  # the leftover of a format that is not there
        if found or any(os.path.exists(os.path.join(folder, name)) for name in listed if "/" in name):
            return listed
        absent = absent or listed
    return absent


def _listed(index: str) -> set[str]:
    weight_map = json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError("weight_map is no mapping")
    return set(map(str, weight_map.values()))


def _with_all_shards(found: set[str]) -> set[str]:
    names = set(found)
    for stem, suffix, count in {shard.group(1, 3, 4) for shard in map(_SHARD.fullmatch, found) if shard}:
        numbers = range(1, int(count) + 1)
        from_zero = f"{stem}00000{suffix}" in found
        names.update(f"{stem}{n:05}{suffix}" for n in (numbers[:-1] if from_zero else numbers))
    return names


def damage(path: str) -> str | None:
    why = obstacle(path)
    if why:
        return why
    size = os.path.getsize(path)
    with open(path, "rb") as stream:
        start = stream.read(8)
        if start == b"version ":
            return "is a Git LFS pointer, not the weights"
        if len(start) < 8:
            return f"has only {size} bytes"
        if not path.endswith(".safetensors"):
            return None
        (length,) = struct.unpack("<Q", start)
        try:
            tensors = json.loads(stream.read(min(length, size, _LARGEST_HEADER)))
            ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
            expected = 8 + length + max(ends, default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            return "has no readable safetensors header"
    return None if size == expected else f"has {size} bytes, where its header calls for {expected}"
