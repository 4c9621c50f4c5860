"""What verifying adds to the demo's deploy: `PYTHONPATH=collections python -m benchmarks.agreement`.

The node times each step of one deploy. The difference between two deploys would mostly be the noise of their starts.
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

from tests.support.altered import Demo
from tests.support.fleet import free_port
from tools import install
from tools.commands import run_tool

FEATURES, NO_PROBES, MOST_SECONDS = "what clients see", ("the checks", "its speed"), 20


def main() -> None:
    install.vendor()
    with tempfile.TemporaryDirectory() as folder:
        demo = Demo(Path(folder), free_port())
        try:
            began = time.monotonic()
            node = demo.play("deploy")
            whole = time.monotonic() - began
        finally:
            demo.play("remove")
    if node["result"] != "deployed":
        raise SystemExit(node["summary"])
    steps = node["agreement"]["seconds"]
    features = steps.pop(FEATURES)
    probes = sum(seconds for name, seconds in steps.items() if name not in NO_PROBES)
    print(f"The demo's first deploy takes {whole:.0f} s, of which the probes take {probes:.0f} s")
    print(f"The checks of what clients see add {features:.1f} s, or {features / whole:.0%}. Target: {MOST_SECONDS} s")


if __name__ == "__main__":
    run_tool(main)
