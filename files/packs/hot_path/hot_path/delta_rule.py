"""A gated delta-rule layer of Qwen3.5, from its input projections to its output projection.

Both functions run the causal convolution with SiLU, normalise queries and keys, apply the delta rule, and finish with
the gated norm. All sums and all state are float32. With Hk key heads of size K and Hv value heads of size V:

    qkv      [tokens, 2 * Hk * K + Hv * V]   from in_proj_qkv: all queries, all keys, all values
    z, out   [tokens, Hv * V]                from in_proj_z; for out_proj
    b, a     [tokens, Hv]                    from in_proj_b and in_proj_a

These have the model's dtype, and may be column slices of a wider tensor. Hv is a multiple of Hk, K is at most 128 and
V at most 256. A tensor-parallel rank passes its own heads.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from . import reference
from .spans import Spans


class Weights(NamedTuple):
    conv: Tensor  # [channels of qkv, width], the model's dtype; a width from 2 to 8
    a_log: Tensor  # [Hv], float32
    dt_bias: Tensor  # [Hv], float32
    norm: Tensor  # [V], the model's dtype
    epsilon: float  # of the norm


class Pool(NamedTuple):
    """One layer's state, a slot for each sequence, in float32. Slots may be any distance apart."""

    conv: Tensor  # [slots, width - 1, channels of qkv]: the latest rows of qkv, oldest first
    recurrent: Tensor  # [slots, Hv, K, V]


def decode(
    out: Tensor, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: Weights, pool: Pool, slots: Tensor
) -> None:
    """Advances each row's sequence by one token, in place in its slot. A CUDA graph can capture it.

    `slots` is int32 [tokens], without repeats. A negative one marks padding: that row of `out` becomes zero.
    """
    reference.delta_rule_decode(out, qkv, z, b, a, weights, pool, slots)


def prefill(
    out: Tensor, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: Weights, pool: Pool, spans: Spans
) -> None:
    """Advances each span's sequence by its rows, a chunk at a time. Rows in no span are neither read nor written."""
    reference.delta_rule_prefill(out, qkv, z, b, a, weights, pool, spans)
