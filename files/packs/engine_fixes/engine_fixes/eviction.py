"""Finds the cached block to evict in a heap. vLLM walks a whole sequence's blocks for each, which takes seconds."""

from __future__ import annotations

import heapq
from typing import Any


def with_heap(evictor: Any) -> Any:
    """Returns a subclass of `LRUEvictor`. The least recently used block goes first, and of those the deepest."""

    class HeapEvictor(evictor):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._heap: list[tuple[float, int, int]] = []  # also of blocks that have since been removed or updated

        def evict(self) -> tuple[int, int]:
            while self._heap:
                entry = heapq.heappop(self._heap)
                if (block_id := entry[-1]) in self.free_table and entry == self._entry(block_id):
                    return block_id, self.free_table.pop(block_id).content_hash
            raise ValueError("No usable cache memory left")

        def add(self, block_id: int, *args: Any, **kwargs: Any) -> None:
            super().add(block_id, *args, **kwargs)
            self._push(block_id)

        def update(self, block_id: int, last_accessed: float) -> None:
            super().update(block_id, last_accessed)
            self._push(block_id)

        def _push(self, block_id: int) -> None:
            heapq.heappush(self._heap, self._entry(block_id))
            if len(self._heap) > 4 * len(self.free_table):
                self._heap = sorted(map(self._entry, self.free_table))

        def _entry(self, block_id: int) -> tuple[float, int, int]:
            block = self.free_table[block_id]
            return block.last_accessed, -block.num_hashed_tokens, block_id

    return HeapEvictor
