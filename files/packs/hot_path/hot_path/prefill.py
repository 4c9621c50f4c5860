"""Causal attention for one sequence's new tokens, over the tokens that it has in the paged cache and themselves."""

from __future__ import annotations

import torch
from torch import Tensor

from . import blas_attention, library, plans, record
from .blas_attention import Prefix
from .layouts import FLOATS, Argument, Layout, UnsupportedArgument, layout
from .library import executor, failure

OP = "prefill_attention"


@plans.cached
def _hopper_plan(
    tensors: tuple[Layout, ...], prefix: tuple[Layout, ...], cached: int, scale: float, slopes: Layout | None
) -> plans.Plan | None:
    """Checks the arguments for either method. Returns a plan if Hopper's kernel can take them."""
    q = Argument(OP, "query", tensors[1]).leading(library.DEVICE).shaped(None, None, None).dense(-1)
    tokens, heads, size = q.shape
    q.need(size % 8 == 0 and size <= plans.MAX_HEAD_SIZE, f"a head size that 8 divides, up to {plans.MAX_HEAD_SIZE}")
    out = q.beside("out", tensors[0]).shaped(*q.shape).dense(-1)
    key = q.beside("key", tensors[2]).shaped(tokens, None, size).dense(-1)
    value = q.beside("value", tensors[3]).shaped(*key.shape).dense(-1)
    kv_heads = key.shape[1]
    q.need(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, f"a multiple of {kv_heads} heads")
    if slopes:
        q.beside("alibi_slopes", slopes, torch.float32).shaped(heads).dense()
    cache: tuple[int, ...] = 0, kv_heads, size, 16, 0, 0
    if prefix:
        cache = plans.paged_cache(q, prefix[0], prefix[1])
        q.beside("value_cache", prefix[1]).shaped(None, kv_heads, None, None)
        table = q.beside("block_table", prefix[2], torch.int32).shaped(None).dense()
        table.need(0 < cached <= table.shape[0] * cache[3], f"a block of {cache[3]} for all of {cached} cached tokens")
    strides = [stride for tensor in (out, q, key, value) for stride in tensor.strides[:2]]
    if slopes or any(stride % 8 for stride in strides) or not library.suits_hopper(q.device, q.dtype):
        return None
    return plans.pack(q.device, FLOATS.index(q.dtype), tokens, cached, heads, *strides, *cache, real=scale)


def prefill_attention(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    prefix: tuple[Tensor, Tensor, Tensor, int] | None = None,
    window: int | None = None,
    alibi_slopes: Tensor | None = None,
) -> None:
    """The first four are [tokens, heads or KV heads, head size].

    `prefix` is the key cache, the value cache, the sequence's block table and the number of its earlier tokens. With a
    `window`, a query sees that many keys, its own included.
    """
    record.note(OP)
    if not scale > 0 or (window is not None and window < 1):
        raise UnsupportedArgument(OP, f"the scale is {scale} and the window {window}", "positive numbers")
    earlier = Prefix(*prefix) if prefix and prefix[3] else None
    tensors, paged, cached = (out, query, key, value), earlier[:3] if earlier else (), earlier.length if earlier else 0
    slopes = None if alibi_slopes is None else layout(alibi_slopes)
    plan = _hopper_plan(tuple(map(layout, tensors)), tuple(map(layout, paged)), cached, scale, slopes)
    everything = cached + len(query)
    window = min(window or everything, everything)
    if plan is None or window < everything:
        blas_attention.attend(out, query, key, value, scale, earlier, window, alibi_slopes)
        return
    addresses = [tensor.data_ptr() for tensor in (*tensors, *paged)] + [0] * (3 - len(paged))
    if error := library.hopper_entry(OP, 9)(plan.packed, *addresses, executor(plan.device)):
        raise failure(OP, error)
