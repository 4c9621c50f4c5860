"""Reads the config.json of Qwen3.5 and Qwen3.6, which transformers 4 does not know."""

from __future__ import annotations

from typing import Any

from transformers import PretrainedConfig

FULL, LINEAR = "full_attention", "linear_attention"

_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)
_DENSE_SIZES = ("intermediate_size",)
_EXPERT_SIZES = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow"},
}


class Qwen35Config(PretrainedConfig):
    """The text model's settings are at the top level, where vLLM looks for them."""

    model_type = "qwen3_5"
    has_experts = False
    has_no_defaults_at_init = is_composition = True  # transformers 4.51 has the second name
    vision: Any = None  # a Vision if the server takes images

    def __init__(self, **found: Any) -> None:
        text = found.pop("text_config", None) or {}
        settings = {**text, **{name: value for name, value in found.items() if value is not None}}
        settings.pop("model_type", None)
        _refuse_quantised(settings)
        sizes = (*_SIZES, *(_EXPERT_SIZES if self.has_experts else _DENSE_SIZES))
        for name in sizes:
            if type(settings.get(name)) is not int or settings[name] < 1:
                raise unsupported(name, settings.get(name), "a positive whole number")
        settings.setdefault("torch_dtype", settings.pop("dtype", None))
        settings["layer_types"] = _layer_types(settings)
        settings.update(_rope(settings.pop("rope_parameters", None) or {}, settings))
        settings["tie_word_embeddings"] = any(part.get("tie_word_embeddings") for part in (found, text))
        defaults = {"attention_bias": False, "rms_norm_eps": 1e-6, "hidden_act": "silu", "vision_config": None}
        super().__init__(**{**defaults, **settings})

    @property
    def layers_block_type(self) -> list[str]:
        """vLLM makes a KV cache for each layer that is called `attention` here."""
        return ["attention" if kind == FULL else kind for kind in self.layer_types]

    @property
    def rotated_size(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def rotary_axes(self) -> list[int]:
        """For each rotary frequency, what turns it: 0 for time, 1 for the row, 2 for the column. They take turns."""
        sections = (self.rope_scaling or {}).get("mrope_section", self.mrope_section)
        if not isinstance(sections, list) or [type(count) for count in sections] != [int] * 3:
            raise unsupported("mrope_section", sections, "three whole numbers")
        return [index % 3 if index // 3 < sections[index % 3] else 0 for index in range(self.rotated_size // 2)]

    def scaling(self) -> dict[str, Any] | None:
        """The rotary embedding's scaling, from the file or from --rope-scaling, as vLLM's `get_rope` takes it."""
        return _scaling(self.rope_scaling or {}, self.max_position_embeddings)


class Qwen35TextConfig(Qwen35Config):
    model_type = "qwen3_5_text"


class Qwen35MoeConfig(Qwen35Config):
    model_type = "qwen3_5_moe"
    has_experts = True


class Qwen35MoeTextConfig(Qwen35MoeConfig):
    model_type = "qwen3_5_moe_text"


CONFIGS = {
    config.model_type: config for config in (Qwen35Config, Qwen35TextConfig, Qwen35MoeConfig, Qwen35MoeTextConfig)
}


def unsupported(name: str, found: Any, expected: str) -> ValueError:
    return ValueError(f"The model's {name} is {found!r}; qwen3_5 expects {expected}. Check its config.json.")


def _refuse_quantised(settings: dict[str, Any]) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if described := settings.get(key):
            method = described.get("quant_method", "an unnamed method") if isinstance(described, dict) else described
            raise ValueError(
                f"This checkpoint is quantised with {method} ({key} in its config.json), which qwen3_5 cannot load. "
                "Use the checkpoint in bfloat16 or float16."
            )


def _layer_types(settings: dict[str, Any]) -> list[str]:
    count, interval = settings["num_hidden_layers"], settings.get("full_attention_interval", 4)
    kinds = settings.get("layer_types") or [LINEAR if number % interval else FULL for number in range(1, count + 1)]
    if len(kinds) != count or FULL not in kinds or set(kinds) - {FULL, LINEAR}:
        raise unsupported("layer_types", kinds, f"{count} of {LINEAR} and {FULL}, with at least one of the latter")
    return list(kinds)


def _rope(parameters: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 has one `rope_parameters` for what version 4 and vLLM keep in three settings."""
    parameters = {**parameters, **(settings.get("rope_scaling") or {})}
    return {
        "rope_theta": parameters.get("rope_theta", settings.get("rope_theta", 10000.0)),
        "partial_rotary_factor": parameters.get("partial_rotary_factor", settings.get("partial_rotary_factor", 0.25)),
        "mrope_section": parameters.get("mrope_section", settings.get("mrope_section", [11, 11, 10])),
        "rope_scaling": _scaling(parameters, settings["max_position_embeddings"]),
    }


def _scaling(parameters: dict[str, Any], positions: int) -> dict[str, Any] | None:
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    given = {name: value for name, value in parameters.items() if name not in _ROPE_KEYS and value is not None}
    if kind not in _SCALING_KEYS:
        raise unsupported("rope_type", kind, "default, linear or yarn")
    if kind == "default":
        return None
    if "factor" not in given or set(given) - _SCALING_KEYS[kind]:
        raise unsupported(
            f"{kind} scaling", given, f"a factor, and no key but {', '.join(sorted(_SCALING_KEYS[kind]))}"
        )
    original = {"original_max_position_embeddings": positions} if kind == "yarn" else {}
    return {"type": kind, "rope_type": kind, **original, **given}
