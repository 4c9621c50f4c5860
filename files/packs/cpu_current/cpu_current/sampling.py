"""From logits to tokens. `rows` gives, for each row of logits, its request's row in the runner's tables."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor


def _generator(*parts: int) -> torch.Generator:
    """PyTorch reads only 32 bits of a seed, so they must depend on every part."""
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big"))


def sample(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    divide: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The best token after Gumbel noise, which a request's seed and position decide."""
    chosen = logits.argmax(-1)
    for index, row in enumerate(rows[: len(logits)].tolist()):
        temperature = float(temperatures[row]) if row >= 0 else 0
        if temperature:
            generator = _generator(int(seeds[row]), int(positions[index]), is_drafting)
            waits = torch.empty(logits.shape[1], dtype=torch.float64).exponential_(generator=generator)
            chosen[index] = (logits[index].double() / (temperature if divide else 1) - waits.log()).argmax()
    return chosen


def bias(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    biased_counts: Tensor,
    biased: Tensor,
    biases: Tensor,
    least_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stops: Tensor,
    look_for_dead_ends: bool,
) -> None:
    """Applies allowed_token_ids, logit_bias and min_tokens."""
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist()):
        if allowed_counts[row]:
            excluded = torch.ones_like(scores, dtype=torch.bool)
            excluded[allowed[row, : allowed_counts[row]]] = False
            scores[excluded] = -torch.inf
        scores.index_add_(0, biased[row, : biased_counts[row]], biases[row, : biased_counts[row]])
        if position + 1 < least_lengths[row]:
            unstoppable = scores.index_fill(0, stops[row, : stop_counts[row]].long(), -torch.inf)
            if not (look_for_dead_ends and may_stop_early[row] and unstoppable.isneginf().all()):
                scores.copy_(unstoppable)


OPS = {"gumbel_sample_cpu": sample, "apply_logit_bias_cpu": bias}
