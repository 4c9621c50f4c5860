"""What a server's model consists of: its files and those that flags name, with one digest for each part.

The core is what a loader is known to open. A baseline names its model by that digest, so a change of the rule would
excuse a wrong release as a new model. Every other file counts as a further one, unless it is known to be unused.
"""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from typing import Any, Dict, Iterable, Mapping

from .._base import digests
from .._engine import loaders
from . import named, walking, weights
from .hashes import Hashes

MODEL = "model"
# Under the flag that names a part, or MODEL: each file's path by its name within the part.
Parts = Dict[str, Dict[str, str]]
# Settings, the tokenizer, templates and code. A model card, a licence and a trainer's records decide no answer.
_SETTINGS = re.compile(r"(tokenizer|tekken|vocab).*|.*\.(json|jinja|txt|model|tiktoken|py)")
_RECORDS = re.compile(r"(?i)(readme|licen[cs]e|notice|trainer_state|\w*_results)\.\w+")
_SUBFOLDERS = ("additional_chat_templates", "[0-9]*_*")  # the latter are the pooling stages of an embedding model
_FLAGS = ("tokenizer", "hf-config-path", "generation-config", "chat-template")
_OPENED = re.compile(
    r"(config|params|tekken|added_tokens|special_tokens_map|(generation|(pre)?processor|tokenizer|hf_quant)_config)\.json"
    r"|(tokenizer|vocab)\.(json|model|txt)|merges\.txt|chat_template\.(jinja|json)"
)


def parts(model: str | None, args: Mapping[str, Any], vllm: str | None) -> Parts:
    """The core, as far as it is on this node. What is missing or damaged is the preflight's to name."""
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


def further(model: str | None, args: Mapping[str, Any], vllm: str | None, ours: Iterable[str]) -> Parts:
    """All that is not in the core. `ours` are the paths that the collection itself writes."""
    core, flagged = parts(model, args, vllm), named.by(args)
    counted = set(paths(core))
    others = {os.path.realpath(each.path) for each in flagged if each.role is not named.Role.INPUT}
    others.update(map(os.path.realpath, ours))

    def rest(path: str, without_weights: bool) -> dict[str, str]:
        if os.path.realpath(path) in others and not os.path.isdir(path):
            return {}
        files = walking.walk(path, without_weights, others).files if os.path.isdir(path) else _files(path, [])
        return {name: file for name, file in files.items() if file not in counted}

    found: Parts = {}
    if model and os.path.isabs(model):
        found[MODEL] = rest(model, has_known_weights(core.get(MODEL, {}), args, loaders.layouts(args, vllm)))
    for flag in {each.flag for each in flagged}:
        inputs = [each.path for each in flagged if (each.flag, each.role) == (flag, named.Role.INPUT)]
        found[flag] = {
            f"{number}/{name}": file
            for number, path in enumerate(inputs)
            for name, file in rest(path, without_weights=flag in _FLAGS).items()
        }
    return {name: files for name, files in found.items() if files}


def has_known_weights(core: Iterable[str], args: Mapping[str, Any], layouts: list[loaders.Layout] | None) -> bool:
    """Whether the core has all that the loader takes of the main weights. A plugin's loader may take any."""
    is_found = any(fnmatch.fnmatchcase(name, layout.pattern) for layout in layouts or [] for name in core)
    return is_found or args.get("load-format") == loaders.DUMMY


def is_opened(path: str) -> bool:
    """Whether every server opens a file of this name, if the core has it."""
    name = os.path.basename(path)
    return is_setting(name) or walking.is_main_weights(name)


def is_setting(name: str) -> bool:
    """Whether it is one that every server looks for."""
    return bool(_OPENED.fullmatch(name))


def paths(of: Parts) -> list[str]:
    return [path for files in of.values() for path in files.values()]


def size(files: Iterable[str]) -> int:
    return sum(map(os.path.getsize, files))


def digested(of: Parts, hashes: Hashes) -> dict[str, str]:
    known = hashes.of(paths(of))
    return {part: digests.of_value({name: known[path] for name, path in files.items()}) for part, files in of.items()}


def _files(path: str, layouts: list[loaders.Layout]) -> dict[str, str]:
    if not (os.path.isabs(path) and os.access(path, os.R_OK)):
        return {}
    if not os.path.isdir(path):
        return {"": path} if os.path.isfile(path) else {}
    names = {name for name in os.listdir(path) if _SETTINGS.fullmatch(name) and not _RECORDS.fullmatch(name)}
    try:
        names |= weights.wanted(path, layouts)
    except ValueError:  # the index is among the names, so mending it makes another model
        names |= weights.wanted(path, [layout._replace(index_file=None) for layout in layouts])
    for pattern in _SUBFOLDERS:
        names.update(os.path.relpath(each, path) for each in glob.glob(os.path.join(glob.escape(path), pattern, "*")))
    located = {name: os.path.join(path, name) for name in sorted(names) if not name.startswith(".")}
    return {name: file for name, file in located.items() if os.path.isfile(file) and os.access(file, os.R_OK)}
