"""Which files of a model's folder vLLM's loaders open."""

from __future__ import annotations

import fnmatch
import os
import re
from typing import Any, Mapping, NamedTuple

from .._base.json_text import mapping

INDEX = "model.safetensors.index.json"
NOT_WEIGHTS = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
DUMMY, MISTRAL = "dummy", "mistral"


class Layout(NamedTuple):
    pattern: str
    index_file: str | None = None  # if the folder has it, it lists the files


_SAFETENSORS, _PICKLED = Layout("*.safetensors", INDEX), Layout("*.bin", "pytorch_model.bin.index.json")
_MISTRAL = Layout("consolidated*.safetensors", "consolidated.safetensors.index.json")
USUAL = [_SAFETENSORS, _PICKLED, Layout("*.pt")]
_FORMATS = {
    **dict.fromkeys(("auto", "hf", "bitsandbytes"), USUAL),
    **{name: [_SAFETENSORS] for name in ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer")},
    MISTRAL: [_MISTRAL],
    "pt": [Layout("*.pt")],
    "npcache": [_PICKLED],
    "gguf": [Layout("*.gguf")],
}


def layouts(flags: Mapping[str, Any], vllm: str | None) -> list[Layout] | None:
    """The first that has a file is loaded. None for a loader whose weights may lie elsewhere, or nowhere.

    `vllm` is the package's folder.
    """
    chosen = str(flags.get("load-format") or "auto").lower()
    extra = mapping(flags.get("model-loader-extra-config"))
    if chosen in ("sharded_state", "runai_streamer_sharded"):
        return [Layout(re.sub(r"\{\w*\}", "*", str(extra.get("pattern") or "model-*-part-*.safetensors")))]
    if chosen == "tensorizer" and not extra:
        return [Layout("*.tensors")]
    if chosen == "auto" and vllm and prefers_mistral(vllm):
        return [_MISTRAL, *USUAL]
    return _FORMATS.get(chosen)


def is_auto(flags: Mapping[str, Any]) -> bool:
    return str(flags.get("load-format") or "auto").lower() == "auto"


def is_mistral(name: str) -> bool:
    return fnmatch.fnmatchcase(name, _MISTRAL.pattern)


def prefers_mistral(vllm: str) -> bool:
    """Versions that do so have the format `hf`, with which to ask for the other files."""
    try:
        with open(os.path.join(vllm, "model_executor", "model_loader", "default_loader.py"), "rb") as stream:
            return b'load_format == "hf"' in stream.read()
    except FileNotFoundError:
        return False


def _adapters(flags: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each is given as NAME=PATH, or as JSON."""
    given = flags.get("lora-modules") or []
    each = given if isinstance(given, list) else [given]
    return [mapping(one) or dict(zip(("name", "path"), str(one).split("=", 1))) for one in each]


def adapters(flags: Mapping[str, Any]) -> list[str]:
    """The LoRA folders on the node."""
    return [path for one in _adapters(flags) if _is_path(path := str(one.get("path")))]


def named_adapters(flags: Mapping[str, Any]) -> list[str]:
    return [str(one["name"]) for one in _adapters(flags) if one.keys() >= {"name", "path"}]


def draft_model(flags: Mapping[str, Any]) -> str | None:
    """The folder of a model for speculative decoding."""
    named = flags.get("speculative-model") or flags.get("speculative-config.model")
    path = str(named or mapping(flags.get("speculative-config")).get("model"))
    return path if _is_path(path) else None


def _is_path(name: str) -> bool:
    """Anything else is a name on a hub."""
    return name.startswith(("/", "."))
