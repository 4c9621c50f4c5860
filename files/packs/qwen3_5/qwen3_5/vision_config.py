"""Whether a server takes images, and how: from config.json, the image processor's file and two of vLLM's flags."""

from __future__ import annotations

import functools
import json
import math
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from transformers.utils.hub import cached_file

from .config import Qwen35Config

TEXT_ONLY = "To serve text only, set --limit-mm-per-prompt image=0."
ACTIVATIONS = ("gelu_pytorch_tanh", "gelu_new", "gelu", "silu", "swish", "relu")

# What transformers takes for a setting that the files leave out.
_SIZES = {
    **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 3584},
    **{"in_channels": 3, "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2},
    "num_position_embeddings": 2304,
}
_MARKS = {"vision_start_token_id": 248053, "image_token_id": 248056, "vision_end_token_id": 248054}
_PROCESSOR: dict[str, Any] = {
    **{"do_resize": True, "resample": 3, "min_pixels": 56 * 56, "max_pixels": 28 * 28 * 1280},
    **{"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2},
    **{"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class Vision(NamedTuple):
    """The tower reads a picture in square patches. A square of `merge` patches a side becomes one token."""

    depth: int
    hidden_size: int
    intermediate_size: int
    heads: int
    activation: str
    rope_theta: float
    learned_side: int  # of the square of learned positions
    patch: int
    frames: int  # how often the checkpoint's first layer expects a still picture to be repeated
    merge: int
    marks: tuple[int, ...]  # the tokens before a picture, of it, and after it
    resample: int | None  # Pillow's filter, or None if pictures are not scaled
    min_pixels: int
    max_pixels: int
    gains: tuple[float, ...]  # the tower's input is byte * gain + offset, for red, green and blue
    offsets: tuple[float, ...]
    per_request: int | None

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * self.merge


def bind_model_config(model_config: Any) -> None:
    """vLLM is not told that the model is multimodal, since it would turn prefix caching off."""
    init = model_config._init_multimodal_config

    @functools.wraps(init)
    def init_vision(self: Any, limit_mm_per_prompt: Any) -> Any:
        if not isinstance(self.hf_config, Qwen35Config):
            return init(self, limit_mm_per_prompt)
        overrides, self.mm_processor_kwargs = self.mm_processor_kwargs, None
        self.hf_config.vision = read(self.hf_config, self.model, self.revision, limit_mm_per_prompt, overrides)
        return None

    model_config._init_multimodal_config = init_vision


def read(
    config: Qwen35Config,
    model: str,
    revision: str | None,
    limits: Mapping[str, int] | None,
    overrides: Mapping[str, Any] | None,
) -> Vision | None:
    """None for a server that takes no images."""
    limits, overrides = limits or {}, overrides or {}
    if any(count < 0 or (count and kind != "image") for kind, count in limits.items()):
        raise ValueError(f"--limit-mm-per-prompt is {limits}, but qwen3_5 takes only images. Write image=NUMBER.")
    if set(overrides) - {"min_pixels", "max_pixels"}:
        raise ValueError(f"--mm-processor-kwargs is {overrides}. Give qwen3_5 only min_pixels and max_pixels.")
    text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if text_only or config.vision_config is None or limits.get("image") == 0:
        return None
    saved = _processor_file(model, revision)
    if saved is None:
        return None
    tower, processor = _tower(config), _processor(saved, overrides)
    for name, own in (("patch_size",) * 2, ("temporal_patch_size",) * 2, ("merge_size", "spatial_merge_size")):
        _require(processor[name] == tower[own], f"image processor's {name}", processor[name], f"{tower[own]}")
    scale = processor["rescale_factor"] if processor["do_rescale"] else 1.0
    means, deviations = (_channels(processor, "image_mean", 0.0), _channels(processor, "image_std", 1.0))
    return Vision(
        depth=tower["depth"],
        hidden_size=tower["hidden_size"],
        intermediate_size=tower["intermediate_size"],
        heads=tower["num_heads"],
        activation=tower["hidden_act"],
        rope_theta=(tower.get("rope_parameters") or {}).get("rope_theta", 10000.0),
        learned_side=math.isqrt(tower["num_position_embeddings"]),
        patch=tower["patch_size"],
        frames=tower["temporal_patch_size"],
        merge=tower["spatial_merge_size"],
        marks=tuple(getattr(config, name, default) for name, default in _MARKS.items()),
        resample=processor["resample"] if processor["do_resize"] else None,
        min_pixels=processor["min_pixels"],
        max_pixels=processor["max_pixels"],
        gains=tuple(scale / deviation for deviation in deviations),
        offsets=tuple(-mean / deviation for mean, deviation in zip(means, deviations)),
        per_request=limits.get("image"),
    )


def _require(holds: bool, name: str, found: Any, expected: str) -> None:
    if not holds:
        raise ValueError(f"The model's {name} is {found!r}; qwen3_5 expects {expected}. Correct it. {TEXT_ONLY}")


def _tower(config: Qwen35Config) -> dict[str, Any]:
    tower = {**_SIZES, "hidden_act": ACTIVATIONS[0], **config.vision_config}

    def require(holds: bool, name: str, expected: str) -> None:
        _require(holds, f"vision_config.{name}", tower[name], expected)

    for name in _SIZES:
        require(type(tower[name]) is int and tower[name] > 0, name, "a positive whole number")
    side = math.isqrt(tower["num_position_embeddings"])
    require(side**2 == tower["num_position_embeddings"], "num_position_embeddings", "a square number")
    require(tower["in_channels"] == 3, "in_channels", "3")
    require(tower["out_hidden_size"] == config.hidden_size, "out_hidden_size", f"{config.hidden_size}, as for text")
    require(tower["hidden_size"] % (4 * tower["num_heads"]) == 0, "hidden_size", "a multiple of 4 for each head")
    require(tower["hidden_act"] in ACTIVATIONS, "hidden_act", f"one of {', '.join(ACTIVATIONS)}")
    return tower


def _processor_file(model: str, revision: str | None) -> dict[str, Any] | None:
    """transformers 5 saves these settings inside the first file, and prefers it. The published model has the second."""
    for name, key in (("processor_config.json", "image_processor"), ("preprocessor_config.json", None)):
        if path := cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False):
            try:
                saved: dict[str, Any] = json.loads(Path(path).read_bytes())
            except ValueError as error:
                raise ValueError(f"{path} is not JSON: {error}. Copy it again. {TEXT_ONLY}") from None
            if key is None or key in saved:
                return saved[key] if key else saved
    return None


def _processor(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    size = saved.get("size") or {}
    edges = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}  # areas, despite that
    processor = dict(_PROCESSOR)
    for source in (edges, saved, overrides):
        processor.update({name: value for name, value in source.items() if value is not None})
    for name in edges:
        _require(type(processor[name]) is int and processor[name] > 0, name, processor[name], "a positive whole number")
    _require(processor["resample"] in range(6), "resample", processor["resample"], "a filter of Pillow, 0 to 5")
    return processor


def _channels(processor: Mapping[str, Any], name: str, neutral: float) -> list[float]:
    given = processor[name] if processor["do_normalize"] else neutral
    values = given if isinstance(given, list) else [given] * 3
    _require(len(values) == 3, name, given, "one number or three")
    return values
