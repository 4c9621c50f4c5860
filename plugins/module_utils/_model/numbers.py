"""Those of a model's files that are meant to change its numbers. A template or a sampling default is not."""

from __future__ import annotations

import re
from typing import Mapping

from .._base import digests
from . import weights
from .contents import MODEL, Parts

# Each kind's files, and the flag that may name a further folder of them.
_KINDS = {
    "weights": (r"|.*\.(safetensors|bin|pth?|gguf|tensors|np[yz]|onnx|ckpt)", None),
    "config": (r"(.*/)?(config|params|modules|\w*quant\w*_config)\.json", "hf-config-path"),
    "tokenizer": (
        r"(?!tokenizer_config)((tokenizer|tekken|vocab|merges|added_tokens)[^/]*|.*\.(model|tiktoken))",
        "tokenizer",
    ),
    "code": (r".*\.py", None),
}
# In a config, these decide no number.
_NOTES = ("transformers_version", "_name_or_path", "use_cache", "initializer_range", "eos_token_id", "pad_token_id")


def digested(parts: Parts, hashes: Mapping[str, str]) -> dict[str, str]:
    """`hashes` are by path. A model that is not on the node has none."""
    found = {}
    for kind, (pattern, flag) in _KINDS.items() if MODEL in parts else ():
        files = {**parts[MODEL], **parts.get(flag or "", {})}
        chosen = {name: path for name, path in files.items() if re.fullmatch(pattern, name)}
        found[kind] = digests.of_value(
            {name: _settings(path) if kind == "config" else hashes[path] for name, path in chosen.items()}
        )
    return found


def _settings(path: str) -> object:
    try:
        return {name: value for name, value in weights.json_object(path).items() if name not in _NOTES}
    except ValueError:
        return digests.of_file(path)
