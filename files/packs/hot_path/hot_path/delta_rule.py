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

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from . import library, plans, record
from .layouts import FLOATS, Argument, Layout, UnsupportedArgument, layout
from .library import entry, executor, failure
from .spans import CHUNK, Spans

MAX_KEY_SIZE, MAX_VALUE_SIZE, MAX_CONV_WIDTH = 128, 256, 8  # as in csrc/abi.h

kernel = entry("delta_rule", 3)
pack_addresses = struct.Struct("15P").pack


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
    op, tensors = "delta_rule_decode", (out, qkv, z, b, a, *weights[:4], *pool)
    record.note(op)
    packed, device = plan(op, tuple(map(layout, tensors)), layout(slots), None, weights.epsilon)
    mixed = qkv.new_empty(qkv.shape)
    addresses = pack_addresses(*map(Tensor.data_ptr, tensors), slots.data_ptr(), 0, mixed.data_ptr(), 0)
    if error := kernel(packed, addresses, executor(device)):
        raise failure(op, error)


def prefill(
    out: Tensor, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: Weights, pool: Pool, spans: Spans
) -> None:
    """Advances each span's sequence by its rows, a chunk at a time. Rows in no span are neither read nor written."""
    op, tensors = "delta_rule_prefill", (out, qkv, z, b, a, *weights[:4], *pool)
    record.note(op)
    packed, device = plan(op, tuple(map(layout, tensors)), layout(spans.table), spans.chunks, weights.epsilon)
    slots, heads, __, value_size = pool.recurrent.shape
    if spans.rows > len(qkv) or spans.slots > slots:
        found = f"the spans need {spans.rows} rows and {spans.slots} slots"
        raise UnsupportedArgument(op, found, f"at most the {len(qkv)} of qkv and the {slots} of the pool")
    mixed = qkv.new_empty(qkv.shape)
    per_chunk = heads * CHUNK * (2 * CHUNK + 4 + value_size) if library.IS_FOR_GPU else 0
    work = pool.recurrent.new_empty(spans.chunks * per_chunk)
    addresses = pack_addresses(
        *map(Tensor.data_ptr, tensors), 0, spans.table.data_ptr(), mixed.data_ptr(), work.data_ptr()
    )
    if error := kernel(packed, addresses, executor(device)):
        raise failure(op, error)


@plans.cached
def plan(op: str, tensors: tuple[Layout, ...], index: Layout, chunks: int | None, epsilon: float) -> plans.Plan:
    """`index` is the slots of a decode, which has no `chunks`, or the table of a prefill's spans."""
    out, qkv, z, b, a, conv, a_log, dt_bias, norm, history, recurrent = tensors
    x = Argument(op, "qkv", qkv).leading(library.DEVICE).shaped(None, None).dense(-1)
    tokens, channels = x.shape
    state = x.beside("pool.recurrent", recurrent, torch.float32).shaped(None, None, None, None).dense(1)
    slots, heads, key_size, value_size = state.shape
    fits = heads > 0 and 0 < key_size <= MAX_KEY_SIZE and 0 < value_size <= MAX_VALUE_SIZE
    state.need(fits, f"heads with a key size up to {MAX_KEY_SIZE} and a value size up to {MAX_VALUE_SIZE}")
    key_heads, rest = divmod(channels - heads * value_size, 2 * key_size)
    fits = key_heads > 0 and rest == 0 and heads % key_heads == 0
    x.need(
        fits, f"queries and keys of size {key_size} for a divisor of {heads} heads, then {heads * value_size} values"
    )

    taps = x.beside("weights.conv", conv).shaped(channels, None).dense()
    width = taps.need(2 <= taps.shape[1] <= MAX_CONV_WIDTH, f"a width from 2 to {MAX_CONV_WIDTH}").shape[1]
    latest = x.beside("pool.conv", history, torch.float32).shaped(slots, width - 1, channels).dense(1)
    x.beside("weights.a_log", a_log, torch.float32).shaped(heads).dense()
    x.beside("weights.dt_bias", dt_bias, torch.float32).shaped(heads).dense()
    x.beside("weights.norm", norm).shaped(value_size).dense()

    def stride(name: str, described: Layout, columns: int) -> int:
        return x.beside(name, described).shaped(tokens, columns).dense(-1).strides[0]

    wide = heads * value_size
    strides = stride("out", out, wide), x.strides[0], stride("z", z, wide), stride("b", b, heads), stride("a", a, heads)
    if chunks is None:
        x.beside("slots", index, torch.int32).shaped(tokens).dense()
        work = tokens, tokens
    else:
        work = x.beside("spans.table", index, torch.int32).shape[0], chunks
    sizes = key_heads, heads, key_size, value_size, channels, width
    pool = slots, latest.strides[0], state.strides[0]
    return plans.pack(x.device, FLOATS.index(x.dtype), *sizes, *strides, *pool, *work, real=epsilon)
