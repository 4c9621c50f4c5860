"""A mixture of experts: choosing each token's experts, and applying them."""

from __future__ import annotations

import torch
from torch import Tensor

from . import reference


def route(logits: Tensor, k: int, shared: bool = False) -> tuple[Tensor, Tensor]:
    """Returns float32 weights and int32 ids, each [tokens, k]: the k largest logits, and the softmax of those.

    With `shared`, the last column of `logits` is the gate of a shared expert, which is stored as the last expert. Both
    results then get one more column, for that expert and the sigmoid of its gate. A CUDA graph can capture it.
    """
    weights = logits.new_empty((len(logits), k + shared), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    reference.route_experts(weights, ids, logits, shared)
    return weights, ids


def apply(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Returns, for each row of `x`, the weighted sum of its experts' down(silu(gate(x)) * up(x)).

        x        [tokens, hidden]
        gate_up  [experts, 2 * size, hidden], contiguous: an expert's gate rows, then its up rows
        down     [experts, hidden, size], contiguous

    A tensor-parallel rank passes its share of `size`, and the caller adds up the ranks' results. A CUDA graph can
    capture it.
    """
    out = x.new_empty(x.shape)
    reference.routed_experts(out, x, gate_up, down, weights, ids)
    return out
