"""What decides how closely two servers' numbers can agree, by their flags and their models' own files."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Optional, Sequence

from .._base import digests
from .._base.json_text import mapping

# In the unit of samples.distance. docs/figures.md has the measurements.
LIMITS = {"float32": 0.001, "float16": 0.001, "bfloat16": 0.006}
LIMITS_WITH_EXPERTS = {"float32": 0.001, "float16": 0.006, "bfloat16": 0.018}  # a rounding can flip a route
QUANTISED = 0.05
NOISE_FACTOR, MOST = 4, 0.1
_DTYPES = {"half": "float16", "float": "float32"}
_SAME_CACHES = {"fp8_e4m3": "fp8"}
_TEMPLATE_FLAGS = ("default-chat-template-kwargs", "chat-template-content-format", "tokenizer-mode")
_EXPERTS = re.compile(r"(moe_)?(num|n)_(local_|routed_|moe_|primary_)?experts?")
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTISATION_FILES = ("hf_quant_config", "quant_config", "quantize_config", "quantization_config")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_WIDTHS = ("hidden_size", "n_embd", "dim", "d_model")
_SENSES = {"image": ("vision_config", "vision_encoder", "visual"), "audio": ("audio_config", "audio_processor")}
_GGUF = re.compile(r"(?i).*(\.gguf|-gguf(:\w+)?)")


@dataclass(frozen=True)
class Numerics:
    """None is unknown, as for much of a server that was started by hand."""

    model: Optional[str]  # its real path, or its name
    content: Optional[str]  # of the model
    dtype: Optional[str]
    quantisation: Optional[str]
    template: Optional[str]  # of the flag
    has_experts: bool = False
    numbers: Optional[str] = None  # a digest of only those of the model's files that decide its numbers
    cache: Optional[str] = None  # the KV cache's type, if that is another float of 16 bits or more
    prompting: Optional[str] = None  # a digest of the model's own chat template, and of the flags that steer it
    has_template: bool = False
    architecture: Optional[str] = None
    weights: Optional[str] = None  # a digest of those and the tokenizer, without the configuration
    adapters: Optional[str] = None  # of their content

    def changes_since(self, old: Numerics) -> list[str]:
        """Those that are meant to change every answer. New `weights` are for the same architecture."""
        known = {name for name in vars(self) if None not in (getattr(old, name), getattr(self, name))}
        changed = {name for name in known if getattr(old, name) != getattr(self, name)}
        # The narrowest that both know. Content counts, wherever it lies.
        files = next((name for name in ("weights", "numbers", "content") if name in known), "model")
        kind = "architecture" if "architecture" in known else "model"
        of_model = ["model" if kind in changed else "weights"] if files in changed else []
        return of_model + [name for name in ("dtype", "quantisation") if name in changed]

    def prompts_otherwise(self, old: Numerics) -> bool:
        """Whether a chat is meant to become another prompt."""
        of_model = "prompting" if old.prompting else "content"
        return any(getattr(old, name) not in (None, getattr(self, name)) for name in ("template", of_model))

    def limit(self, noise: float) -> float:
        limits = LIMITS_WITH_EXPERTS if self.has_experts else LIMITS
        own = max(limits.get(self.dtype or "", max(limits.values())), limits.get(self.cache or "", 0))
        if self.quantisation:
            own = MOST if self.has_experts and self.dtype != "float32" else QUANTISED
        return min(max(own, NOISE_FACTOR * noise), MOST)


def of(
    model: str | None, content: str | None, flags: Mapping[str, Any], platform: str, folder: str | None = None
) -> Numerics:
    """`folder` has the model's files, if `model` does not. One whose files are not seen counts as dense bfloat16."""
    stored = read_checkpoint(folder or model, flags)
    dtype = str(flags.get("dtype") or "auto")
    dtype = _DTYPES.get(dtype, dtype)
    if dtype == "auto":  # vLLM never chooses 32 bits by itself
        dtype = "float16" if stored.dtype == "float16" else "bfloat16"
    if platform == "cpu" and dtype == "float16":
        dtype = "bfloat16"
    cache = str(flags.get("kv-cache-dtype") or "auto")
    cache = {**_DTYPES, **_SAME_CACHES}.get(cache, cache)
    # For weights that are stored quantised, the flag only chooses a kernel.
    method = stored.quantisation or flags.get("quantization")
    parts = (method, stored.cache if cache == "auto" else None if cache in LIMITS else cache)
    named = "".join(f" {name}" for name in _other_sources(model, flags))
    return Numerics(
        model and (os.path.realpath(model) if os.path.isabs(model) else model) + named,
        content and content + named,
        dtype,
        " ".join(str(each) for each in parts if each not in (None, "auto", "None")),
        str(flags.get("chat-template") or ""),
        stored.has_experts,
        cache=cache if cache in LIMITS and cache != dtype else None,
        prompting=digests.of_value([stored.templates, *map(flags.get, _TEMPLATE_FLAGS)])[:16],
        has_template=bool(stored.templates or flags.get("chat-template")),
        architecture=stored.architecture,
    )


def _other_sources(model: str | None, flags: Mapping[str, Any]) -> list[object]:
    """What the flags take in place of the model's own. A revision means nothing to a folder."""
    tokenizer = str(flags.get("tokenizer") or model)
    found = [
        None if os.path.isabs(str(model)) else flags.get("revision"),
        None if tokenizer == model else flags.get("tokenizer"),
        None if os.path.isabs(tokenizer) else flags.get("tokenizer-revision"),
    ]
    return [each for each in found if each not in (None, "main")]


class Checkpoint(NamedTuple):
    dtype: str | None
    has_experts: bool
    quantisation: str | None  # of the weights
    cache: str | None  # the quantisation of the KV cache that it asks for
    templates: list[object]
    architecture: str | None = None
    eos: str | None = None  # the tokenizer's token that ends an answer
    eos_ids: Sequence[int] = ()  # those that the model's sampling defaults add
    senses: Sequence[str] = ()  # what it takes beside text, unless a flag turns that off


def model_folder(model: str | None, flags: Mapping[str, Any], env: Mapping[str, str]) -> str | None:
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


def read_checkpoint(path: str | None, flags: Mapping[str, Any]) -> Checkpoint:
    top = _local(path) or Path(os.devnull)
    config = _json((_local(flags.get("hf-config-path")) or top) / "config.json") or _json(top / "params.json")
    overrides = flags.get("hf-overrides")
    entries = list(_entries([mapping(overrides), config]))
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
    depth, width = (next(filter(None, map(text.get, names)), None) for names in (_DEPTHS, _WIDTHS))
    eos = _json(tokenizer / "tokenizer_config.json").get("eos_token")
    defaults = {} if flags.get("generation-config") else _json(top / "generation_config.json")
    ends = defaults.get("eos_token_id")
    return Checkpoint(
        text.get("dtype") or text.get("torch_dtype"),
        any(isinstance(count, int) and count > 1 for count in counts),
        "gguf" if _GGUF.fullmatch(path or "") else method,
        "fp8" if said.get("kv_cache_quant_algo") or said.get("kv_cache_scheme") else None,
        list(filter(None, [*templates, _text(tokenizer / "chat_template.jinja")])),
        f"{config.get('model_type')}, {depth} layers of {width}" if depth and width else None,
        eos.get("content") if isinstance(eos, dict) else eos,
        [each for each in (ends if isinstance(ends, list) else [ends]) if isinstance(each, int)],
        [sense for sense, names in _SENSES.items() if _has_sense(sense, names, entries, flags)],
    )


def _has_sense(sense: str, names: Sequence[str], entries: list[tuple[str, Any]], flags: Mapping[str, Any]) -> bool:
    limits = str(flags.get("limit-mm-per-prompt")) + f" {sense}={flags.get(f'limit-mm-per-prompt.{sense}')}"
    is_off = flags.get("language-model-only") or re.search(rf"{sense}\W+(count\W+)?0\b", limits)
    return not is_off and any(value for name, value in entries if name in names)


def vocabulary(path: str | None, flags: Mapping[str, Any]) -> list[str]:
    """The tokenizer's own tokens, in the order of their ids."""
    top = _local(flags.get("tokenizer") or path) or Path(os.devnull)
    tokens = (_json(top / "tokenizer.json").get("model") or {}).get("vocab") or _json(top / "vocab.json")
    return sorted(tokens, key=tokens.__getitem__) if isinstance(tokens, dict) else [token for token, __ in tokens]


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
    """The server runs, so a file that is no JSON object is one that it does not read."""
    return mapping(_text(path))
