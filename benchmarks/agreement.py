"""What agreement adds to the demo's deploy: `PYTHONPATH=collections python -m benchmarks.agreement`."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

from tests.support.altered import Demo
from tests.support.fleet import free_port
from tools import install
from tools.commands import run_tool


def main() -> None:
    install.vendor()
    with tempfile.TemporaryDirectory() as folder:
        demo = Demo(Path(folder), free_port())

        def deploy(number: int, agreement: bool) -> tuple[float, float]:
            """Its seconds, and those of the features."""
            began = time.monotonic()
            node = demo.play("deploy", vllm_stop_timeout=30 + number, vllm_agreement=agreement)
            if node["result"] != "deployed":
                raise SystemExit(node["summary"])
            return time.monotonic() - began, node["agreement"]["seconds"]["what clients see"]

        try:
            deploy(0, True)  # builds the kernels, and leaves a baseline
            (probed, features), (plain, __) = deploy(1, True), deploy(2, False)
        finally:
            demo.play("remove")
    print(
        f"With agreement {probed:.0f} s, without {plain:.0f} s: {probed - plain:.0f} s more, {probed / plain:.2f} times"
    )
    print(f"What clients see takes {features:.0f} s, {features / probed:.0%} of that deploy")


if __name__ == "__main__":
    run_tool(main)
