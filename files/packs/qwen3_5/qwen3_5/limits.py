"""What the model and its kernels cannot serve."""

from __future__ import annotations

from typing import Any, Mapping

from vllm.hot_path import delta_rule, experts, plans

from .config import Qwen35Config, unsupported
from .sources import allowed_origins


def refuse_options(options: Mapping[str, Any]) -> None:
    """Each is true if it was chosen."""
    if chosen := [name for name, value in options.items() if value]:
        raise ValueError(f"qwen3_5 cannot serve this model with {' or '.join(chosen)}. Remove that setting.")


def require_supported(config: Qwen35Config, ranks: int) -> None:
    """For a config on which the flags have had their effect."""
    if config.hidden_act not in ("silu", "swish"):
        raise unsupported("hidden_act", config.hidden_act, "silu")
    config.scaling()
    if config.vision:
        config.rotary_axes()
        allowed_origins()
    _require_sizes(config)
    _require_even_shares(config, ranks)


def _require_sizes(config: Qwen35Config) -> None:
    ranges = {
        "head_dim": (8, plans.MAX_HEAD_SIZE),
        "linear_key_head_dim": (1, delta_rule.MAX_KEY_SIZE),
        "linear_value_head_dim": (1, delta_rule.MAX_VALUE_SIZE),
        "linear_conv_kernel_dim": (2, delta_rule.MAX_CONV_WIDTH),
    }
    if config.has_experts:
        ranges["num_experts_per_tok"] = 1, min(config.num_experts, experts.MAX_CHOSEN)
    for name, (least, most) in ranges.items():
        if not least <= getattr(config, name) <= most:
            raise unsupported(name, getattr(config, name), f"{least} to {most}")
    divisors = {
        "head_dim": 8,
        "num_attention_heads": config.num_key_value_heads,
        "linear_num_value_heads": config.linear_num_key_heads,
    }
    for name, divisor in divisors.items():
        if getattr(config, name) % divisor:
            raise unsupported(name, getattr(config, name), f"a multiple of {divisor}")
    if config.rotated_size not in range(2, config.head_dim + 1, 2):
        share = f"a share of the head's {config.head_dim} values that is an even number"
        raise unsupported("partial_rotary_factor", config.partial_rotary_factor, share)


def _require_even_shares(config: Qwen35Config, ranks: int) -> None:
    heads = "num_attention_heads", "linear_num_key_heads"
    widths = (
        ("moe_intermediate_size", "shared_expert_intermediate_size") if config.has_experts else ("intermediate_size",)
    )
    uneven = [name for name in (*heads, *widths) if getattr(config, name) % ranks]
    if config.num_key_value_heads % ranks and ranks % config.num_key_value_heads:
        uneven.append("num_key_value_heads")
    if uneven:
        raise ValueError(
            f"The model's {uneven[0]} is {getattr(config, uneven[0])}, which {ranks} ranks cannot share evenly. "
            "Choose another --tensor-parallel-size."
        )
