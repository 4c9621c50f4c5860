"""Counts the calls of a rollout, one node at a time, on simulated servers. It needs neither root nor the lab."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.simulated_fleet import SimulatedFleet

SIZES = (10, 100)


def calls(size: int) -> int:
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        fleet = SimulatedFleet(Path(folder), size, patches)
        failed = fleet.deploy(1).failed
    if failed:
        sys.exit(f"The deploy failed on {', '.join(failed)}.")
    return len(fleet.events)


def main() -> None:
    few, many = map(int, sys.argv[1:] or SIZES)
    counts = {size: calls(size) for size in (few, many)}
    print("A rollout's calls, one node at a time, with simulated servers")
    for size, count in counts.items():
        print(f"  {size} nodes: {count} calls, {count / size:.1f} a node")
    growth = counts[many] / many / (counts[few] / few)
    print(f"  calls a node, {many} / {few} nodes: {growth:.2f}x, target at most 1.2x")


if __name__ == "__main__":
    main()
