"""Keeps Triton away from CoreX: one Triton kernel hangs a BI-V100 for good."""

from __future__ import annotations

import functools
import importlib.metadata
import os

import torch

_ADVICE = "Set FLEETOPS_PAGED_ATTENTION_V2_BACKEND to compiled or torch."


def refuse_unsafe_stack() -> None:
    """Judges without touching a GPU, so that it can run while vLLM is imported, and so in rehearsal."""
    versions = [torch.__version__, *(found.version for found in importlib.metadata.distributions(name="torch"))]
    folders = os.path.realpath(torch.__file__).lower().split(os.sep)
    if any("corex" in version for version in versions) or any(folder.startswith("corex") for folder in folders):
        raise ImportError(f"This torch is CoreX's ({torch.__file__}), and Triton hangs its GPUs. {_ADVICE}")
    if torch.version.cuda is None:
        raise ImportError(
            f"The Triton backend needs an NVIDIA GPU, but torch {torch.__version__} has no CUDA. {_ADVICE}"
        )


@functools.lru_cache(maxsize=None)
def refuse_unsafe_device(device: torch.device) -> None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if not name.startswith(("NVIDIA", "Tesla", "Quadro", "GeForce")):
        raise RuntimeError(f"The Triton backend runs only on NVIDIA GPUs, but {device} is {name!r}. {_ADVICE}")
