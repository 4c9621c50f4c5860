"""Compares every bound op with its reference: `python -m vllm.hot_path.self_test`.

The references run on the host and the samples take a few MiB, since a server may hold most of the GPU.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable, Sequence

import torch

from . import binding, library, reference
from .layouts import FLOATS
from .samples import Samples

# Relative to an element plus the mean magnitude of its tensor: a few roundings of the type.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}

_ATTENTION: list[dict[str, Any]] = [
    {"alibi": True},
    {"lengths": (45,)},
    {"lengths": (700,) + (9,) * 19, "heads": 8, "kv_heads": 8, "head_size": 16},
    {"lengths": (1100, 16), "heads": 4, "kv_heads": 1, "head_size": 256, "vendor": True},
]
CASES: dict[str, list[dict[str, Any]]] = {
    "rms_norm": [{}, {"shape": (2, 3, 101), "margin": 1}],
    "fused_add_rms_norm": [{"vendor": True}, {"shape": (3, 101), "margin": 1}],
    "silu_and_mul": [{}, {"shape": (3, 101), "margin": 1}],
    "rotary_embedding": [{}, {"neox": False}, {"head_size": 256}, {"rotary_dim": 20, "neox": False}],
    "reshape_and_cache": [{}, {"margin": 1, "block_size": 8}],
    "topk_softmax": [{}, {"experts": 60, "k": 4}],
    "paged_attention_v1": _ATTENTION,
    "paged_attention_v2": _ATTENTION,
    "copy_blocks": [{}],
    "swap_blocks": [{"direction": "in"}, {"direction": "out"}],
}
# Between them, these take each method that the GPU has: for few and for many tokens, with and without a window
# or splits.
OWN_CASES: dict[str, list[dict[str, Any]]] = {
    "prefill_attention": [
        {"window": 30, "alibi": True, "cached": 21},
        {"tokens": 140, "cached": 150},
        {"tokens": 75, "cached": 131, "heads": 4, "kv_heads": 1, "head_size": 256},
        {"tokens": 5, "cached": 8300, "heads": 2, "kv_heads": 1, "head_size": 16},
    ],
    "project": [{"depth": 101, "margin": 1}, {"tokens": 4, "depth": 4104}, {}],
    "route_experts": [{"experts": 60, "k": 4, "shared": False}, {}],
    "routed_experts": [
        {"hidden": 21, "size": 13},
        {"tokens": 200, "crowd": 1},
        {},
    ],
    "delta_rule_decode": [{"key_size": 7, "value_size": 9}, {"key_size": 128, "value_size": 128}],
    "delta_rule_prefill": [{}, {"key_heads": 1, "heads": 2, "key_size": 128, "value_size": 128}],
}
ALL_CASES = {**CASES, **OWN_CASES}
# These round results on the way to the tensors' type, so even their float32 results are only as exact as that type.
_ROUNDING_ON_THE_WAY = {"prefill_attention": 2, "routed_experts": 3, "delta_rule_decode": 3, "delta_rule_prefill": 3}


def _tolerance(name: str, dtype: torch.dtype, result: torch.dtype) -> float:
    if name in ("reshape_and_cache", "copy_blocks", "swap_blocks") or result not in TOLERANCE:
        return 0.0
    return _ROUNDING_ON_THE_WAY[name] * TOLERANCE[dtype] if name in _ROUNDING_ON_THE_WAY else TOLERANCE[result]


def assert_same(name: str, found: Sequence[Any], expected: Sequence[Any], dtype: torch.dtype | None = None) -> None:
    """Compares two calls' arguments afterwards, with the tensors that they are slices of: a stray write shows too."""
    for index, (ours, theirs) in enumerate(zip(found, expected)):
        if isinstance(ours, (list, tuple)):
            assert_same(name, ours, theirs, dtype)
        elif isinstance(ours, torch.Tensor) and not (name == "paged_attention_v2" and 1 <= index <= 3):  # scratch
            got, want = ((tensor if tensor._base is None else tensor._base).cpu() for tensor in (ours, theirs))
            dtype = dtype or want.dtype  # that of the first tensor
            tolerance = _tolerance(name, dtype, want.dtype)
            typical = float(want.float().nan_to_num(0, 0, 0).abs().mean()) if want.numel() else 0.0
            try:
                torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
            except AssertionError as error:
                raise AssertionError(f"argument {index} differs from the reference: {error}") from None


def compare(op: Callable[..., None], name: str, device: str, dtype: torch.dtype, **options: Any) -> None:
    found, expected = (getattr(Samples(place, dtype), name)(**options) for place in (device, "cpu"))
    op(*found)
    if device != "cpu":
        torch.cuda.synchronize()  # a swap writes to the host in the background
    getattr(reference, name)(*expected)
    assert_same(name, found, expected)


def main() -> int:
    if not hasattr(importlib.import_module("vllm._custom_ops"), "HOT_PATH_RECORD"):
        print(
            "vllm/_custom_ops.py does not bind hot_path. List it after packs that replace that file.", file=sys.stderr
        )
        return 1
    if library.IS_FOR_GPU:
        torch.set_num_threads(1)  # the references are many small ops, and on a busy node threads wait for each other
    names, failures = binding.chosen_ops(), []
    for name in names:
        for dtype in FLOATS:
            for options in ALL_CASES[name]:
                try:
                    compare(binding.FUNCTIONS[name], name, library.DEVICE, dtype, **options)
                except AssertionError as error:
                    failures.append(f"hot_path {name}, {dtype}, {options}: {error}")
    if failures:
        print(
            *failures, f"Leave the failing ops out of {binding.OPTION}, or remove the pack.", sep="\n", file=sys.stderr
        )
        return 1
    print(f"hot_path: {len(names)} ops match their references on {library.DEVICE} ({library.VARIANT})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
