"""The tensors that a checkpoint must have. Only names, shapes and types are judged, so no weight need be read."""

from __future__ import annotations

import re
from typing import Dict, NamedTuple, Sequence, Tuple

from .config import FULL, Qwen35Config
from .vision_config import TEXT_ONLY, Vision

Shapes = Dict[str, Tuple[int, ...]]
HEAD = "lm_head.weight"
TOWER = "model.visual"

_UNUSED = re.compile(r"(model\.)?mtp\.|.*\.rotary_(pos_)?emb\.inv_freq$")
_IN_TOWER = re.compile(r"^(model\.)?(language_model\.)?visual\.")
_QUANTISED = re.compile(r".*[._](qweight|qzeros|g_idx|scales|scale|scale_inv|packed|absmax|quant_map|SCB)$")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)$")
# As torch calls them, and as the header of a safetensors file does.
_FLOATS = ("torch.float64", "torch.float32", "torch.float16", "torch.bfloat16", "F64", "F32", "F16", "BF16")


class Part(NamedTuple):
    """One weight of the model, under its name in the text-only layout with the experts one by one."""

    name: str
    shape: tuple[int, ...]
    where: tuple[int | slice, ...] = ()  # in the stored tensor


class Checklist:
    def __init__(self, config: Qwen35Config) -> None:
        self._shapes = _model(config)
        self._has_tower = config.vision is not None
        self._optional = {HEAD} if config.tie_word_embeddings else set()
        self.missing = set(self._shapes)

    def tick(self, name: str, shape: Sequence[int], dtype: str) -> list[Part]:
        """Returns the weights that this stored tensor holds."""
        name, in_tower = _IN_TOWER.subn(f"{TOWER}.", name)
        if _UNUSED.match(name) or (in_tower and not self._has_tower):
            return []
        if dtype not in _FLOATS or _QUANTISED.match(name):
            raise ValueError(
                f"This checkpoint is quantised: it has {name}, of {dtype}, which qwen3_5 cannot load. "
                "Use the checkpoint in bfloat16 or float16."
            )
        parts = _parts(name.replace("language_model.", ""), tuple(shape))
        for part in parts:
            if part.name not in self._shapes:
                raise _mismatch(f"has {part.name}, for which its config.json leaves no place")
            if part.shape != (expected := self._shapes[part.name]):
                raise _mismatch(f"has {part.name} as {list(part.shape)}, and its config.json implies {list(expected)}")
            if part.name not in self.missing:
                raise _mismatch(f"has {part.name} twice")
            self.missing.remove(part.name)
        return parts

    def require_complete(self) -> None:
        if lacking := sorted(self.missing - self._optional):
            raise _mismatch(f"lacks {lacking[0]}" + (f" and {len(lacking) - 1} more tensors" if lacking[1:] else ""))


def _mismatch(problem: str) -> ValueError:
    advice = "Check that the model's folder holds all files of one model."
    return ValueError(f"The checkpoint {problem}. {advice}" + (f" {TEXT_ONLY}" if TOWER in problem else ""))


def _parts(name: str, shape: tuple[int, ...]) -> list[Part]:
    fused = _FUSED_EXPERTS.match(name)
    if fused is None or len(shape) != 3:
        return [Part(name, shape)]
    experts, rows, columns = shape
    half = rows // 2
    cuts = {"gate_proj": (0, half), "up_proj": (half, rows)} if fused[2] == "gate_up_proj" else {"down_proj": (0, rows)}
    return [
        Part(f"{fused[1]}.{number}.{kind}.weight", (stop - start, columns), (number, slice(start, stop)))
        for number in range(experts)
        for kind, (start, stop) in cuts.items()
    ]


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _model(config: Qwen35Config) -> Shapes:
    table, row = (config.vocab_size, config.hidden_size), (config.hidden_size,)
    shapes: Shapes = {"model.embed_tokens.weight": table, "model.norm.weight": row, HEAD: table}
    network = _mixture(config) if config.has_experts else _network(config.hidden_size, config.intermediate_size)
    for index, kind in enumerate(config.layer_types):
        mixer = _under("self_attn", _attention(config)) if kind == FULL else _under("linear_attn", _delta_rule(config))
        layer = {"input_layernorm.weight": row, "post_attention_layernorm.weight": row, **_under("mlp", network)}
        shapes.update(_under(f"model.layers.{index}", {**layer, **mixer}))
    if config.vision:
        shapes.update(_under(TOWER, _tower(config.vision, config.hidden_size)))
    return shapes


def _tower(vision: Vision, out_size: int) -> Shapes:
    hidden, inner, merged = vision.hidden_size, vision.intermediate_size, vision.hidden_size * vision.merge**2
    layers: Shapes = {
        "patch_embed.proj": (hidden, 3, vision.frames, vision.patch, vision.patch),
        **{"merger.norm": (hidden,), "merger.linear_fc1": (merged, merged), "merger.linear_fc2": (out_size, merged)},
    }
    block: Shapes = {
        **{"norm1": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)},
        **{"norm2": (hidden,), "mlp.linear_fc1": (inner, hidden), "mlp.linear_fc2": (hidden, inner)},
    }
    for index in range(vision.depth):
        layers.update(_under(f"blocks.{index}", block))
    shapes: Shapes = {"pos_embed.weight": (vision.learned_side**2, hidden)}
    for name, shape in layers.items():
        shapes.update(_under(name, {"weight": shape, "bias": shape[:1]}))
    return shapes


def _attention(config: Qwen35Config) -> Shapes:
    hidden, size = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    projections = {"q": (2 * queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    shapes: Shapes = {"q_norm.weight": (size,), "k_norm.weight": (size,)}
    for name, shape in projections.items():
        shapes[f"{name}_proj.weight"] = shape
        if config.attention_bias:
            shapes[f"{name}_proj.bias"] = shape[:1]
    return shapes


def _delta_rule(config: Qwen35Config) -> Shapes:
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    return {
        "in_proj_qkv.weight": (channels, hidden),
        "conv1d.weight": (channels, 1, config.linear_conv_kernel_dim),
        "in_proj_z.weight": (values, hidden),
        "in_proj_b.weight": (heads, hidden),
        "in_proj_a.weight": (heads, hidden),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config.linear_value_head_dim,),
        "out_proj.weight": (hidden, values),
    }


def _network(hidden: int, size: int) -> Shapes:
    return {"gate_proj.weight": (size, hidden), "up_proj.weight": (size, hidden), "down_proj.weight": (hidden, size)}


def _mixture(config: Qwen35Config) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {"gate.weight": (config.num_experts, hidden), "shared_expert_gate.weight": (1, hidden)}
    shapes.update(_under("shared_expert", _network(hidden, config.shared_expert_intermediate_size)))
    for number in range(config.num_experts):
        shapes.update(_under(f"experts.{number}", _network(hidden, config.moe_intermediate_size)))
    return shapes
