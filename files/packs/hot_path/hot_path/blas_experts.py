"""Routed experts for many tokens, through the matrix products of the vendor's BLAS.

A batched product gives every expert the same number of rows, its capacity. Experts with fewer tokens are padded, and
each expert with more gets a product of its own for the rest.
"""

from __future__ import annotations

import torch
from torch import Tensor

from . import ops

OWN_PRODUCT_ROWS = 1024  # a product of its own costs an expert about as much time as this many rows


def capacity_for(counts: list[int]) -> int:
    """The cheapest capacity among those that keep the padding, and so the memory, in proportion to the tokens."""
    experts, pairs, beyond = len(counts), sum(counts), 0
    most = 3 * pairs // (2 * experts) + 16
    best = pairs + OWN_PRODUCT_ROWS * (experts - counts.count(0)), 0
    for larger, count in enumerate(sorted(counts, reverse=True)):
        if pairs + larger * OWN_PRODUCT_ROWS >= best[0]:
            break
        if count <= most:
            best = min(best, (experts * count + beyond + larger * (OWN_PRODUCT_ROWS - count), count))
        beyond += count
    return best[1]


def _multiply(rows: Tensor, weights: Tensor, out: Tensor, capacity: int, rests: dict[int, slice]) -> None:
    if capacity:
        batch, target = (t[: len(weights) * capacity].unflatten(0, (-1, capacity)) for t in (rows, out))
        torch.bmm(batch, weights.transpose(1, 2), out=target)
    for expert, rest in rests.items():
        torch.mm(rows[rest], weights[expert].T, out=out[rest])


def results_of_pairs(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns rows of results, and the row of each entry of `ids`."""
    experts, __, size = down.shape
    chosen, pairs = ids.flatten().sort()
    numbers = torch.arange(max(len(pairs), experts + 1), dtype=torch.int32, device=x.device)
    starts = torch.searchsorted(chosen, numbers[: experts + 1])
    ranks = (numbers[: len(pairs)] - starts.index_select(0, chosen.clamp(0, experts))).long()
    tokens = pairs // ids.shape[1]
    bounds = starts.tolist()  # from here to the first product the GPU waits, so all that can be done earlier is
    if bounds[0] != 0 or bounds[-1] != len(pairs):
        raise RuntimeError("hot_path routed_experts: ids names an expert that does not exist")
    counts = [stop - start for start, stop in zip(bounds, bounds[1:])]
    capacity = capacity_for(counts)

    total, rests = experts * capacity, {}
    for expert, count in enumerate(counts):
        if count > capacity:
            rests[expert] = slice(total, total + count - capacity)
            total += count - capacity
    places = ranks.add(chosen, alpha=capacity)
    if rests:
        late = ranks >= capacity
        places = torch.where(late, late.cumsum(0) + (experts * capacity - 1), places)
    rows = x.index_select(0, pairs.new_zeros(total).scatter_(0, places, tokens))

    both, inner = x.new_empty((total, 2 * size)), x.new_empty((total, size))
    _multiply(rows, gate_up.detach(), both, capacity, rests)
    ops.activate(inner, both)
    _multiply(inner, down.detach(), rows, capacity, rests)
    return rows, torch.empty_like(places).scatter_(0, pairs, places)
