"""V2 in vectorised PyTorch. It never waits for the GPU, and its temporaries stay bounded however long the context."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .calls import PARTITION, Call

STEP_ELEMENTS = 2**24  # of keys, and then of values, gathered at once: 96 MiB with their float32 copy


def attend(call: Call) -> None:
    seqs, __, partitions = call.exp_sum.shape
    __, kv_heads, head_size, block_size = call.value_cache.shape
    in_range = ((call.seq_lens >= 0) & (call.seq_lens <= call.capacity)).all()
    torch._assert_async(in_range, "paged_attention_v2: a sequence is longer than block_tables or the partitions hold")

    # Whole partitions, in which every entry past a sequence's end names block 0.
    width = partitions * PARTITION // block_size
    tables = torch.nn.functional.pad(call.block_tables[:, :width], (0, max(0, width - call.block_tables.shape[1])))
    starts = torch.arange(0, partitions * PARTITION, block_size, device=tables.device)
    tables = tables.masked_fill(starts >= call.seq_lens[:, None], 0).view(seqs, partitions, -1)

    per_step = max(1, STEP_ELEMENTS // (PARTITION * kv_heads * head_size))
    seq_step = max(1, per_step // partitions)
    for seq in range(0, seqs, seq_step):
        for partition in range(0, partitions, per_step):
            _attend_part(call, tables, slice(seq, seq + seq_step), slice(partition, partition + per_step))

    weights = call.exp_sum * torch.exp(call.max_logits - call.max_logits.amax(-1, keepdim=True))
    weights /= weights.sum(-1, keepdim=True).clamp_(min=1.0)  # at least 1 already, unless the sequence is empty
    call.out.copy_((call.tmp_out * weights[..., None]).sum(2))


def _gather(cache: Tensor, tables: Tensor, order: tuple[int, ...]) -> Tensor:
    """Returns the blocks as [seqs, partitions, blocks, *a block's shape] in float32, with the dimensions in `order`."""
    blocks: Tensor = cache.index_select(0, tables.flatten()).unflatten(0, tables.shape).permute(order)
    return blocks.new_empty(blocks.shape, dtype=torch.float32).copy_(blocks)


def _attend_part(call: Call, tables: Tensor, seqs: slice, partitions: slice) -> None:
    """Fills these partitions' scratch. Tensors here start with [seqs, KV heads, partitions]."""
    tables, kv_heads = tables[seqs, partitions], call.value_cache.shape[1]
    first, count = partitions.start * PARTITION, tables.shape[1]
    tokens = torch.arange(first, first + count * PARTITION, device=tables.device).view(count, 1, PARTITION)
    distance = tokens - (call.seq_lens[seqs].view(-1, 1, 1, 1, 1) - 1)
    unused = distance > 0

    query = (call.query[seqs].float() * call.scale).unflatten(1, (kv_heads, 1, -1))
    logits = query @ _gather(call.key_cache, tables, (0, 3, 1, 2, 5, 4, 6)).flatten(5).flatten(3, 4).transpose(3, 4)
    if call.alibi_slopes is not None:
        logits += call.alibi_slopes.view(kv_heads, 1, -1, 1) * distance
    largest = logits.masked_fill_(unused, -math.inf).amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    weights = logits.sub_(largest).exp_()
    total = weights.sum(-1, keepdim=True)

    # Unused slots may hold NaN, so a weight of zero is not enough to leave them out.
    values = _gather(call.value_cache, tables, (0, 3, 1, 4, 2, 5)).flatten(4).masked_fill_(unused, 0)
    means = weights @ values.transpose(3, 4) / total.clamp(min=1.0)
    for scratch, result in (
        (call.max_logits[..., None], largest),
        (call.exp_sum[..., None], total),
        (call.tmp_out, means),
    ):
        scratch[seqs, :, partitions].unflatten(1, (kv_heads, -1)).copy_(result.transpose(2, 3))
