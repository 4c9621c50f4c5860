"""The routed experts of Qwen3.6-35B-A3B, against a PyTorch loop and against PyTorch's grouped products."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu_timing import cold_microseconds, copy_bandwidth, eager_microseconds, random, row

EXPERTS, CHOSEN, HIDDEN, SIZE = 256, 8, 2048, 512


def activate(both: Tensor) -> Tensor:
    return functional.silu(both[..., :SIZE]) * both[..., SIZE:]


def loop(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, experts: list[int]) -> Tensor:
    """For one token. It is told the experts on the host, which spares it the wait that a server would have."""
    out = torch.zeros_like(x)
    for expert, weight in zip(experts, weights[0]):
        out.addcmul_(functional.linear(activate(functional.linear(x, gate_up[expert])), down[expert]), weight)
    return out


def sort(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The experts in order, the pair of each, and where each expert's pairs end."""
    chosen, pairs = ids.flatten().sort()
    return chosen, pairs, torch.searchsorted(chosen, torch.arange(EXPERTS, device="cuda"), right=True, out_int32=True)


def add_up(results: Tensor, places: Tensor, pairs: Tensor, weights: Tensor) -> Tensor:
    by_token = results.index_select(0, torch.empty_like(places).scatter_(0, pairs, places))
    return torch.bmm(weights[:, None].to(results.dtype), by_token.view(-1, CHOSEN, HIDDEN))[:, 0]


def two_products(rows: Tensor, inner: Tensor | None, gate_up: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    both = torch._grouped_mm(rows, gate_up.transpose(1, 2), ends)
    return torch._grouped_mm(activate(both) if inner is None else inner, down.transpose(1, 2), ends)


def grouped(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    __, pairs, ends = sort(ids)
    results = two_products(x.index_select(0, pairs // CHOSEN), None, gate_up, down, ends)
    return add_up(results, torch.arange(len(pairs), device="cuda"), pairs, weights)


def padded(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    chosen, pairs, ends = sort(ids)
    starts = functional.pad(ends, (1, 0))
    capacity = int(starts.diff().max())
    places = torch.arange(len(pairs), device="cuda") - starts[chosen] + chosen * capacity
    rows = x.index_select(0, pairs.new_zeros(EXPERTS * capacity).scatter_(0, places, pairs // CHOSEN))
    results = activate(rows.view(EXPERTS, capacity, HIDDEN) @ gate_up.transpose(1, 2)) @ down.transpose(1, 2)
    return add_up(results.flatten(0, 1), places, pairs, weights)


def report(kernels: Any, rounds: int) -> None:
    matrices = random(EXPERTS, 2 * SIZE, HIDDEN) * HIDDEN**-0.5, random(EXPERTS, HIDDEN, SIZE) * SIZE**-0.5
    bandwidth, call = copy_bandwidth(rounds), functools.partial

    print("\nExperts while decoding. The share of the copy bandwidth counts each chosen expert's weights once.\n")
    row("tokens", "ours", "of copy bandwidth", "loop", "loop / ours", "ours with Python", "loop with Python", "ratio")
    for tokens in 1, 4, 16, 64:
        x, (weights, ids) = random(tokens, HIDDEN), kernels.experts.route(random(tokens, EXPERTS), CHOSEN)
        calls = {"ours": call(kernels.experts.apply, x, *matrices, weights, ids)}
        if tokens == 1:
            calls["loop"] = call(loop, x, *matrices, weights.half(), ids[0].tolist())
        cold, wall = cold_microseconds(calls, rounds // 4 + 1), eager_microseconds(calls, rounds // 10 + 1)
        share = len(ids.unique()) * 6 * HIDDEN * SIZE / cold["ours"] / bandwidth
        versus = [(t["loop"], t["loop"] / t["ours"]) if tokens == 1 else ("-", "-") for t in (cold, wall)]
        row(tokens, cold["ours"], f"{share:.0%}", *versus[0], wall["ours"], *versus[1])

    print("\nExperts in a prefill, in wall time. _grouped_mm is given bfloat16, the type that it has a kernel for.\n")
    row("tokens", "ours", "_grouped_mm", "padded bmm", "the better / ours", "_grouped_mm's two products alone")
    brain = [matrix.bfloat16() for matrix in matrices]
    for tokens in 512, 4096, 8192:
        x, (weights, ids) = random(tokens, HIDDEN), kernels.experts.route(random(tokens, EXPERTS), CHOSEN)
        rows = (random(tokens * CHOSEN, width).bfloat16() for width in (HIDDEN, SIZE))
        calls = {
            "ours": call(kernels.experts.apply, x, *matrices, weights, ids),
            "grouped": call(grouped, x.bfloat16(), *brain, weights, ids),
            "padded": call(padded, x, *matrices, weights, ids),
            "alone": call(two_products, *rows, *brain, sort(ids)[2]),
        }
        for name in "grouped", "padded":
            torch.testing.assert_close(calls[name]().half(), calls["ours"](), rtol=0.02, atol=0.02)
        ours, *theirs, alone = eager_microseconds(calls, rounds // 10 + 1, calls=10).values()
        row(tokens, ours, *theirs, f"{min(theirs) / ours:.2f}", alone)
