"""Which rows of a prefill step belong to which sequence, and where each sequence keeps its state."""

from __future__ import annotations

from typing import Iterable, NamedTuple

import torch

CHUNK = 16  # kChunk in csrc/abi.h
NO_SLOT = -1


class Span(NamedTuple):
    """The rows [start, start + length) are consecutive tokens of one sequence."""

    start: int
    length: int
    source: int  # the slot with the state before these tokens; NO_SLOT starts from zeros
    target: int  # the slot that gets the state after them, which may be `source`; NO_SLOT keeps nothing


class Spans:
    """The spans of one call. Making it copies a table to the device, so make it once a step, for all layers.

    The spans run side by side: none may write a slot that another reads or writes. To keep the state in the middle of
    a prompt, cut the prompt there and make two calls.
    """

    def __init__(self, spans: Iterable[tuple[int, int, int, int]], device: torch.device | str) -> None:
        self.spans = [Span(*span) for span in spans]
        self.rows = self.chunks = 0
        table = []
        for span in sorted(self.spans):
            if span.start < self.rows or span.length < 1 or min(span.source, span.target) < NO_SLOT:
                raise ValueError(f"hot_path: found {span}; expected rows of its own, at least one, and slots from -1.")
            table.append((*span, self.chunks))
            self.rows = span.start + span.length
            self.chunks += -(-span.length // CHUNK)
        self._refuse_shared_targets()
        self.slots = 1 + max((max(span.source, span.target) for span in self.spans), default=NO_SLOT)
        self.table = torch.tensor(table, dtype=torch.int32, device=device).view(-1, 5)

    def _refuse_shared_targets(self) -> None:
        writers = {span.target: span for span in self.spans if span.target != NO_SLOT}
        for span in self.spans:
            for slot in span.source, span.target:
                if writers.get(slot, span) is not span:
                    raise ValueError(
                        f"hot_path: {writers[slot]} writes the slot {slot}, which {span} uses. Put them in two calls."
                    )
