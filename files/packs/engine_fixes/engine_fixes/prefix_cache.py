"""Makes prefix caching and chunked prefill agree on which blocks hold computed tokens."""

from __future__ import annotations

import functools
from typing import Any

from vllm.utils import Device


def bind_input_builder(builder: Any) -> None:
    """Clears `prefix_cache_hit` in `ModelInputForGPUBuilder` for a chunk that starts after the cached region.

    While the flag is set, attention gets the blocks of the cache hit alone, without those of earlier chunks.
    """
    compute = builder._compute_for_prefix_cache_hit

    @functools.wraps(compute)
    def compute_and_clear(self: Any, inter_data: Any, seq_idx: int, seq_group_metadata: Any) -> None:
        chunk_start = inter_data.context_lens[seq_idx]
        compute(self, inter_data, seq_idx, seq_group_metadata)
        if inter_data.prefix_cache_hit and len(inter_data.computed_block_nums) * self.block_size <= chunk_start:
            inter_data.prefix_cache_hit = False

    builder._compute_for_prefix_cache_hit = compute_and_clear


def bind_block_manager(manager: Any) -> None:
    """Makes `BlockSpaceManagerV2` forget the blocks that an aborted or preempted prefill never reached.

    All blocks of a prompt enter the cache with its first chunk. If they stayed, a retry would attend to stale memory.
    """
    free = manager.free

    @functools.wraps(free)
    def free_and_forget(self: Any, seq: Any) -> None:
        unwritten = _unwritten_blocks(self, seq)
        free(self, seq)
        for block_id in unwritten:
            _forget(self.block_allocator._allocators[Device.GPU], block_id)

    manager.free = free_and_forget


def bind_preemption(scheduler: Any, recompute: Any) -> None:
    """Makes `Scheduler` recompute a prompt that it preempts halfway. A swap would leave its unwritten blocks cached."""
    preempt = scheduler._preempt

    @functools.wraps(preempt)
    def preempt_prompts_by_recompute(self: Any, seq_group: Any, *args: Any, **kwargs: Any) -> Any:
        if not seq_group.is_prefill():
            return preempt(self, seq_group, *args, **kwargs)
        self.num_cumulative_preemption += 1
        self._preempt_by_recompute(seq_group)
        return recompute

    scheduler._preempt = preempt_prompts_by_recompute


def _unwritten_blocks(manager: Any, seq: Any) -> list[int]:
    if not (manager.enable_caching and seq.is_prefill() and seq.seq_id in manager.block_tables):
        return []
    hits, __ = manager._computed_blocks_tracker._cached_computed_seq_blocks[seq.seq_id]
    written = max(len(hits), seq.data.get_num_computed_tokens() // manager.block_size)
    return list(manager.block_tables[seq.seq_id].physical_block_ids[written:])


def _forget(allocator: Any, block_id: int) -> None:
    """Moves a block from the cache to the free list, unless it is already there or another sequence holds it."""
    if block_id in allocator.evictor:
        del allocator._cached_blocks[allocator.evictor.free_table[block_id].content_hash]
        allocator.evictor.remove(block_id)
        allocator._hashless_allocator._free_block_indices.appendleft(block_id)
