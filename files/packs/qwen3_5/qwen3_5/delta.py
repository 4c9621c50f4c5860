"""A gated delta-rule layer: the projections around hot_path's kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.hot_path import delta_rule

from .config import Qwen35Config
from .few import Few
from .states import States
from .weights import Place, aligned, parameter, per_rank, share, split, whole


class DeltaRule(torch.nn.Module):
    def __init__(self, config: Qwen35Config) -> None:
        super().__init__()
        self.epsilon = config.rms_norm_eps
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        keys, values = config.linear_num_key_heads * key_size, config.linear_num_value_heads * value_size
        self.stored_widths = [keys, keys, values]  # of qkv, over all ranks
        heads, channels = per_rank(config.linear_num_value_heads), per_rank(sum(self.stored_widths))
        used = [channels, per_rank(values), heads, heads]  # qkv, z, b, a
        self.widths = [*used, aligned(sum(used)) - sum(used)]
        self.project_in = parameter(sum(self.widths), config.hidden_size)
        self.project_out = parameter(config.hidden_size, per_rank(values))
        self.conv = parameter(channels, config.linear_conv_kernel_dim)
        self.a_log, self.dt_bias = parameter(heads, dtype=torch.float32), parameter(heads, dtype=torch.float32)
        self.norm = parameter(value_size)

    @staticmethod
    def state_shapes(config: Qwen35Config) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the convolution's history and of the recurrent state, for one sequence on one rank."""
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        heads = per_rank(config.linear_num_value_heads)
        channels = 2 * per_rank(config.linear_num_key_heads) * key_size + heads * value_size
        return (config.linear_conv_kernel_dim - 1, channels), (heads, key_size, value_size)

    def places(self) -> dict[str, Place]:
        qkv, z, b, a, __ = self.project_in.split(self.widths)

        def own_heads(tensor: Tensor) -> Tensor:
            return torch.cat([share(part) for part in tensor.split(self.stored_widths)])

        return {
            "in_proj_qkv.weight": Place(qkv, own_heads),
            "conv1d.weight": Place(self.conv, own_heads),
            "in_proj_z.weight": split(z),
            "in_proj_b.weight": split(b),
            "in_proj_a.weight": split(a),
            "A_log": split(self.a_log),
            "dt_bias": split(self.dt_bias),
            "norm.weight": whole(self.norm),
            "out_proj.weight": split(self.project_out, dim=1),
        }

    def _weights(self) -> delta_rule.Weights:
        return delta_rule.Weights(self.conv, self.a_log, self.dt_bias, self.norm, self.epsilon)

    def forward(self, hidden: Tensor, prompt_tokens: int, states: States, number: int) -> Tensor:
        """The rows after the prompts' are one token of a sequence each. `number` counts the delta-rule layers."""
        pool = states.pools[number]
        qkv, z, b, a, __ = linear(hidden, self.project_in).split(self.widths, dim=-1)
        out, weights = z.new_empty(z.shape), self._weights()
        for spans, saves in states.rounds(prompt_tokens):
            delta_rule.prefill(out, qkv, z, b, a, weights, pool, spans)
            states.save(number, saves)
        if decodes := len(hidden) - prompt_tokens:
            rows = (tensor[prompt_tokens:] if prompt_tokens else tensor for tensor in (out, qkv, z, b, a))
            delta_rule.decode(*rows, weights, pool, states.decoding[:decodes])
        return linear(out, self.project_out)

    def add_to(self, few: Few, states: States, number: int) -> None:
        few.delta_rule(self.project_in, self.project_out, self._weights(), states.pools[number], states.decoding)
