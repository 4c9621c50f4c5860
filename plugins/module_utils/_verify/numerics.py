"""What decides how closely two servers' numbers can agree, and whether they should."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Mapping, Optional

from .._base import digests
from . import checkpoint

# In the unit of samples.distance. docs/figures.md has the measurements.
LIMITS = {"float32": 0.001, "float16": 0.001, "bfloat16": 0.006}
LIMITS_WITH_EXPERTS = {"float32": 0.001, "float16": 0.006, "bfloat16": 0.018}  # a rounding can flip a route
QUANTISED = 0.05
NOISE_FACTOR, MOST = 4, 0.1
_DTYPES = {"half": "float16", "float": "float32"}
_SAME_CACHES = {"fp8_e4m3": "fp8"}
_TEMPLATE_FLAGS = ("default-chat-template-kwargs", "chat-template-content-format", "tokenizer-mode")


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
    numbers: Optional[str] = None  # a digest of only those of the model's files that decide its numbers
    cache: Optional[str] = None  # the KV cache's type, if that is another float of 16 bits or more
    prompting: Optional[str] = None  # a digest of the model's own chat template, and of the flags that steer it
    has_template: bool = False

    def changes_since(self, old: Numerics) -> list[str]:
        """Those that are meant to change every answer."""
        known = {name for name in vars(self) if None not in (getattr(old, name), getattr(self, name))}
        # The narrowest that both know. Content counts, wherever it lies.
        of_model = next(([name] for name in ("numbers", "content") if name in known), ["model", "shape"])
        kinds = {"model": of_model, "dtype": ["dtype"], "quantisation": ["quantisation"]}
        changed = {name for name in known if getattr(old, name) != getattr(self, name)}
        return [kind for kind, names in kinds.items() if changed.intersection(names)]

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
    stored = checkpoint.read(folder or model, flags)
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
