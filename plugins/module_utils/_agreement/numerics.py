"""What decides how closely two servers' numbers can agree, and whether they should."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Mapping, Optional

# In the unit of samples.distance. docs/agreement.md has the measurements.
LIMITS = {"float32": 0.001, "float16": 0.001, "bfloat16": 0.006}
LIMITS_WITH_EXPERTS = {"float32": 0.001, "float16": 0.006, "bfloat16": 0.018}  # a rounding can flip a route
QUANTISED = 0.05
NOISE_FACTOR, MOST = 4, 0.1
_DTYPES = {"half": "float16", "float": "float32"}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_NAMING_FLAGS = ("revision", "tokenizer", "tokenizer-revision", "tokenizer-mode")


@dataclass(frozen=True)
class Numerics:
    """None is unknown, as for much of a server that was started by hand."""

    model: Optional[str]  # its real path, or its name
    content: Optional[str]  # of the model
    dtype: Optional[str]
    quantisation: Optional[str]
    template: Optional[str]  # of the flag
    has_experts: bool = False
    shape: Optional[str] = None  # of the model, which is all that the collection's first release recorded

    def changes_since(self, old: Numerics) -> list[str]:
        """Those that are meant to change every answer."""
        known = {name for name in vars(self) if None not in (getattr(old, name), getattr(self, name))}
        of_model = ("content",) if "content" in known else ("model", "shape")  # content counts, wherever it lies
        kinds = {"model": of_model, "dtype": ("dtype",), "quantisation": ("quantisation",)}
        changed = {name for name in known if getattr(old, name) != getattr(self, name)}
        return [kind for kind, names in kinds.items() if changed.intersection(names)]

    def limit(self, noise: float) -> float:
        limits = LIMITS_WITH_EXPERTS if self.has_experts else LIMITS
        own = limits.get(self.dtype or "", max(limits.values()))
        if self.quantisation:
            own = MOST if self.has_experts and self.dtype != "float32" else QUANTISED
        return min(max(own, NOISE_FACTOR * noise), MOST)


def of(model: str | None, content: str | None, flags: Mapping[str, Any], platform: str) -> Numerics:
    config = _config(model)
    text = {**config, **(config.get("text_config") or {})}
    dtype = str(flags.get("dtype") or "auto")
    dtype = _DTYPES.get(dtype, dtype)
    if dtype == "auto":  # vLLM never chooses 32 bits by itself
        stored = text.get("dtype") or text.get("torch_dtype")
        dtype = "float16" if stored == "float16" else "bfloat16"
    if platform == "cpu" and dtype == "float16":
        dtype = "bfloat16"
    cache = flags.get("kv-cache-dtype")
    method = flags.get("quantization") or (text.get("quantization_config") or {}).get("quant_method")
    quantisation = " ".join(str(each) for each in (method, cache) if each not in (None, "auto"))
    named = "".join(f" {flags[name]}" for name in _NAMING_FLAGS if name in flags)
    return Numerics(
        model and (os.path.realpath(model) if os.path.isabs(model) else model) + named,
        content and content + named,
        dtype,
        quantisation,
        str(flags.get("chat-template") or ""),
        any(text.get(key) for key in _EXPERT_KEYS),
    )


def _config(model: str | None) -> dict[str, Any]:
    """A model on a hub shows none, and gets the limit of the coarsest dtype."""
    with suppress(FileNotFoundError, NotADirectoryError), open(
        os.path.join(model or "/-", "config.json"), "rb"
    ) as file:
        return dict(json.load(file))
    return {}
