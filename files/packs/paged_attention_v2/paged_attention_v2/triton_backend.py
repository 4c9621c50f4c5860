"""V2 in Triton, for NVIDIA GPUs. Import it only after `triton_guard.refuse_unsafe_stack`."""

# Triton reads a kernel's annotations, so they can be neither postponed nor ordinary types.
# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="import-not-found, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl

from . import triton_guard
from .calls import PARTITION, Call


@triton.jit(do_not_specialize=["partitions", "capacity", "table_stride"])
def _attend_partition(
    exp_sum,
    max_logits,
    means,
    query,
    keys,
    values,
    tables,
    lengths,
    slopes,
    scale,
    partitions,
    capacity,
    blocks,
    query_stride,
    query_head_stride,
    key_stride,
    value_stride,
    table_stride,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    X: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
):
    """One partition of one sequence, for the GROUP query heads of one KV head, padded to [ROWS, WIDTH]."""
    kv_head, partition, seq = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    length = tl.load(lengths + seq)
    tl.device_assert(
        (length >= 0) & (length <= capacity), "a sequence is longer than block_tables or the partitions hold"
    )
    if partition * SPAN >= length:
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    heads, real_rows, real_dims = kv_head * GROUP + rows, rows < GROUP, dims < HEAD_SIZE
    real = real_rows[:, None] & real_dims[None, :]
    q = tl.load(query + seq * query_stride + heads[:, None] * query_head_stride + dims[None, :], mask=real, other=0.0)

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(partition * SPAN, tl.minimum(length, (partition + 1) * SPAN), TILE):
        tokens = tl.multiple_of(first, TILE) + tl.arange(0, TILE)
        # Whole blocks are loaded, which keeps the loads wide.
        held = tokens // BLOCK_SIZE < tl.cdiv(length, BLOCK_SIZE)
        block = tl.load(tables + seq * table_stride + tokens // BLOCK_SIZE, mask=held, other=0).to(tl.int64)
        tl.device_assert((block >= 0) & (block < blocks), "block_tables names a block outside the cache")
        start, offset = kv_head * HEAD_SIZE * BLOCK_SIZE, tokens % BLOCK_SIZE
        key_at = (block * key_stride + start + offset * X)[None, :] + (dims // X * BLOCK_SIZE * X + dims % X)[:, None]
        value_at = (block * value_stride + start + offset)[:, None] + (dims * BLOCK_SIZE)[None, :]
        k = tl.load(keys + key_at, mask=real_dims[:, None], other=0.0)
        v = tl.load(values + value_at, mask=real_dims[None, :], other=0.0)

        logits = tl.dot(q, k, allow_tf32=False) * scale
        if slopes is not None:
            logits += tl.load(slopes + heads, mask=real_rows, other=0.0)[:, None] * (tokens - length + 1)[None, :]
        logits = tl.where((tokens < length)[None, :], logits, float("-inf"))
        top = tl.maximum(largest, tl.max(logits, 1))
        decay, weights = tl.exp(largest - top), tl.exp(logits - top[:, None])
        v = tl.where((tokens < length)[:, None], v, tl.zeros_like(v))  # unused slots may hold NaN
        sums = sums * decay[:, None] + tl.dot(weights.to(v.dtype), v, allow_tf32=False)
        total = total * decay + tl.sum(weights, 1)
        largest = top

    slots = (seq * tl.num_programs(0) * GROUP + heads) * partitions + partition
    tl.store(max_logits + slots, largest, mask=real_rows)
    tl.store(exp_sum + slots, total, mask=real_rows)
    tl.store(means + slots[:, None] * HEAD_SIZE + dims[None, :], sums / total[:, None], mask=real)


@triton.jit(do_not_specialize=["partitions"])
def _merge(
    out,
    exp_sum,
    max_logits,
    means,
    lengths,
    partitions,
    out_stride,
    out_head_stride,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
):
    """WIDTH elements of one head's output, from TILE partitions at a time."""
    head, seq = tl.program_id(1), tl.program_id(2).to(tl.int64)
    dims = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    used = tl.cdiv(tl.load(lengths + seq), SPAN)
    largest = tl.full([1], float("-inf"), tl.float32)
    total = tl.zeros([1], tl.float32)
    sums = tl.zeros([WIDTH], tl.float32)
    for first in range(0, used, TILE):
        parts = first + tl.arange(0, TILE)
        slots, live = (seq * tl.num_programs(1) + head) * partitions + parts, parts < used
        maxima = tl.load(max_logits + slots, mask=live, other=float("-inf"))
        top = tl.maximum(largest, tl.max(maxima, 0))
        decay, weights = tl.exp(largest - top), tl.load(exp_sum + slots, mask=live, other=0.0) * tl.exp(maxima - top)
        real = live[:, None] & (dims < HEAD_SIZE)[None, :]
        tile = tl.load(means + slots[:, None] * HEAD_SIZE + dims[None, :], mask=real, other=0.0)
        sums = sums * decay + tl.sum(tile * weights[:, None], 0)
        total = total * decay + tl.sum(weights, 0)
        largest = top
    result = sums / tl.maximum(total, 1.0)  # at least 1 already, unless the sequence is empty
    tl.store(out + seq * out_stride + head * out_head_stride + dims, result, mask=dims < HEAD_SIZE)


def attend(call: Call) -> None:
    triton_guard.refuse_unsafe_device(call.query.device)
    seqs, heads, partitions = call.exp_sum.shape
    blocks, kv_heads, head_size, block_size = call.value_cache.shape
    x, width = call.key_cache.shape[4], max(16, triton.next_power_of_2(head_size))
    scratch = call.exp_sum, call.max_logits, call.tmp_out
    with torch.cuda.device_of(call.query):
        _attend_partition[kv_heads, partitions, seqs](
            *scratch,
            call.query,
            call.key_cache,
            call.value_cache,
            call.block_tables,
            call.seq_lens,
            call.alibi_slopes,
            call.scale,
            partitions,
            call.capacity,
            blocks,
            *call.query.stride()[:2],
            call.key_cache.stride(0),
            call.value_cache.stride(0),
            call.block_tables.stride(0),
            GROUP=heads // kv_heads,
            HEAD_SIZE=head_size,
            BLOCK_SIZE=block_size,
            X=x,
            ROWS=max(16, triton.next_power_of_2(heads // kv_heads)),
            WIDTH=width,
            TILE=max(16, min(64, 1024 * x // width)),  # at most 16 KiB of keys
            SPAN=PARTITION,
            num_stages=2,
            debug=True,  # keeps the assertions
        )
        _merge[triton.cdiv(head_size, 32), heads, seqs](
            call.out,
            *scratch,
            call.seq_lens,
            partitions,
            *call.out.stride()[:2],
            HEAD_SIZE=head_size,
            WIDTH=32,
            TILE=64,
            SPAN=PARTITION,
        )
