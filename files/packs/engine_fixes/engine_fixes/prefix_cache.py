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
    """Keeps sequences of `BlockSpaceManagerV2` away from blocks that a prefill has not reached.

    All blocks of a prompt enter the cache with its first chunk. If they stayed after an abort or a preemption, a retry
    would attend to stale memory. So would an answer that swaps a block of its own for an equal one of those.
    """
    allocate, append_slots, free = manager.allocate, manager.append_slots, manager.free

    @functools.wraps(allocate)
    def allocate_and_note(self: Any, seq_group: Any) -> None:
        allocate(self, seq_group)
        vars(self).setdefault("_admitted", {}).update((seq.seq_id, seq) for seq in seq_group.seqs)

    @functools.wraps(append_slots)
    def append_apart(self: Any, seq: Any, num_lookahead_slots: int) -> Any:
        if self.enable_caching:
            _keep_apart(self, seq)
        return append_slots(self, seq, num_lookahead_slots)

    @functools.wraps(free)
    def free_and_forget(self: Any, seq: Any) -> None:
        unwritten = _unwritten_blocks(self, seq)
        free(self, seq)
        vars(self).get("_admitted", {}).pop(seq.seq_id, None)
        for block_id in unwritten:
            _forget(self.block_allocator._allocators[Device.GPU], block_id)

    manager.allocate, manager.append_slots, manager.free = allocate_and_note, append_apart, free_and_forget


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


def _keep_apart(manager: Any, seq: Any) -> None:
    """Gives the block that `seq` is about to fill a hash of its own, if the cache's equal one is still unwritten."""
    table, size = manager.block_tables[seq.seq_id], manager.block_size
    index, held = divmod(table.num_full_slots, size)
    if not held or seq.get_len() < (index + 1) * size:
        return
    block = table.blocks[index]
    tokens = [*block.token_ids, *seq.get_token_ids()[table.num_full_slots : (index + 1) * size]]
    content = block.hash_block_tokens(index == 0, block.prev_block.content_hash if index else None, tokens)
    equal = manager.block_allocator._allocators[Device.GPU]._cached_blocks.get(content)
    if equal is not None and any(equal in _unwritten_blocks(manager, other) for other in manager._admitted.values()):
        block.token_ids[0] = f"only of sequence {seq.seq_id}"


def _forget(allocator: Any, block_id: int) -> None:
    """Moves a block from the cache to the free list, unless it is already there or another sequence holds it."""
    if block_id in allocator.evictor:
        del allocator._cached_blocks[allocator.evictor.free_table[block_id].content_hash]
        allocator.evictor.remove(block_id)
        allocator._hashless_allocator._free_block_indices.appendleft(block_id)
