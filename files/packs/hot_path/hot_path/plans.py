"""Validates an op's layouts and packs its plan for csrc/abi.h.

A server repeats the same few layouts, so plans are cached and the checks cost a call almost nothing.
"""

from __future__ import annotations

import functools
import math
import struct
from typing import NamedTuple

import torch

from . import library
from .layouts import FLOATS, Argument, Layout
from .library import DEVICE

PARTITION, SHORT_PARTITION = 512, 32
# A batch that needs more threads than this for each multiprocessor is faster in longer partitions.
SHORT_THREADS = 1024 if library.VARIANT == "nvidia" else 2048
MOST_WAVES = 16  # of attention blocks: this bounds the scratch, and the blocks that find nothing to do
MAX_HEAD_SIZE = 256
BLOCK_SIZES = (8, 16, 32, 64, 128, 256, 512)

cached = functools.lru_cache(maxsize=1024)


class Plan(NamedTuple):
    packed: bytes
    device: int


def pack(device: torch.device, *integers: int, real: float | None = None) -> Plan:
    index = device.index or 0
    tail = b"" if real is None else struct.pack("f4x", real)
    return Plan(struct.pack(f"{1 + len(integers)}q", index, *integers) + tail, index)


def _rows(a: Argument, b: Argument, epsilon: float) -> Plan:
    last = len(a.shape) - 1
    rows = math.prod(a.shape[:last])
    a.dense(-1).need(rows < 2**31, "fewer than 2^31 rows")
    b.dense(-1)
    if a.step(0, last) is not None and b.step(0, last) is not None:
        inner, strides = rows, (0, a.stride_over(last), 0, b.stride_over(last))
    else:  # such as the heads of a slice of a fused projection
        inner, strides = a.shape[-2], (a.stride_over(last - 1), a.strides[-2], b.stride_over(last - 1), b.strides[-2])
    return pack(a.device, FLOATS.index(a.dtype), rows, inner, a.shape[-1], *strides, real=epsilon)


@cached
def norm(op: str, first: Layout, second: Layout, weight: Layout, epsilon: float) -> Plan:
    names = ("out", "input") if op == "rms_norm" else ("input", "residual")
    a = Argument(op, names[0], first).leading(DEVICE)
    a.beside("weight", weight).shaped(a.shape[-1]).dense()
    return _rows(a, a.beside(names[1], second).shaped(*a.shape), epsilon)


@cached
def silu_and_mul(out: Layout, x: Layout) -> Plan:
    a = Argument("silu_and_mul", "out", out).leading(DEVICE)
    return _rows(a, a.beside("x", x).shaped(*a.shape[:-1], 2 * a.shape[-1]), 0.0)


def _heads(tensor: Argument, tokens: tuple[int, ...], head_size: int) -> tuple[int, int, int]:
    """Returns the heads, the token stride and the head stride of [*tokens, heads * size] or [*tokens, heads, size]."""
    if len(tensor.shape) == len(tokens) + 2:
        tensor.shaped(*tokens, None, head_size).dense(-1)
        return tensor.shape[-2], tensor.stride_over(len(tokens)), tensor.strides[-2]
    tensor.shaped(*tokens, None).dense(-1).need(tensor.shape[-1] % head_size == 0, f"whole heads of {head_size}")
    return tensor.shape[-1] // head_size, tensor.stride_over(len(tokens)), head_size


@cached
def rotary_embedding(positions: Layout, query: Layout, key: Layout, head_size: int, table: Layout, neox: bool) -> Plan:
    q = Argument("rotary_embedding", "query", query).leading(DEVICE)
    tokens = q.beside("positions", positions, torch.int64).dense().shape
    angles = q.beside("cos_sin_cache", table).shaped(None, None).dense()
    max_position, rotary_dim = angles.shape
    angles.need(0 < rotary_dim <= head_size and rotary_dim % 2 == 0, f"an even width up to the head size, {head_size}")
    query_heads, *query_strides = _heads(q, tokens, head_size)
    key_heads, *key_strides = _heads(q.beside("key", key), tokens, head_size)
    sizes = math.prod(tokens), query_heads, key_heads, head_size, rotary_dim, max_position
    return pack(q.device, FLOATS.index(q.dtype), *sizes, bool(neox), *query_strides, *key_strides)


def paged_cache(lead: Argument, key_cache: Layout, value_cache: Layout) -> tuple[int, ...]:
    head_size, x = lead.shape[-1], 4 if lead.dtype == torch.float32 else 8
    lead.need(head_size % 8 == 0, "a head size that is a multiple of 8")
    values = lead.beside("value_cache", value_cache).shaped(None, None, head_size, None).dense(1)
    blocks, heads, __, block_size = values.shape
    values.need(heads > 0 and block_size in BLOCK_SIZES, f"at least one head, and a block size in {BLOCK_SIZES}")
    keys = lead.beside("key_cache", key_cache).shaped(blocks, heads, head_size // x, block_size, x).dense(1)
    for cache in keys, values:
        cache.need(cache.strides[0] % x == 0, "blocks a multiple of 16 bytes apart")
    return blocks, heads, head_size, block_size, keys.strides[0], values.strides[0]


@cached
def reshape_and_cache(key: Layout, value: Layout, key_cache: Layout, value_cache: Layout, slots: Layout) -> Plan:
    k = Argument("reshape_and_cache", "key", key).leading(DEVICE)
    cache = paged_cache(k, key_cache, value_cache)
    k.shaped(None, cache[1], None).dense(-1)
    v = k.beside("value", value).shaped(*k.shape).dense(-1)
    k.beside("slot_mapping", slots, torch.int64).shaped(k.shape[0]).dense()
    return pack(k.device, FLOATS.index(k.dtype), k.shape[0], *k.strides[:2], *v.strides[:2], *cache)


@cached
def topk_softmax(weights: Layout, ids: Layout, source_rows: Layout, logits: Layout) -> Plan:
    gating = Argument("topk_softmax", "gating_output", logits).leading(DEVICE).shaped(None, None).dense(-1)
    tokens, experts = gating.shape
    chosen = gating.beside("topk_weights", weights, torch.float32).shaped(tokens, None).dense()
    chosen.need(0 < chosen.shape[1] <= experts, f"between 1 and {experts} experts for each token")
    gating.beside("topk_ids", ids, torch.int32).shaped(*chosen.shape).dense()
    gating.beside("token_expert_indicies", source_rows, torch.int32).shaped(*chosen.shape).dense()
    return pack(gating.device, FLOATS.index(gating.dtype), tokens, experts, chosen.shape[1], gating.strides[0])


def _split(q: Argument, kv_heads: int, longest: int, given: int) -> tuple[int, int, bool]:
    """How sequences are cut, so that any batch fills a GPU: the plan's partitions, splits and may_keep_pace.

    `given` is the number of partitions in V2's scratch, or 0.
    """
    if not library.IS_FOR_GPU:
        return given, 1, False
    (seqs, heads, head_size), narrow = q.shape, q.dtype != torch.float32
    multiprocessors, short = library.multiprocessors(q.device), max(1, longest // SHORT_PARTITION)

    def tiles(heads_in_each: int) -> int:
        return max(1, seqs * kv_heads * -(-heads // kv_heads // heads_in_each))

    if narrow and tiles(4) * short * max(head_size, 64) <= SHORT_THREADS * multiprocessors:
        return max(given, short), 0, False
    on_tensor_cores = narrow and library.VARIANT == "nvidia"
    blocks, wave = tiles(8 if on_tensor_cores else 4), 2 * multiprocessors
    # With the widest heads, one block for each multiprocessor ends sooner than two, until it has many tokens.
    is_one_enough = on_tensor_cores and head_size > 128 and blocks * longest <= 2 * PARTITION * multiprocessors
    splits = max(1, min((multiprocessors if is_one_enough else wave) // blocks, longest // 64))
    partitions = max(splits, min(-(-longest // PARTITION), MOST_WAVES * wave // blocks))
    # On tensor cores, partitions of many thousand tokens are slower than several waves of short ones.
    ends_together = blocks <= wave and not (on_tensor_cores and longest > 4 * PARTITION * splits)
    return partitions if partitions > 1 else 0, splits, ends_together


@cached
def paged_attention(
    out: Layout,
    scratch: tuple[Layout, Layout, Layout] | None,
    query: Layout,
    key_cache: Layout,
    value_cache: Layout,
    kv_heads: int,
    scale: float,
    tables: Layout,
    lengths: Layout,
    block_size: int,
    slopes: Layout | None,
    longest: int,
) -> tuple[Plan, int]:
    """Also returns the partitions of all heads, if they need more scratch than the caller gave, or else 0.

    `longest` is the longest context, rounded up to a multiple of SHORT_PARTITION.
    """
    q = Argument("paged_attention_v2" if scratch else "paged_attention_v1", "query", query).leading(DEVICE)
    seqs, heads, head_size = q.shaped(None, None, None).dense(-1).shape
    q.need(head_size <= MAX_HEAD_SIZE, f"a head size up to {MAX_HEAD_SIZE}")
    cache = paged_cache(q, key_cache, value_cache)
    q.beside("value_cache", value_cache).shaped(None, kv_heads, None, block_size)
    q.need(heads % kv_heads == 0, f"a multiple of {kv_heads} heads")
    result = q.beside("out", out).shaped(*q.shape).dense(-1)
    table = q.beside("block_tables", tables, torch.int32).shaped(seqs, None).dense(-1)
    q.beside("seq_lens", lengths, torch.int32).shaped(seqs).dense()
    if slopes:
        q.beside("alibi_slopes", slopes, torch.float32).shaped(heads).dense()
    max_tokens, given = table.shape[1] * block_size, 0
    if scratch:
        sums = q.beside("exp_sum", scratch[0], torch.float32).shaped(seqs, heads, None).dense()
        given = sums.need(sums.shape[2] > 0, "at least one partition").shape[2]
        q.beside("max_logits", scratch[1], torch.float32).shaped(*sums.shape).dense()
        q.beside("tmp_out", scratch[2]).shaped(*sums.shape, head_size).dense()
    partitions, splits, may_keep_pace = _split(q, kv_heads, longest, given)
    if not splits:
        max_tokens = min(max_tokens, partitions * SHORT_PARTITION)
    elif given:
        max_tokens = min(max_tokens, given * PARTITION)
    strides = *q.strides[:2], *result.strides[:2], table.strides[0]
    sizes = seqs, heads, *strides, max_tokens, partitions, splits, may_keep_pace, *cache
    return pack(q.device, FLOATS.index(q.dtype), *sizes, real=scale), seqs * heads * partitions * (partitions > given)


def _block_bytes(cache: Argument) -> int:
    cache.need(len(cache.shape) > 1, "blocks in the first dimension").dense()
    return math.prod(cache.shape[1:]) * int(torch.empty(0, dtype=cache.dtype, device="cpu").element_size())


@cached
def copy_blocks(caches: frozenset[Layout], mapping: Layout) -> Plan:
    pairs = Argument("copy_blocks", "block_mapping", mapping).shaped(None, 2).dense()
    pairs.need(pairs.dtype == torch.int64 and pairs.device.type == DEVICE, f"torch.int64 on {DEVICE}")
    first, *others = (Argument("copy_blocks", "a cache", cache) for cache in caches)
    size = _block_bytes(first)
    for cache in (first, *others):
        cache.need(cache.device == pairs.device, f"the device of block_mapping, {pairs.device}")
        fits = _block_bytes(cache) == size and cache.shape[0] == first.shape[0]
        cache.need(fits, f"{first.shape[0]} blocks of {size} bytes, like the other caches")
    first.need(size % 16 == 0, "blocks of a multiple of 16 bytes")
    return pack(pairs.device, pairs.shape[0], size, first.shape[0], first.shape[0])


@cached
def swap_blocks(source: Layout, target: Layout, mapping: Layout) -> Plan:
    src, dst = Argument("swap_blocks", "src", source), Argument("swap_blocks", "dst", target)
    size = _block_bytes(src)
    dst.need(dst.dtype == src.dtype and _block_bytes(dst) == size, f"blocks of {size} bytes of {src.dtype}, like src")
    home = src if src.device.type == DEVICE else dst
    home.need(home.device.type == DEVICE, f"src or dst on {DEVICE}")
    for side in src, dst:
        side.need(side.device == home.device or side.device.type == "cpu", f"a tensor on {home.device} or the host")
    pairs = Argument("swap_blocks", "block_mapping", mapping).shaped(None, 2).dense()
    pairs.need(pairs.dtype == torch.int64 and pairs.device.type == "cpu", "torch.int64 on cpu")
    return pack(home.device, pairs.shape[0], size, src.shape[0], dst.shape[0])
