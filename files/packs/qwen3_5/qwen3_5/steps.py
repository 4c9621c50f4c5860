"""What the scheduler tells every rank about the delta-rule states and the pictures, for one step of the engine.

A state lives in a slot of a pool. The scheduler alone knows whose it is, so the ranks cannot disagree.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Union

OPTION = "FLEETOPS_QWEN3_5_SNAPSHOTS"
DEFAULT_SNAPSHOTS = 32


class Slots(NamedTuple):
    running: range
    snapshots: range


def snapshot_count() -> int:
    setting = os.environ.get(OPTION, str(DEFAULT_SNAPSHOTS))
    if not setting.isdecimal():
        raise ValueError(f"{OPTION} is {setting!r}; expected a whole number, 0 or more. Correct it in vllm_env.")
    return int(setting)


def slots_for(scheduler_config: Any, cache_config: Any) -> Slots:
    running, snapshots = scheduler_config.max_num_seqs, snapshot_count() if cache_config.enable_prefix_caching else 0
    return Slots(range(running), range(running, running + snapshots))


class Clear(NamedTuple):
    slot: int


class Copy(NamedTuple):
    source: int
    target: int


class Park(NamedTuple):
    """Moves the state of a sequence that is swapped out to the host's memory."""

    slot: int
    seq_id: int


class Unpark(NamedTuple):
    seq_id: int
    slot: int | None  # None for a sequence that ended while it was parked


Move = Union[Clear, Copy, Park, Unpark]


class Segment(NamedTuple):
    """Consecutive prompt tokens of one sequence."""

    tokens: int
    slot: int
    snapshot: int | None = None  # gets the state after the last of them


class Picture(NamedTuple):
    rows: int  # of tokens
    columns: int
    digest: bytes
    pixels: bytes  # red, green and blue, row by row. Empty in a view of a picture that the ranks hold.

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class View(NamedTuple):
    """Consecutive tokens of one picture."""

    picture: Picture
    at: int  # in the batch
    first: int  # in the picture
    tokens: int

    @property
    def is_unfinished(self) -> bool:
        return self.first + self.tokens < self.picture.tokens


class Sights(NamedTuple):
    shifts: list[int]  # for each token of the batch: its rotary time less its index in its sequence
    views: list[View]


class Step(NamedTuple):
    moves: list[Move]  # made in order, before the model runs
    segments: list[Segment]  # cover the batch's prompt tokens, in order
    decoding: list[int]  # a slot for each of the tokens that follow those
    sights: Sights | None = None  # if any of the sequences has pictures
    needs_logits: bool = True  # not if it holds only chunks from the midst of prompts
    may_run_ahead: bool = False  # whether the next step may start before this one's tokens are read
