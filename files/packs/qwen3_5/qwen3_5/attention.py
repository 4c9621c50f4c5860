"""A full-attention layer: normalised queries and keys, part of each head rotated, and a gate on the output."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.attention import Attention
from vllm.hot_path.decoding import AttentionInputs
from vllm.hot_path.projection import linear

from .config import Qwen35Config
from .norm import Norm
from .weights import Place, parameter, per_rank, share, split, whole


class GatedAttention(torch.nn.Module):
    def __init__(self, config: Qwen35Config, cache_config: Any) -> None:
        super().__init__()
        self.config = config
        heads, kv_heads = per_rank(config.num_attention_heads), max(1, per_rank(config.num_key_value_heads))
        size = self.head_size = config.head_dim
        self.widths = [heads * size, heads * size, kv_heads * size, kv_heads * size]  # query, gate, key, value
        self.project_in = parameter(sum(self.widths), config.hidden_size)
        self.project_out = parameter(config.hidden_size, heads * size)
        self.bias_in = parameter(sum(self.widths)) if config.attention_bias else None
        self.bias_out = parameter(config.hidden_size) if config.attention_bias else None
        self.query_norm, self.key_norm = Norm(size, config.rms_norm_eps), Norm(size, config.rms_norm_eps)
        self.attend = Attention(heads, size, size**-0.5, num_kv_heads=kv_heads, cache_config=cache_config)
        self.for_few: AttentionInputs | None = None  # made once the weights are there

    def places(self) -> dict[str, Place]:
        places = {
            **self._input_places("weight", self.project_in),
            "o_proj.weight": split(self.project_out, dim=1),
            "q_norm.weight": self.query_norm.place(),
            "k_norm.weight": self.key_norm.place(),
        }
        if self.bias_in is not None and self.bias_out is not None:
            places.update(self._input_places("bias", self.bias_in))
            # The ranks' outputs are summed, so each adds its share.
            part = per_rank(self.config.num_attention_heads) / self.config.num_attention_heads
            places["o_proj.bias"] = whole(self.bias_out)._replace(pick=lambda bias: bias.float() * part)
        return places

    def _input_places(self, kind: str, target: Tensor) -> dict[str, Place]:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        query_and_gate, key, value = target.split([sum(self.widths[:2]), *self.widths[2:]])

        def queries_then_gates(tensor: Tensor) -> Tensor:
            return share(tensor.reshape(heads, 2, -1)).transpose(0, 1)  # stored head by head

        def own_heads(tensor: Tensor) -> Tensor:
            return share(tensor.reshape(kv_heads, -1))

        return {
            f"q_proj.{kind}": Place(query_and_gate, queries_then_gates),
            f"k_proj.{kind}": Place(key, own_heads),
            f"v_proj.{kind}": Place(value, own_heads),
        }

    def _inputs(self, hidden: Tensor, positions: Tensor, angles: Tensor) -> Sequence[Tensor]:
        if self.bias_in is None and AttentionInputs.takes(hidden):
            if self.for_few is None:
                norms = self.query_norm.scale, self.key_norm.scale, self.config.rms_norm_eps
                self.for_few = AttentionInputs(self.project_in, self.widths, *norms)
            return self.for_few(hidden, positions, angles)  # type: ignore[no-any-return]
        query, gate, key, value = linear(hidden, self.project_in, self.bias_in).split(self.widths, dim=-1)
        query = self.query_norm(query.reshape(-1, self.head_size)).view(query.shape)
        key = self.key_norm(key.reshape(-1, self.head_size)).view(key.shape)
        ops.rotary_embedding(positions, query, key, self.head_size, angles, True)
        return query, gate, key, value

    def forward(self, hidden: Tensor, positions: Tensor, angles: Tensor, kv_cache: Tensor, metadata: Any) -> Tensor:
        """`angles` has a row of cosines and sines for each position."""
        query, gate, key, value = self._inputs(hidden, positions, angles)
        attended = self.attend.forward(query, key, value, kv_cache, metadata)
        return linear(gate.sigmoid().mul_(attended), self.project_out, self.bias_out)  # type: ignore[no-any-return]
