"""Chooses a backend and switches between V1 and V2 by length. The last lines of `vllm/_custom_ops.py` call this."""

from __future__ import annotations

import importlib
import logging
import os
from typing import Any, Callable

import torch
from torch import Tensor

from . import record, triton_guard
from .calls import PARTITION, Call

BACKEND = "FLEETOPS_PAGED_ATTENTION_V2_BACKEND"
THRESHOLD = "FLEETOPS_PAGED_ATTENTION_V2_THRESHOLD"
BACKENDS = ("compiled", "triton", "torch")

# Places among the arguments that both versions share, which start at `query`.
_HEADS, _MAX_SEQ_LEN, _FORK_V1_END = 3, 8, 10

Op = Callable[..., None]


def chosen_threshold() -> int:
    setting = os.environ.get(THRESHOLD, "8192")
    if not setting.strip().isdecimal():
        raise ImportError(f"{THRESHOLD} is {setting!r}; expected the longest context for V1 in tokens, such as 8192.")
    return int(setting)


def chosen_backend(namespace: dict[str, Any]) -> str:
    """The default follows from the packs that are deployed, never from something that failed."""
    compiled = "paged_attention_v2" in namespace.get("HOT_PATH_RECORD", {}).get("ops", ())
    name = os.environ.get(BACKEND, "compiled" if compiled else "torch")
    if name not in BACKENDS:
        raise ImportError(f"{BACKEND} is {name!r}; expected one of {', '.join(BACKENDS)}.")
    if name == "compiled" and not compiled:
        raise ImportError(
            f"{BACKEND} is 'compiled', but hot_path has not bound that kernel. List hot_path earlier in vllm_packs, "
            "with paged_attention_v2 among FLEETOPS_HOT_PATH_OPS, or choose the backend 'torch'."
        )
    return name


def python_backend(name: str) -> Op:
    """Returns the backend `torch` or `triton`, with the signature of vLLM's op."""
    if name == "triton":
        triton_guard.refuse_unsafe_stack()
    try:
        attend = importlib.import_module(f".{name}_backend", __package__).attend
    except ImportError as error:
        raise ImportError(f"{BACKEND} is {name!r}, which does not load: {error}. Choose another backend.") from error

    def op(*args: Any) -> None:
        call = Call(*args)
        call.validate()
        if call.out.numel():
            attend(call)

    return op


def switch(v1: Op, v2: Op, threshold: int) -> tuple[Op, Op]:
    """Returns both ops. Whichever is called, V2 runs exactly when the longest context is over the threshold."""

    def paged_attention_v1(out: Tensor, *shared: Any) -> None:
        record.note(shared[_MAX_SEQ_LEN])
        if shared[_MAX_SEQ_LEN] <= threshold:
            return v1(out, *shared)
        seqs, heads, head_size = out.shape
        partitions = -(-shared[_MAX_SEQ_LEN] // PARTITION)
        exp_sum = out.new_empty((seqs, heads, partitions), dtype=torch.float32)
        return v2(out, exp_sum, torch.empty_like(exp_sum), out.new_empty((seqs, heads, partitions, head_size)), *shared)

    def paged_attention_v2(out: Tensor, exp_sum: Tensor, max_logits: Tensor, tmp_out: Tensor, *shared: Any) -> None:
        record.note(shared[_MAX_SEQ_LEN])
        if shared[_MAX_SEQ_LEN] > threshold:
            return v2(out, exp_sum, max_logits, tmp_out, *shared)
        if isinstance(shared[_HEADS], Tensor):  # the CoreX fork, whose V1 ends after the slopes
            Call(out, exp_sum, max_logits, tmp_out, *shared).refuse_extensions()
            return v1(out, *shared[:_FORK_V1_END])
        return v1(out, *shared)

    for op in paged_attention_v1, paged_attention_v2:
        vars(op)["is_attention_switch"] = True  # so that hot_path does not report its own two as replaced
    return paged_attention_v1, paged_attention_v2


def bind(namespace: dict[str, Any]) -> None:
    backend, threshold = chosen_backend(namespace), chosen_threshold()
    v2 = namespace["paged_attention_v2"] if backend == "compiled" else python_backend(backend)
    switched = switch(namespace["paged_attention_v1"], v2, threshold)
    namespace["paged_attention_v1"], namespace["paged_attention_v2"] = switched
    logging.getLogger(__name__).info("paged_attention_v2: the %s backend, above %d tokens", backend, threshold)
    record.begin(backend, threshold)
