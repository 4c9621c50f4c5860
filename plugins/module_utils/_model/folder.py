"""Whether a model's folder is complete, judged without loading it."""

from __future__ import annotations

import json
import os
import re
import struct
from typing import Any, Iterator, Mapping

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf", ".tensors")
_TOKENIZER = re.compile(r"tokenizer|tekken|vocab|.*\.(model|tiktoken)$")
_SHARD = re.compile(r"(.+-)(\d{5})(-of-(\d{5})\.\w+)")
_LARGEST_HEADER = 100_000_000  # the safetensors format's own limit


def _json_object(path: str) -> dict[str, Any]:
    with open(path, "rb") as stream:
        value = json.load(stream)
    if not isinstance(value, dict):
        raise ValueError("it holds no JSON object")
    return value


def _damage(path: str) -> str | None:
    """What is wrong with one file of weights."""
    if not os.path.isfile(path):
        return "is missing"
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


def _weight_files(folder: str, names: list[str]) -> set[str]:
    """The files that vLLM will read. It prefers safetensors, so other formats beside them may be incomplete."""
    for suffix in _WEIGHTS:
        wanted = {name for name in names if name.endswith(suffix)}
        indexes = [name for name in names if name.endswith(suffix + ".index.json")]
        if indexes:
            maps = [_json_object(os.path.join(folder, index)).get("weight_map", {}) for index in indexes]
            if not all(isinstance(weight_map, dict) for weight_map in maps):
                raise ValueError("weight_map is no mapping")
            return {str(name) for weight_map in maps for name in weight_map.values()}
        for shard in filter(None, map(_SHARD.fullmatch, list(wanted))):
            numbers = range(1, int(shard[4]) + 1)
            from_zero = f"{shard[1]}00000{shard[3]}" in wanted
            wanted.update(f"{shard[1]}{n:05}{shard[3]}" for n in (numbers[:-1] if from_zero else numbers))
        if wanted:
            return wanted
    return set()


def gaps(folder: str, args: Mapping[str, Any]) -> Iterator[str]:
    names = sorted(os.listdir(folder))
    config = next((name for name in ("config.json", "params.json") if name in names), None)
    if config:
        try:
            _json_object(os.path.join(folder, config))
        except ValueError as error:
            yield f"{config} is damaged ({error})"
    elif not args.get("hf-config-path"):
        yield "config.json is missing"
    has_tokenizer = any(_TOKENIZER.match(name) and name != "tokenizer_config.json" for name in names)
    if not (has_tokenizer or args.get("tokenizer") or args.get("skip-tokenizer-init")):
        yield "there is no tokenizer file, such as tokenizer.json"
    if args.get("load-format") == "dummy":
        return
    try:
        weights = _weight_files(folder, names)
    except ValueError as error:
        yield f"the index of its weights is damaged ({error})"
        return
    if not weights:
        yield f"there are no weights ({', '.join('*' + suffix for suffix in _WEIGHTS)})"
    for name in sorted(weights):
        damage = _damage(os.path.join(folder, name))
        if damage:
            yield f"{name} {damage}"


def problems(model: str, args: Mapping[str, Any]) -> list[str]:
    """Empty for a name on a model hub, which only the server can resolve."""
    if model.startswith((".", "~")):
        return [f"The model's path {model} is not absolute. Give vllm_model as the node sees it, starting with /."]
    if not os.path.isabs(model):
        return []
    if not os.path.exists(model):
        return [f"The model {model} does not exist on this node. Copy or mount it there, or correct vllm_model."]
    try:
        found = list(gaps(model, args)) if os.path.isdir(model) else list(filter(None, [_damage(model)]))
    except OSError as error:
        found = [f"{error.filename} cannot be read ({error.strerror})"]
    return [f"The model {model} is incomplete: {'; '.join(found)}. Copy or download it again."] if found else []
