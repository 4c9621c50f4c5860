"""Gives a request with a seed the same random numbers, whatever else is in its batch."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor


def with_own_draws(multinomial: Any) -> Any:
    """vLLM lets a chunk from the midst of a prompt draw for the next request's row, and all draw for the largest n."""

    @functools.wraps(multinomial)
    def draw(probs: Tensor, num_samples: int, seq_groups: list[Any] | None = None) -> Any:
        sampling = seq_groups and [group for group in seq_groups if group.do_sample]
        if not sampling or (num_samples == 1 and all(group.generator for group in sampling)):
            return multinomial(probs, num_samples, sampling)
        tokens = torch.zeros(len(probs), num_samples, dtype=torch.long, device=probs.device)
        start = 0
        for group in sampling:
            stop, count = start + len(group.seq_ids), group.sampling_params.n if group.is_prompt else 1
            if group.generator:  # else it has ended since it was scheduled, and vLLM would assert
                tokens[start:stop, :count] = multinomial(probs[start:stop], count, [group])
            start = stop
        return tokens

    return draw
