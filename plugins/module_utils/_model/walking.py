"""All the files of a model's folder, but for those that are known to be unused."""

from __future__ import annotations

import fnmatch
import os
import re
from typing import Collection, Iterable, Iterator, NamedTuple

from .._base import paths
from .._base.errors import FleetError
from .named import CACHE_TAG

MOST_FILES = 20_000
OTHER_FORMAT, UNREADABLE = "another format of the weights", "unreadable"
_TRAINING = r"training_args|optimizer|scheduler|scaler|rng_state(_\d+)?|trainer_(state|log)|\w*_results"
# A folder's name ends in a slash.
_UNUSED = {
    "no part of a model": r"\..*|(__pycache__|lost\+found)/|.*(\.(lock|incomplete|tmp|bak|pid)|~)",
    "a log": r"logs/|.*\.(log|out|err)(\.\d+)?(\.gz)?",
    "documentation": r"(?i)(readme|licen[cs]e|notice)(\.\w+)?|.*\.md",
    "a trainer's": rf"(checkpoint-\d+|global_step\d+|runs|wandb)/|({_TRAINING})\.(bin|pth?|jsonl?)|events\.out\..*",
    OTHER_FORMAT: r"(original|onnx|openvino|coreml|metal)/|(tf|flax|rust|openvino)_model\b.*",
}
# Beside the weights that are loaded, these are the same again. A head or a projector has a name of its own.
_MAIN_WEIGHTS = re.compile(
    r"(pytorch_model|model|(.*/)?consolidated)(\.fp\d+)?([-.](\d+|of|rank|part))*\.(safetensors|bin|pth?|onnx|tensors)"
    r"|[^/]*\.gguf"
)


class Walked(NamedTuple):
    files: dict[str, str]  # each path by its name
    left_out: dict[str, str]  # why, by the name of a file or a folder


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A folder stands for all that is in it."""
    bare = (os.path.normpath(pattern) for pattern in patterns)
    return any(fnmatch.fnmatchcase(name, each) or fnmatch.fnmatchcase(name, f"{each}/*") for each in bare)


def is_main_weights(name: str) -> bool:
    return bool(_MAIN_WEIGHTS.fullmatch(name))


def walk(folder: str, without_weights: bool, others: Collection[str] = (), include: Collection[str] = ()) -> Walked:
    """`without_weights` leaves out the main ones, in every format. `others` are real paths that are not the model's."""
    found = Walked({}, {})

    def visit(name: str, above: list[str], inherited: str | None) -> None:
        path = os.path.join(folder, name)
        real, is_folder = os.path.realpath(path), os.path.isdir(path)
        why = inherited or _why_unused(name + "/" * is_folder, path, without_weights)
        if real in others:
            why = "no part of a model"
        if matches(name, include):
            why = None
        obstacle = _obstacle(path, real, above)
        if (why or obstacle) and not inherited:
            found.left_out[name + "/" * is_folder] = str(why or obstacle)
        if is_folder and not obstacle and (include or not why):
            for inner in _names(path, name + "/"):
                visit(inner, [*above, real], why)
        elif not (why or obstacle):
            found.files[name] = path
        if len(found.files) > MOST_FILES:
            raise FleetError(
                f"{folder} has over {MOST_FILES} files, which is too many to tell when they change. Move away what "
                f"the server does not read, or put an empty file {CACHE_TAG} into each such folder."
            )

    for top in _names(folder, "") if os.access(folder, os.R_OK | os.X_OK) else ():
        visit(top, [os.path.realpath(folder)], None)
    return found


def _names(folder: str, prefix: str) -> Iterator[str]:
    return (prefix + name for name in sorted(os.listdir(folder)))


def _why_unused(name: str, path: str, without_weights: bool) -> str | None:
    if without_weights and is_main_weights(name):
        return OTHER_FORMAT
    if os.path.exists(os.path.join(path, CACHE_TAG)):
        return "a cache"
    last = os.path.basename(path) + "/" * name.endswith("/")
    return next((why for why, pattern in _UNUSED.items() if re.fullmatch(pattern, last)), None)


def _obstacle(path: str, real: str, above: list[str]) -> str | None:
    if not os.path.exists(path) or any(paths.is_within(each, real) for each in above):
        return "a link that leads nowhere, or in a circle"
    if not (os.path.isfile(path) or os.path.isdir(path)):
        return "no part of a model"
    return None if os.access(path, os.R_OK | os.X_OK * os.path.isdir(path)) else UNREADABLE
