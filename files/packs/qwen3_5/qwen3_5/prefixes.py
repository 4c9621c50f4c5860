"""Prefix caching for a model with state: a prefix can be skipped only with its KV blocks and the state after it."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from .snapshots import Snapshots
from .steps import Copy, Segment

# Qwen's template ends a prompt with a few tokens, such as <think>, that the next turn of the chat does not repeat.
TEMPLATE_TAIL = 8


class Prefixes:
    """`blocks` is always a sequence's list of vLLM's blocks. A full one has the hash of all tokens up to its end."""

    def __init__(self, slots: Iterable[int], block_size: int) -> None:
        self._snapshots = Snapshots(slots)
        self._block_size = block_size
        # vLLM calls all of a prompt's blocks computed from its first chunk on. This is what each really holds.
        self._written: dict[int, int | None] = {}
        self._wanted: dict[int, set[int]] = {}  # for each sequence, the positions in its prompt to save the state at
        self._latest: dict[int, int] = {}  # for each sequence, the snapshot that follows its answer

    def admit(self, seq_id: int, blocks: Sequence[Any], length: int, may_skip: bool) -> tuple[int, int | None]:
        """How many tokens a new sequence skips, and the slot with the state after them."""
        size = self._block_size
        last = (length - 1) // size  # one token must run, to give the logits
        shared = next((n for n in range(last) if self._written.get(blocks[n].block_id) != blocks[n].content_hash), last)
        # A prompt that leaves an earlier one after `shared` blocks has probably just ended a common system prompt.
        self._wanted[seq_id] = {shared * size, last * size, (length - TEMPLATE_TAIL) // size * size}
        for count in range(shared if may_skip else 0, 0, -1):
            if blocks[count - 1].content_hash in self._snapshots:
                return count * size, self._snapshots.restore(blocks[count - 1].content_hash)
        return 0, None

    def prefill(self, seq_id: int, blocks: Sequence[Any], start: int, stop: int, slot: int) -> list[Segment]:
        """Cuts a chunk of a prompt wherever its state is to be saved."""
        self.note_written(blocks, start, stop)
        wanted = self._wanted[seq_id]
        segments = []
        for end in sorted({position for position in wanted if start < position < stop} | {stop}):
            snapshot = None
            if end % self._block_size == 0:
                snapshot = self._snapshots.add(self._prefix(blocks, end), passing=end not in wanted)
            if snapshot is not None or end == stop:
                segments.append(Segment(end - start, slot, snapshot))
                start = end
        return segments

    def decode(self, seq_id: int, blocks: Sequence[Any], position: int, slot: int) -> list[Copy]:
        """Keeps one snapshot at the answer's last whole block, for the next turn or for a preemption."""
        self.note_written(blocks, position - 1, position + 1)  # a block has its hash a step after its last token
        if position % self._block_size:
            return []
        if seq_id in self._latest:
            self._snapshots.withdraw(self._latest.pop(seq_id))
        prefix = self._prefix(blocks, position)
        snapshot = self._snapshots.add(prefix)
        if snapshot is None:
            return []
        self._latest[seq_id] = prefix
        return [Copy(slot, snapshot)]

    def note_written(self, blocks: Sequence[Any], start: int, stop: int) -> None:
        for index in range(start // self._block_size, -(-stop // self._block_size)):
            is_whole = (index + 1) * self._block_size <= stop
            self._written[blocks[index].block_id] = blocks[index].content_hash if is_whole else None

    def forget(self, seq_id: int) -> None:
        """Its snapshots stay."""
        self._wanted.pop(seq_id, None)
        self._latest.pop(seq_id, None)

    def _prefix(self, blocks: Sequence[Any], length: int) -> int:
        return int(blocks[length // self._block_size - 1].content_hash)
