"""Fills the model from a checkpoint. Each tensor must have a place of its shape, and each place a tensor."""

from __future__ import annotations

import re
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

_UNUSED = re.compile(r"(model\.)?(visual|mtp)\.|.*\.rotary_emb\.inv_freq$")
_QUANTISED = re.compile(r".*[._](qweight|qzeros|g_idx|scales|scale|scale_inv|packed|absmax|quant_map|SCB)$")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)$")
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Place(NamedTuple):
    """Where one tensor of the checkpoint goes."""

    shape: tuple[int, ...]  # in the checkpoint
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
    return Place(tuple(target.shape), target, lambda tensor: tensor)


def split(target: Tensor, dim: int = 0) -> Place:
    shape = list(target.shape)
    shape[dim] *= get_tensor_model_parallel_world_size()
    return Place(tuple(shape), target, lambda tensor: share(tensor, dim))


def under(prefix: str, places: Mapping[str, Place]) -> dict[str, Place]:
    return {f"{prefix}.{name}": place for name, place in places.items()}


def load(places: Mapping[str, Place], checkpoint: Iterable[tuple[str, Tensor]], optional: Iterable[str]) -> set[str]:
    """Returns the `optional` names that the checkpoint lacks."""
    missing = set(places)
    for name, tensor in _text_tensors(checkpoint):
        if name not in places:
            raise _mismatch(f"has {name}, for which its config.json leaves no place")
        shape, target, pick = places[name]
        if tuple(tensor.shape) != shape:
            raise _mismatch(f"has {name} as {list(tensor.shape)}, and its config.json implies {list(shape)}")
        target.copy_(pick(tensor).to(target.device).reshape(target.shape))
        missing.discard(name)
    if lacking := sorted(missing.difference(optional)):
        raise _mismatch(f"lacks {lacking[0]}" + (f" and {len(lacking) - 1} more tensors" if lacking[1:] else ""))
    return missing


def _text_tensors(checkpoint: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Under the names of the text-only layout, with the experts one by one."""
    for name, tensor in checkpoint:
        if _UNUSED.match(name):
            continue
        if tensor.dtype not in _FLOATS or _QUANTISED.match(name):
            raise ValueError(
                f"This checkpoint is quantised: it has {name}, of {tensor.dtype}, which qwen3_5 cannot load. "
                "Use the checkpoint in bfloat16 or float16."
            )
        name = name.replace("language_model.", "")
        fused = _FUSED_EXPERTS.match(name)
        if fused is None or tensor.dim() != 3:
            yield name, tensor
            continue
        parts = ("gate_proj", "up_proj") if fused[2] == "gate_up_proj" else ("down_proj",)
        for number, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts))):
                yield f"{fused[1]}.{number}.{part}.weight", weight


def _mismatch(problem: str) -> ValueError:
    return ValueError(f"The checkpoint {problem}. Check that the model's folder holds all files of one model.")
