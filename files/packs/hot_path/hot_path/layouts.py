"""All that matters about a tensor except its address and values, and the checks that ops make on it."""

from __future__ import annotations

import math
from typing import Sequence, Tuple

import torch

Layout = Tuple[Sequence[int], Sequence[int], torch.dtype, torch.device]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # in the order of Dtype in csrc/abi.h
# vLLM lacks these.
MODEL_OPS = ("project", "route_experts", "routed_experts", "delta_rule_decode", "delta_rule_prefill")


def layout(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class UnsupportedArgument(ValueError):
    def __init__(self, op: str, found: str, expected: str) -> None:
        advice = "To keep vLLM's own version of this op, leave it out of FLEETOPS_HOT_PATH_OPS."
        if op in MODEL_OPS:
            advice = "vLLM has no other version of this op: check the model's config.json, and its dtype."
        super().__init__(f"hot_path {op}: {found}; expected {expected}. {advice}")
        self._parts = op, found, expected

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return type(self), self._parts  # vLLM pickles a worker's exceptions


class Argument:
    """A named tensor argument of an op. Each check raises, or returns the argument."""

    def __init__(self, op: str, name: str, described: Layout) -> None:
        self.op, self.name = op, name
        shape, self.strides, self.dtype, self.device = described
        self.shape = tuple(shape)

    def need(self, condition: bool, expected: str) -> Argument:
        if not condition:
            found = f"{self.name} is {self.dtype} {list(self.shape)} with strides {list(self.strides)} on {self.device}"
            raise UnsupportedArgument(self.op, found, expected)
        return self

    def leading(self, device_type: str) -> Argument:
        """Checks the argument that gives the others their device and dtype."""
        self.need(self.device.type == device_type, f"a {device_type} tensor, which the kernels were built for")
        self.need(self.dtype in FLOATS, "float32, float16 or bfloat16")
        return self.need(len(self.shape) > 0 and self.shape[-1] > 0, "a last dimension that is not empty")

    def beside(self, name: str, described: Layout, dtype: torch.dtype | None = None) -> Argument:
        """Returns another argument, which is on this one's device and has its dtype unless one is given."""
        other, dtype = Argument(self.op, name, described), dtype or self.dtype
        return other.need(other.device == self.device and other.dtype == dtype, f"{dtype} on {self.device}")

    def shaped(self, *shape: int | None) -> Argument:
        """None stands for any size."""
        fits = len(shape) == len(self.shape) and all(want in (None, size) for want, size in zip(shape, self.shape))
        return self.need(fits, f"the shape [{', '.join('any' if size is None else str(size) for size in shape)}]")

    def dense(self, first: int = 0) -> Argument:
        """Checks that the dimensions from `first` on are contiguous."""
        first %= max(1, len(self.shape))
        fits = 0 in self.shape or math.prod(self.shape[first:]) == 1 or self.step(first, len(self.shape)) == 1
        return self.need(fits, f"contiguous elements from dimension {first} on")

    def step(self, first: int, end: int) -> int | None:
        """Returns the one stride that walks the dimensions [first, end) as if flattened, if there is one."""
        moving = [(size, stride) for size, stride in zip(self.shape[first:end], self.strides[first:end]) if size > 1]
        if any(outer != size * stride for (__, outer), (size, stride) in zip(moving, moving[1:])):
            return None
        return moving[-1][1] if moving else 0

    def stride_over(self, end: int) -> int:
        """Returns the stride of the first `end` dimensions, flattened."""
        step = self.step(0, end)
        self.need(step is not None, f"evenly spaced rows over the first {end} dimensions")
        return step or 0
