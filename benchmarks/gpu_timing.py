"""Times GPU work from a cold L2 cache. Candidates take turns, so that drift in the clocks reaches all alike."""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any, Callable, Mapping

import torch

Candidates = Mapping[str, Callable[[], Any]]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


@functools.lru_cache(maxsize=None)
def _ballast() -> torch.Tensor:
    return torch.randn(2**28, device="cuda")


def cold_microseconds(candidates: Candidates, rounds: int) -> dict[str, float]:
    """The median time between two events around one call, without the host's share.

    Reading 1 GiB first evicts the cache and leaves no lines to write back. Before that the GPU spins while the host
    queues the call. A round in which it started too early is repeated with a longer spin.
    """
    times: dict[str, list[float]] = {name: [] for name in candidates}
    spins = dict.fromkeys(candidates, 2**19)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for run in candidates.values():
        run()
    for _ in range(rounds):
        for name, run in candidates.items():
            while True:
                torch.cuda._sleep(spins[name])
                _ballast().sum()
                start.record()
                run()
                end.record()
                queued_in_time = not start.query()
                end.synchronize()
                if queued_in_time or spins[name] >= 2**25:  # a call can be longer than the GPU's queue
                    break
                spins[name] *= 2
            times[name].append(1000 * start.elapsed_time(end))
    return {name: statistics.median(values) for name, values in times.items()}


def eager_microseconds(candidates: Candidates, rounds: int, calls: int = 20) -> dict[str, float]:
    """The median wall time of a call among many, Python included: what decoding without CUDA graphs pays."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for run in candidates.values():
        run()
    for _ in range(rounds):
        for name, run in candidates.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def copy_bandwidth(rounds: int) -> float:
    """Bytes read plus bytes written in a microsecond, by a copy of 1 GiB."""
    target = torch.empty_like(_ballast())
    return float(2 * target.nbytes / cold_microseconds({"copy": lambda: target.copy_(_ballast())}, rounds)["copy"])
