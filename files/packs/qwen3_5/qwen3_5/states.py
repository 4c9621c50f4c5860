"""One rank's pool of delta-rule states, and what the current step does with it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.hot_path.delta_rule import Pool
from vllm.hot_path.spans import NO_SLOT, Span, Spans
from vllm.logger import init_logger

from .steps import OPTION, Clear, Copy, Move, Park, Segment, Slots, Step

logger = init_logger(__name__)

_ALIGNMENT = 64  # floats, for the start of a slot
_GRAPH_BATCH_STEP = 8  # vLLM pads a batch of decodes to a multiple of this at most


class Round(NamedTuple):
    """One call of the prefill kernel, with at most one segment of each sequence."""

    spans: Spans
    saves: list[Copy]  # made after it


class States:
    def __init__(
        self, layers: int, conv: tuple[int, ...], recurrent: tuple[int, ...], slots: Slots, device: torch.device
    ) -> None:
        """`conv` and `recurrent` are the shapes of one sequence's state in one layer."""
        middle, end = math.prod(recurrent), math.prod(recurrent) + math.prod(conv)
        self._memory = _allocate(layers, slots, end + -end % _ALIGNMENT, device)
        self.pools = [
            Pool(layer[:, middle:end].unflatten(1, conv), layer[:, :middle].unflatten(1, recurrent))
            for layer in self._memory
        ]
        self._parked: dict[int, Tensor] = {}
        self._step: Step | None = None
        self._rounds: list[Round] = []
        # CUDA graphs read this tensor, so it is updated in place.
        rows = len(slots.running) + _GRAPH_BATCH_STEP
        self.decoding = torch.full((rows,), NO_SLOT, dtype=torch.int32, device=device)

    def begin(self, step: Step) -> None:
        for move in step.moves:
            self._make(move)
        if self._step is None or step.decoding != self._step.decoding:
            padding = [NO_SLOT] * (len(self.decoding) - len(step.decoding))
            self.decoding.copy_(torch.tensor(step.decoding + padding, dtype=torch.int32))
        self._step, self._rounds = step, _rounds(step.segments, self._memory.device)

    def rounds(self, prompt_tokens: int) -> list[Round]:
        """For a batch that starts with this many tokens of prompts."""
        if self._step is None:  # vLLM is measuring memory, or capturing a graph
            spans = [Span(0, prompt_tokens, NO_SLOT, NO_SLOT)]
            return [Round(Spans(spans, self._memory.device), [])] if prompt_tokens else []
        if (planned := sum(segment.tokens for segment in self._step.segments)) != prompt_tokens:
            raise RuntimeError(
                f"The model runner made a batch of {prompt_tokens} prompt tokens, and the scheduler planned {planned}. "
                "qwen3_5 does not suit this vLLM: remove the packs that change its model runner."
            )
        return self._rounds

    def save(self, layer: int, saves: list[Copy]) -> None:
        for source, target in saves:
            self._memory[layer, target].copy_(self._memory[layer, source])

    def _make(self, move: Move) -> None:
        if isinstance(move, Clear):
            self._memory[:, move.slot].zero_()
        elif isinstance(move, Copy):
            self._memory[:, move.target].copy_(self._memory[:, move.source])
        elif isinstance(move, Park):
            self._parked[move.seq_id] = self._memory[:, move.slot].to("cpu", copy=True)
        else:
            state = self._parked.pop(move.seq_id)
            if move.slot is not None:
                self._memory[:, move.slot].copy_(state)


def _allocate(layers: int, slots: Slots, floats: int, device: torch.device) -> Tensor:
    mebibytes = layers * floats * 4 / 2**20
    described = (
        f"{mebibytes * slots.snapshots.stop / 1024:.2f} GiB: {mebibytes:.1f} MiB for each of "
        f"{len(slots.running)} sequences and {len(slots.snapshots)} snapshots"
    )
    logger.info("Delta-rule states take %s", described)
    try:
        return torch.zeros((layers, slots.snapshots.stop, floats), dtype=torch.float32, device=device)
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(f"No room for delta-rule states of {described}. Lower --max-num-seqs or {OPTION}.") from error


def _rounds(segments: list[Segment], device: torch.device) -> list[Round]:
    spans: dict[int, list[Span]] = defaultdict(list)
    saves: dict[int, tuple[int, Copy]] = {}  # by target: of two segments that were given one slot, the later has it
    cuts: Counter[int] = Counter()
    start = 0
    for tokens, slot, snapshot in segments:
        spans[cuts[slot]].append(Span(start, tokens, slot, slot))
        if snapshot is not None:
            saves[snapshot] = cuts[slot], Copy(slot, snapshot)
        cuts[slot] += 1
        start += tokens
    return [
        Round(Spans(spans[number], device), [save for after, save in saves.values() if after == number])
        for number in range(len(spans))
    ]
