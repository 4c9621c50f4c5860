"""The outage of a flag's change, against a restart by hand with warm caches: `python -m benchmarks.gpu_restart`.

Stock vLLM, from $STOCK_PYTHON, compiles SmolLM2 on this GPU. An outage lasts from the port's closing to /health's 200.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable

from benchmarks import fleet_node
from tests.support import stock_node
from tests.support.fleet import free_port
from tests.support.stock_node import ARGS, ENV, StockNode
from tools.layout import MODEL

MOST_OUTAGE, MOST_VERIFYING_SECONDS = 1.1, 20


class ByHand:
    def __init__(self, home: Path) -> None:
        home.mkdir()
        self.home, self.port = home, free_port()
        self.start("first")

    def start(self, name: str) -> None:
        flags = {**ARGS, "served_model_name": name, "host": "127.0.0.1", "port": self.port}
        argv = [os.environ[stock_node.OPTION], "-m", "vllm.entrypoints.cli.main", "serve", str(MODEL)]
        argv += [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        env = {**ENV, "HOME": str(self.home), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        with (self.home / "output.log").open("ab") as log:
            self.process = subprocess.Popen(argv, env=env, cwd="/", stdout=log, stderr=log, start_new_session=True)

    def stop(self) -> None:
        fleet_node.stop(self.process)

    def restart(self, name: str) -> None:
        self.stop()
        self.start(name)


def outage(port: int, restart: Callable[[], object]) -> float:
    fleet_node.PORT = port
    fleet_node.when(fleet_node.is_ready)
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(fleet_node.outage)
        restart()
        return watching.result()


def measure(node: StockNode, hand: ByHand, rounds: int) -> bool:
    ours, own, verifying = [], [], []

    def deploy() -> None:
        steps = node.deploy(vllm_args={**ARGS, "served_model_name": name})["agreement"]["seconds"]
        verifying.append(sum(steps.values()))
        print(f"Verifying, in seconds: {steps}")

    for name in (f"renamed-{number}" for number in range(rounds)):
        ours.append(outage(node.port, deploy))
        own.append(outage(hand.port, lambda: hand.restart(name)))  # noqa: B023
        print(f"A deploy's outage: {ours[-1]:.1f} s. By hand: {own[-1]:.1f} s.", flush=True)
    ratio = statistics.median(ours) / statistics.median(own)
    print(f"The ratio is {ratio:.2f}, and may be {MOST_OUTAGE}.")
    print(f"Verifying takes up to {max(verifying):.1f} s, and may take {MOST_VERIFYING_SECONDS}.")
    return ratio <= MOST_OUTAGE and max(verifying) <= MOST_VERIFYING_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if stock_node.OPTION not in os.environ:
        parser.error(stock_node.MISSING)
    with tempfile.TemporaryDirectory() as work, contextlib.ExitStack() as stack:
        node, hand = StockNode(Path(work, "node")), ByHand(Path(work, "hand"))
        stack.callback(hand.stop)
        stack.callback(node.stop)
        node.deploy()
        is_met = measure(node, hand, rounds)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
