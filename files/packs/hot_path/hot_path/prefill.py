"""Causal attention for one sequence's new tokens, over the tokens that it has in the paged cache and themselves."""

from __future__ import annotations

import torch
from torch import Tensor

from . import blas_attention, library, plans, record
from .blas_attention import Prefix
from .layouts import FLOATS, Argument, Layout, UnsupportedArgument, layout
from .library import executor, failure

OP = "prefill_attention"
BLOCK_ROWS = 128  # kRows in csrc/hopper/prefill_attention.cu
SPLIT_UNIT = max(plans.BLOCK_SIZES)
MOST_WAVES = 4  # of blocks, when a prefix is split: this bounds the scratch


def _split(blocks: int, multiprocessors: int, tokens: int, cached: int) -> tuple[int, int]:
    """Cuts the prefix into the parts with which the GPU ends soonest. Returns their number and their length."""

    def duration(length: int) -> int:
        """In keys. Starting a block and merging its result cost about as much as a unit."""
        splits = -(-cached // length)
        longest = max(length, cached - (splits - 1) * length + tokens // 2)  # the last also takes the new tokens
        return -(-blocks * splits // multiprocessors) * (longest + SPLIT_UNIT)

    if not blocks or cached <= SPLIT_UNIT:
        return 1, cached
    counts = range(1, max(1, MOST_WAVES * multiprocessors // blocks) + 1)
    length = min((-(-cached // (count * SPLIT_UNIT)) * SPLIT_UNIT for count in counts), key=duration)
    return -(-cached // length), length


@plans.cached
def _hopper_plan(
    tensors: tuple[Layout, ...], prefix: tuple[Layout, ...], cached: int, scale: float, slopes: Layout | None
) -> tuple[plans.Plan, int] | None:
    """Checks the arguments for either method. Returns a plan and its floats of scratch if Hopper's kernel suits."""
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
    blocks = kv_heads * -(-tokens * (heads // kv_heads) // BLOCK_ROWS)
    splits, length = _split(blocks, library.multiprocessors(q.device), tokens, cached)
    sizes = tokens, cached, heads, *strides, *cache, splits, length
    scratch = splits * tokens * heads * (size + 1) if splits > 1 else 0
    return plans.pack(q.device, FLOATS.index(q.dtype), *sizes, real=scale), scratch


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
    planned = _hopper_plan(tuple(map(layout, tensors)), tuple(map(layout, paged)), cached, scale, slopes)
    everything = cached + len(query)
    window = min(window or everything, everything)
    if planned is None or window < everything:
        blas_attention.attend(out, query, key, value, scale, earlier, window, alibi_slopes)
        return
    addresses = [tensor.data_ptr() for tensor in (*tensors, *paged)] + [0] * (3 - len(paged))
    (plan, device), scratch = planned
    work = query.new_empty(scratch, dtype=torch.float32)
    if error := library.hopper_entry(OP, 10)(plan, *addresses, work.data_ptr(), executor(device)):
        raise failure(OP, error)
