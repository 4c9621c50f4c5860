"""What a model's own files say of its numbers and its chats, in its folder or in the server's cache of a hub."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

_EXPERTS = re.compile(r"(moe_)?(num|n)_(local_|routed_|moe_|primary_)?experts?")
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTISATION_FILES = ("hf_quant_config", "quant_config", "quantize_config", "quantization_config")
_GGUF = re.compile(r"(?i).*(\.gguf|-gguf(:\w+)?)")


class Checkpoint(NamedTuple):
    dtype: str | None
    has_experts: bool
    quantisation: str | None  # of the weights
    cache: str | None  # the quantisation of the KV cache that it asks for
    templates: list[object]


def folder(model: str | None, flags: Mapping[str, Any], env: Mapping[str, str]) -> str | None:
    """Where a server with this environment has the files of a model that it knows by its name on a hub."""
    if not model or os.path.isabs(model):
        return model
    caches = env.get("XDG_CACHE_HOME") or "~/.cache"
    default = f"{env.get('HF_HOME') or f'{caches}/huggingface'}/hub"
    hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or default
    revision, places = str(flags.get("revision") or "main"), []
    for cache in filter(None, (hub, env.get("TRANSFORMERS_CACHE"), flags.get("download-dir"))):
        repository = _expanded(f"{cache}/models--{model.replace('/', '--')}", env)
        places.append(repository / "snapshots" / (_text(repository / "refs" / revision).strip() or revision))
    modelscope = _expanded(env.get("MODELSCOPE_CACHE") or "~/.cache/modelscope/hub", env)
    places += [modelscope / "models" / model, modelscope / model]
    return next((str(place) for place in places if os.path.isdir(place)), None)


def read(path: str | None, flags: Mapping[str, Any]) -> Checkpoint:
    top = _local(path) or Path(os.devnull)
    config = _json((_local(flags.get("hf-config-path")) or top) / "config.json") or _json(top / "params.json")
    overrides = flags.get("hf-overrides")
    entries = list(_entries([overrides if isinstance(overrides, dict) else _parsed(str(overrides)), config]))
    described = [value for name, value in entries if name in _QUANTISATION_KEYS and value]
    described += filter(None, (_json(top / f"{name}.json") for name in _QUANTISATION_FILES))
    said = dict(reversed(list(_entries(described))))
    method = said.get("quant_method") or said.get("quant_algo") or ("stored" if described else None)
    counts = [value for name, value in entries if _EXPERTS.fullmatch(name)]
    counts = [each for count in counts for each in (count if isinstance(count, list) else [count])]
    text = {**config, **(config.get("text_config") or {})}
    tokenizer = _local(flags.get("tokenizer")) or top
    templates = [
        _json(tokenizer / f"{name}.json").get("chat_template") for name in ("tokenizer_config", "chat_template")
    ]
    return Checkpoint(
        text.get("dtype") or text.get("torch_dtype"),
        any(isinstance(count, int) and count > 1 for count in counts),
        "gguf" if _GGUF.fullmatch(path or "") else method,
        "fp8" if said.get("kv_cache_quant_algo") or said.get("kv_cache_scheme") else None,
        list(filter(None, [*templates, _text(tokenizer / "chat_template.jinja")])),
    )


def _local(path: object) -> Path | None:
    return Path(path) if isinstance(path, str) and os.path.isabs(path) else None


def _expanded(path: str, env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME", "") + path[1:] if path.startswith("~/") else path)


def _entries(value: object) -> Iterator[tuple[str, Any]]:
    """At any depth: a model of several parts has a configuration for each."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _entries(item)


def _text(path: Path) -> str:
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _json(path: Path) -> dict[str, Any]:
    return _parsed(_text(path))


def _parsed(text: str) -> dict[str, Any]:
    """The server runs, so a file that is no JSON object is one that it does not read."""
    with suppress(ValueError):
        value = json.loads(text)
        return value if isinstance(value, dict) else {}
    return {}
