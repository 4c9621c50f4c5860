"""What a server's model consists of: the files that decide its answers, and one digest for each part."""

from __future__ import annotations

import glob
import os
import re
from typing import Any, Dict, Iterable, Mapping

from .._base import digests
from .._engine import loaders
from . import weights
from .hashes import Hashes

MODEL = "model"
# Under the flag that names a part, or MODEL: each file's path by its name within the part.
Parts = Dict[str, Dict[str, str]]
# Settings, the tokenizer, templates and code. A model card, a licence and a trainer's records decide no answer.
_SETTINGS = re.compile(r"(tokenizer|tekken|vocab).*|.*\.(json|jinja|txt|model|tiktoken|py)")
_RECORDS = re.compile(r"(?i)(readme|licen[cs]e|notice|trainer_state|\w*_results)\.\w+")
_SUBFOLDERS = ("additional_chat_templates", "[0-9]*_*")  # the latter are the pooling stages of an embedding model
_FLAGS = ("tokenizer", "hf-config-path", "generation-config", "chat-template")


def parts(model: str | None, args: Mapping[str, Any], vllm: str | None) -> Parts:
    """Those that are on this node. What is missing or damaged is the preflight's to name."""
    found = {MODEL: of_model(str(model), args, vllm)}
    found.update({flag: _files(str(args.get(flag)), []) for flag in _FLAGS})
    found["speculative-model"] = _files(str(loaders.draft_model(args)), loaders.USUAL)
    found["lora-modules"] = {
        f"{number}/{name}": path
        for number, adapter in enumerate(loaders.adapters(args))
        for name, path in _files(adapter, loaders.USUAL).items()
    }
    return {name: files for name, files in found.items() if files}


def of_model(model: str, args: Mapping[str, Any], vllm: str | None) -> dict[str, str]:
    """A model that is one file has it under the empty name."""
    is_dummy = args.get("load-format") == loaders.DUMMY
    return _files(model, loaders.layouts(args, vllm) or ([] if is_dummy else loaders.USUAL))


def paths(of: Parts) -> list[str]:
    return [path for files in of.values() for path in files.values()]


def size(files: Iterable[str]) -> int:
    return sum(map(os.path.getsize, files))


def digested(of: Parts, hashes: Hashes) -> dict[str, str]:
    known = hashes.of(paths(of))
    return {part: digests.of_value({name: known[path] for name, path in files.items()}) for part, files in of.items()}


def _files(path: str, layouts: list[loaders.Layout]) -> dict[str, str]:
    if not (os.path.isabs(path) and os.path.isdir(path)):
        return {"": path} if os.path.isabs(path) and os.path.isfile(path) else {}
    names = {name for name in os.listdir(path) if _SETTINGS.fullmatch(name) and not _RECORDS.fullmatch(name)}
    try:
        names |= weights.wanted(path, layouts)
    except ValueError:  # the index is among the names, so mending it makes another model
        names |= weights.wanted(path, [layout._replace(index_file=None) for layout in layouts])
    for pattern in _SUBFOLDERS:
        names.update(os.path.relpath(each, path) for each in glob.glob(os.path.join(glob.escape(path), pattern, "*")))
    located = {name: os.path.join(path, name) for name in sorted(names) if not name.startswith(".")}
    return {name: file for name, file in located.items() if os.path.isfile(file)}
