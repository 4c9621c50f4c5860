"""The ops that vLLM's CPU model runner expects to be compiled, in plain PyTorch."""

from __future__ import annotations

import torch

from . import attention, batch, sampling


def _nothing(*arguments: object) -> None:
    """Memory is not bound to a NUMA node."""


def _gelu_new(out: torch.Tensor, values: torch.Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(values, approximate="tanh"))


OPS = {"init_cpu_memory_env": _nothing, "gelu_new": _gelu_new, **attention.OPS, **batch.OPS, **sampling.OPS}


def bind() -> None:
    for name, op in OPS.items():
        setattr(torch.ops._C, name, op)
