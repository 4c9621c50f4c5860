"""A linear layer for a few tokens, which starts sooner than a product of the BLAS."""

from __future__ import annotations

import torch
from torch import Tensor

from . import library, plans, record
from .layouts import FLOATS, Argument, Layout, layout
from .library import entry, executor, failure

MAX_TOKENS = 4  # kMaxProjected in csrc/abi.h

kernel = entry("project", 5)


def takes(x: Tensor) -> bool:
    """Whether these rows are few enough for the kernel, and FLEETOPS_HOT_PATH_OPS has it."""
    return x.shape[0] <= MAX_TOKENS and record.has("project")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As PyTorch's, for `x` of [tokens, depth]. The kernel queued just before must not write `weight`."""
    if bias is not None or not takes(x):
        return torch.nn.functional.linear(x, weight, bias)
    out = x.new_empty((x.shape[0], weight.shape[0]))
    project(out, x, weight)
    return out


@plans.cached
def plan(out: Layout, x: Layout, weight: Layout) -> plans.Plan:
    rows = Argument("project", "x", x).leading(library.DEVICE).shaped(None, None).dense(-1)
    tokens, depth = rows.need(rows.shape[0] <= MAX_TOKENS, f"at most {MAX_TOKENS} tokens").shape
    width = rows.beside("weight", weight).shaped(None, depth).dense().shape[0]
    result = rows.beside("out", out).shaped(tokens, width).dense(-1)
    return plans.pack(rows.device, FLOATS.index(rows.dtype), tokens, width, depth, result.strides[0], rows.strides[0])


def project(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """`linear` by the kernel, into a tensor that exists."""
    record.note("project")
    packed, device = plan(layout(out), layout(x), layout(weight))
    if error := kernel(packed, out.data_ptr(), x.data_ptr(), weight.data_ptr(), executor(device)):
        raise failure("project", error)
