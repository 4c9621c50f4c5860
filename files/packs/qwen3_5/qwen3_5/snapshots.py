"""Decides which saved states to keep. A state is as large as the KV cache of thousands of tokens, so few fit."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import Iterable


@dataclass
class _Snapshot:
    slot: int
    passing: bool
    restored: bool = False


class Snapshots:
    """Maps the hash of a prefix to the slot with the state after it, and evicts the one that was used least recently.

    A `passing` snapshot is one from the midst of a prompt. A long prompt makes hundreds, so once they hold a quarter
    of the slots they are the first to go.
    """

    def __init__(self, slots: Iterable[int]) -> None:
        self._free = list(slots)
        self._passing_share = max(1, len(self._free) // 4)
        self._kept: OrderedDict[int, _Snapshot] = OrderedDict()

    def __contains__(self, prefix: int) -> bool:
        return prefix in self._kept

    def restore(self, prefix: int) -> int:
        snapshot = self._kept[prefix]
        snapshot.passing, snapshot.restored = False, True
        self._kept.move_to_end(prefix)
        return snapshot.slot

    def add(self, prefix: int, passing: bool = False) -> int | None:
        """The slot to save the state in. None if it is saved already, or if there are no slots at all."""
        if prefix in self._kept:
            self._kept[prefix].passing &= passing
            self._kept.move_to_end(prefix)
            return None
        if not self._free and not self._kept:
            return None
        slot = self._free.pop() if self._free else self._kept.pop(self._victim()).slot
        self._kept[prefix] = _Snapshot(slot, passing)
        return slot

    def withdraw(self, prefix: int) -> None:
        """Drops a snapshot that a later one replaces, unless a request has had a use for it."""
        if prefix in self._kept and not self._kept[prefix].restored:
            self._free.append(self._kept.pop(prefix).slot)

    def _victim(self) -> int:
        passing = [prefix for prefix, snapshot in self._kept.items() if snapshot.passing]
        return passing[0] if len(passing) >= self._passing_share else next(iter(self._kept))
