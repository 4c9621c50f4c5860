"""The model's RMS norm, on vLLM's ops."""

from __future__ import annotations

import torch
from torch import Tensor
from vllm import _custom_ops as ops

from .few import Few
from .weights import Place, parameter


class Norm(torch.nn.Module):
    """The checkpoint stores each scale less one."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.scale, self.epsilon = parameter(size), epsilon

    def place(self) -> Place:
        return Place(self.scale, lambda tensor: tensor.float() + 1)

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()  # hot_path takes strides, but the op may be left to the vendor
        out = torch.empty_like(rows)
        ops.rms_norm(out, rows, self.scale, self.epsilon)
        return out

    def add(self, update: Tensor, residual: Tensor) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum's norm in the memory of `update`."""
        ops.fused_add_rms_norm(update, residual, self.scale, self.epsilon)
        return update

    def add_to(self, few: Few) -> None:
        few.add_and_normalise(few.residual, self.scale, self.epsilon)
