"""Keeps a request with several choices from killing the engine."""

from __future__ import annotations

import functools
from typing import Any


def blocks_up_to(last_block: Any) -> list[Any]:
    """A sequence's blocks in order, for a fork. vLLM recurses once for each, and Python allows about a thousand."""
    blocks = []
    while last_block is not None:
        blocks.append(last_block)
        last_block = last_block.prev_block
    return blocks[::-1]


def bind_caching_allocator(allocator: Any) -> None:
    """Hashes a fork's blocks from the first on. Left for later, the last one's hash recurses through all others."""
    fork = allocator.fork

    @functools.wraps(fork)
    def fork_and_hash(self: Any, last_block: Any) -> Any:
        blocks = fork(self, last_block)
        for block in blocks:
            __ = block.content_hash
        return blocks

    allocator.fork = fork_and_hash


def bind_access_times(allocator: Any) -> None:
    """Passes over blocks in the host's memory, where choices are swapped to. vLLM looks them up among the GPU's."""
    mark = allocator.mark_blocks_as_accessed

    @functools.wraps(mark)
    def mark_own(self: Any, block_ids: list[int], now: float) -> None:
        mark(self, [block_id for block_id in block_ids if block_id in self._block_tracker], now)

    allocator.mark_blocks_as_accessed = mark_own


def bind_scheduler(scheduler: Any) -> None:
    """Lets the choices of a request wait for the next step if a prompt's chunk has left too few tokens for them."""
    count = scheduler._get_num_new_tokens

    @functools.wraps(count)
    def count_within_budget(self: Any, seq_group: Any, status: Any, enable_chunking: bool, budget: Any) -> int:
        tokens = int(count(self, seq_group, status, enable_chunking, budget))
        is_over = enable_chunking and not seq_group.is_prefill() and tokens > budget.remaining_token_budget()
        return 0 if is_over else tokens

    scheduler._get_num_new_tokens = count_within_budget
