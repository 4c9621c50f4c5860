"""The ops, with the signatures of vLLM 0.6.3's `_custom_ops`, widened to take the CoreX fork's calls too.

The fork passes a head mapping for `num_kv_heads`, stops `paged_attention_v1` after the slopes, and gives
`fused_add_rms_norm` a fifth argument.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from . import plans, record
from .layouts import UnsupportedArgument, layout
from .library import entry, executor, failure

norm_kernel = entry("rms_norm", 5)
added_norm_kernel = entry("fused_add_rms_norm", 5)
_silu_and_mul = entry("silu_and_mul", 4)
rotary_kernel = entry("rotary_embedding", 6)
_reshape_and_cache = entry("reshape_and_cache", 7)
_topk_softmax = entry("topk_softmax", 6)
_paged_attention = entry("paged_attention", 12)
_copy_blocks = entry("copy_blocks", 5)
_swap_blocks = entry("swap_blocks", 5)


def _require_plain_cache(op: str, kv_cache_dtype: str, k_scale: float, v_scale: float) -> None:
    if kv_cache_dtype != "auto" or k_scale != 1.0 or v_scale != 1.0:
        found = f"kv_cache_dtype is {kv_cache_dtype!r} with the scales {k_scale} and {v_scale}"
        raise UnsupportedArgument(op, found, "'auto' with the scales 1.0")


def rms_norm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    record.note("rms_norm")
    plan, device = plans.norm("rms_norm", layout(out), layout(input), layout(weight), epsilon)
    if error := norm_kernel(plan, out.data_ptr(), input.data_ptr(), weight.data_ptr(), executor(device)):
        raise failure("rms_norm", error)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, epsilon: float, residual_alpha: float = 1.0
) -> None:
    record.note("fused_add_rms_norm")
    if residual_alpha != 1.0:  # the fork ignores it, so there is no result that could be trusted
        raise UnsupportedArgument("fused_add_rms_norm", f"residual_alpha is {residual_alpha}", "1.0")
    plan, device = plans.norm("fused_add_rms_norm", layout(input), layout(residual), layout(weight), epsilon)
    if error := added_norm_kernel(plan, input.data_ptr(), residual.data_ptr(), weight.data_ptr(), executor(device)):
        raise failure("fused_add_rms_norm", error)


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    record.note("silu_and_mul")
    activate(out, x)


def activate(out: Tensor, x: Tensor) -> None:
    """`silu_and_mul` for the pack's own use, which is no evidence that vLLM calls it."""
    plan, device = plans.silu_and_mul(layout(out), layout(x))
    if error := _silu_and_mul(plan, out.data_ptr(), x.data_ptr(), executor(device)):
        raise failure("silu_and_mul", error)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> None:
    record.note("rotary_embedding")
    plan, device = plans.rotary_embedding(
        layout(positions), layout(query), layout(key), head_size, layout(cos_sin_cache), is_neox
    )
    if error := rotary_kernel(
        plan, positions.data_ptr(), query.data_ptr(), key.data_ptr(), cos_sin_cache.data_ptr(), executor(device)
    ):
        raise failure("rotary_embedding", error)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: float,
    v_scale: float,
) -> None:
    record.note("reshape_and_cache")
    _require_plain_cache("reshape_and_cache", kv_cache_dtype, k_scale, v_scale)
    plan, device = plans.reshape_and_cache(
        layout(key), layout(value), layout(key_cache), layout(value_cache), layout(slot_mapping)
    )
    if error := _reshape_and_cache(
        plan,
        key.data_ptr(),
        value.data_ptr(),
        key_cache.data_ptr(),
        value_cache.data_ptr(),
        slot_mapping.data_ptr(),
        executor(device),
    ):
        raise failure("reshape_and_cache", error)


def topk_softmax(topk_weights: Tensor, topk_ids: Tensor, token_expert_indicies: Tensor, gating_output: Tensor) -> None:
    record.note("topk_softmax")
    plan, device = plans.topk_softmax(
        layout(topk_weights), layout(topk_ids), layout(token_expert_indicies), layout(gating_output)
    )
    if error := _topk_softmax(
        plan,
        topk_weights.data_ptr(),
        topk_ids.data_ptr(),
        token_expert_indicies.data_ptr(),
        gating_output.data_ptr(),
        executor(device),
    ):
        raise failure("topk_softmax", error)


def _kv_heads(op: str, mapping: Tensor, heads: int) -> int:
    """Counts the KV heads of a mapping. Reading one waits for the GPU, so the tensor keeps the answer."""
    known: tuple[int, int] | None = getattr(mapping, "_hot_path_heads", None)
    if known is None or known[0] != heads:
        found = mapping.flatten().tolist()
        kv_heads = len(set(found))
        if found != [head * kv_heads // heads for head in range(heads)]:
            raise UnsupportedArgument(op, f"the head mapping is {found}", f"{heads} heads in equal, consecutive groups")
        known = vars(mapping)["_hot_path_heads"] = heads, kv_heads
    return known[1]


def _attend(
    op: str,
    out: Tensor,
    scratch: tuple[Tensor, Tensor, Tensor] | None,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int | Tensor,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str = "auto",
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int | None = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    record.note(op)
    _require_plain_cache(op, kv_cache_dtype, k_scale, v_scale)
    if blocksparse_vert_stride and blocksparse_vert_stride > 1:
        raise UnsupportedArgument(op, f"blocksparse_vert_stride is {blocksparse_vert_stride}", "dense attention")
    (plan, device), partitions = plans.paged_attention(
        layout(out),
        scratch and (layout(scratch[0]), layout(scratch[1]), layout(scratch[2])),
        layout(query),
        layout(key_cache),
        layout(value_cache),
        num_kv_heads if isinstance(num_kv_heads, int) else _kv_heads(op, num_kv_heads, query.shape[1]),
        scale,
        layout(block_tables),
        layout(seq_lens),
        block_size,
        None if alibi_slopes is None else layout(alibi_slopes),
        max_seq_len + -max_seq_len % plans.SHORT_PARTITION,
    )
    if scratch and max_seq_len > scratch[0].shape[2] * plans.PARTITION:
        found = f"exp_sum has {scratch[0].shape[2]} partitions"
        raise UnsupportedArgument(op, found, f"one for every {plans.PARTITION} of {max_seq_len} tokens")
    sums = maxima = means = None
    if partitions:
        room = query.new_empty(partitions * (query.shape[2] + 2), dtype=torch.float32)
        means = room.data_ptr()
        sums = means + 4 * partitions * query.shape[2]
        maxima = sums + 4 * partitions
    elif scratch:
        sums, maxima, means = (tensor.data_ptr() for tensor in scratch)
    if error := _paged_attention(
        plan,
        out.data_ptr(),
        sums,
        maxima,
        means,
        query.data_ptr(),
        key_cache.data_ptr(),
        value_cache.data_ptr(),
        block_tables.data_ptr(),
        seq_lens.data_ptr(),
        None if alibi_slopes is None else alibi_slopes.data_ptr(),
        executor(device),
    ):
        raise failure(op, error)


def paged_attention_v1(out: Tensor, *args: Any, **kwargs: Any) -> None:
    """Takes the arguments of `_attend` from `query` on."""
    _attend("paged_attention_v1", out, None, *args, **kwargs)


def paged_attention_v2(
    out: Tensor, exp_sum: Tensor, max_logits: Tensor, tmp_out: Tensor, *args: Any, **kwargs: Any
) -> None:
    """Takes the arguments of `_attend` from `query` on."""
    _attend("paged_attention_v2", out, (exp_sum, max_logits, tmp_out), *args, **kwargs)


def copy_blocks(key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor) -> None:
    record.note("copy_blocks")
    caches = [*key_caches, *value_caches]
    if not caches:
        return
    plan, device = plans.copy_blocks(frozenset(map(layout, caches)), layout(block_mapping))
    addresses = (ctypes.c_void_p * len(caches))(*(cache.data_ptr() for cache in caches))
    if error := _copy_blocks(plan, addresses, len(caches), block_mapping.data_ptr(), executor(device)):
        raise failure("copy_blocks", error)


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    record.note("swap_blocks")
    plan, device = plans.swap_blocks(layout(src), layout(dst), layout(block_mapping))
    if error := _swap_blocks(plan, src.data_ptr(), dst.data_ptr(), block_mapping.data_ptr(), executor(device)):
        raise failure("swap_blocks", error)
