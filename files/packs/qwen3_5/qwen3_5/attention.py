"""A full-attention layer: normalised queries and keys, part of each head rotated, and a gate on the output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.attention import Attention
from vllm.attention.ops.paged_attn import PagedAttention
from vllm.hot_path import record
from vllm.hot_path.projection import linear

from .config import Qwen35Config
from .few import Few
from .norm import Norm
from .weights import Place, parameter, per_rank, share, split, whole

_ATTENTION_OPS = ("reshape_and_cache", "paged_attention_v1", "paged_attention_v2")


class GatedAttention(torch.nn.Module):
    def __init__(self, config: Qwen35Config, cache_config: Any) -> None:
        super().__init__()
        self.config, self.cache_dtype = config, cache_config.cache_dtype if cache_config else "auto"
        heads, kv_heads = per_rank(config.num_attention_heads), max(1, per_rank(config.num_key_value_heads))
        size = self.head_size = config.head_dim
        self.widths = [heads * size, heads * size, kv_heads * size, kv_heads * size]  # query, gate, key, value
        self.project_in = parameter(sum(self.widths), config.hidden_size)
        self.project_out = parameter(config.hidden_size, heads * size)
        self.bias_in = parameter(sum(self.widths)) if config.attention_bias else None
        self.bias_out = parameter(config.hidden_size) if config.attention_bias else None
        self.query_norm, self.key_norm = Norm(size, config.rms_norm_eps), Norm(size, config.rms_norm_eps)
        self.attend = Attention(heads, size, size**-0.5, num_kv_heads=kv_heads, cache_config=cache_config)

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

    def forward(self, hidden: Tensor, positions: Tensor, angles: Tensor, kv_cache: Tensor, metadata: Any) -> Tensor:
        """`angles` has a row of cosines and sines for each position."""
        query, gate, key, value = self._inputs(hidden, positions, angles)
        attended = self.attend.forward(query, key, value, kv_cache, metadata)
        return linear(gate.sigmoid().mul_(attended), self.project_out, self.bias_out)  # type: ignore[no-any-return]

    def remember(self, hidden: Tensor, positions: Tensor, angles: Tensor, kv_cache: Tensor, metadata: Any) -> None:
        """Only caches the keys and values, which is all that later chunks of a prompt need of the last layer."""
        key, value = (rows.unflatten(1, (-1, self.head_size)) for rows in self._inputs(hidden, positions, angles)[2:])
        caches = PagedAttention.split_kv_cache(kv_cache, key.shape[1], self.head_size)
        ops.reshape_and_cache(key, value, *caches, metadata.slot_mapping, self.cache_dtype, 1.0, 1.0)

    def _inputs(self, hidden: Tensor, positions: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        query, gate, key, value = linear(hidden, self.project_in, self.bias_in).split(self.widths, dim=-1)
        query = self.query_norm(query.reshape(-1, self.head_size)).view(query.shape)
        key = self.key_norm(key.reshape(-1, self.head_size)).view(key.shape)
        ops.rotary_embedding(positions, query, key, self.head_size, angles, True)
        return query, gate, key, value

    def add_to(self, few: Few, angles: Tensor, kv_cache: Tensor) -> None:
        if not self.suits_kernels():
            few.call(lambda: few.x.copy_(self.forward(few.x, few.positions, angles, kv_cache, few.metadata)))
            return
        scales, size = (self.query_norm.scale, self.key_norm.scale), self.head_size
        inputs = few.attention_inputs(
            self.project_in, self.widths, scales, self.key_norm.epsilon, few.positions, angles
        )
        query, gate, key, value = (tensor.unflatten(1, (-1, size)) for tensor in inputs)
        out, kv_heads = query.new_empty(query.shape), key.shape[1]
        keys, values = PagedAttention.split_kv_cache(kv_cache, kv_heads, size)
        block_size, plain = values.shape[3], (self.cache_dtype, 1.0, 1.0)

        def attend() -> None:
            """As the backend does, which takes three times as long to get there. hot_path's V1 splits long contexts."""
            ops.reshape_and_cache(key, value, keys, values, few.metadata.slot_mapping, *plain)
            step = few.metadata.decode_metadata
            contexts = step.block_tables, step.seq_lens_tensor, block_size, step.max_decode_seq_len
            ops.paged_attention_v1(out, query, keys, values, kv_heads, size**-0.5, *contexts, None, *plain)
            out.mul_(gate.sigmoid_())

        few.call(attend)
        few.project(few.x, out.flatten(1), self.project_out)

    def suits_kernels(self) -> bool:
        """Other backends lay the cache out otherwise, and the fork's own ops take other arguments."""
        is_paged = type(self.attend.impl).__name__ == "XFormersImpl"
        return is_paged and self.bias_in is None and all(map(record.has, _ATTENTION_OPS))
