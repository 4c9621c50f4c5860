"""Fills the model from a checkpoint: each rank takes its share of each tensor."""

from __future__ import annotations

from typing import Callable, Iterable, Mapping, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

from .checkpoint import Checklist


class Place(NamedTuple):
    """Where one tensor of the checkpoint goes."""

    target: Tensor
    pick: Callable[[Tensor], Tensor]  # this rank's part of it, arranged like the target


def parameter(*shape: int, dtype: torch.dtype | None = None) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


def aligned(rows: int) -> int:
    """BLAS libraries have their fast products only for multiples of 8."""
    return rows + -rows % 8


def per_rank(size: int) -> int:
    return size // int(get_tensor_model_parallel_world_size())


def share(tensor: Tensor, dim: int = 0) -> Tensor:
    """This rank's part. If there are fewer parts than ranks, as with KV heads, neighbours hold the same one."""
    size, ranks = tensor.shape[dim], get_tensor_model_parallel_world_size()
    return tensor.narrow(dim, get_tensor_model_parallel_rank() * size // ranks, max(1, size // ranks))


def whole(target: Tensor) -> Place:
    return Place(target, lambda tensor: tensor)


def split(target: Tensor, dim: int = 0) -> Place:
    return Place(target, lambda tensor: share(tensor, dim))


def under(prefix: str, places: Mapping[str, Place]) -> dict[str, Place]:
    return {f"{prefix}.{name}": place for name, place in places.items()}


def load(places: Mapping[str, Place], checkpoint: Iterable[tuple[str, Tensor]], checklist: Checklist) -> None:
    for name, tensor in checkpoint:
        for part in checklist.tick(name, tensor.shape, str(tensor.dtype)):
            target, pick = places[part.name]
            target.copy_(pick(tensor[part.where]).to(target.device).reshape(target.shape))
    checklist.require_complete()
