"""Paths, and the rules for relative ones that come from packs, diffs and archives."""

from __future__ import annotations

import os
import shutil

from .errors import FleetError

# Marker files and a commit's work folders start with this. No pack may name one.
RESERVED_PREFIX = ".fleetops-vllm"
# The model's folder is a root like a package, with this for its name. Users write `model:FILE`, without the slash.
MODEL = "model:"
# At the top of each virtual environment that the collection has made.
ENVIRONMENT_RECORD = "fleetops.json"


def relative(path: str) -> str:
    """`path` without `./` and doubled slashes. Refuses whatever could leave the folder that it is joined to."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts or "\0" in path or not parts:
        raise FleetError(f"{path!r} leaves its root. Use a relative path without '..'.")
    return "/".join(parts)


def target(path: str) -> str:
    """A clean target path: a package's name and a file in it, a top-level module, or a file of the model."""
    clean = relative(f"{MODEL}/{path[len(MODEL) :]}" if path.startswith(MODEL) else path)
    for part in clean.split("/"):
        if part.startswith(RESERVED_PREFIX) or part == "__pycache__":
            raise FleetError(f"{path!r} cannot be a target: {part} is not a pack's to change. Leave it out.")
    return clean


def shown(path: str) -> str:
    """A clean target path, as users write it."""
    return MODEL + path[len(MODEL) + 1 :] if is_within(path, MODEL) else path


def existing(path: str) -> str:
    """Itself, or else the nearest folder above it that is there."""
    return path if os.path.exists(path) else existing(os.path.dirname(path) or "/")


def free(path: str) -> int:
    """Bytes, on the disk where it is or would be."""
    return shutil.disk_usage(existing(path)).free


def names(folder: str) -> list[str]:
    """What a folder holds, in order. One that is not there holds nothing."""
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it. Both must be normalised."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
