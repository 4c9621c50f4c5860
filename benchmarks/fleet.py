"""Speed and scale on the lab, as ratios beside their targets. Needs root. It wipes the lab's nodes, and removes them.

files    the patch module against unarchive, pyinfra and a copy loop
idle     deploy.yml with nothing to do, against one ping; and its calls to a node
local    the same over a local connection, with the stand-in server
restart  from stop to ready, against vLLM's own stop and start; the commit; and the calls
scale    a small fleet against a large one, with the stand-in server
calls    a rollout's calls to a node, with 100 simulated nodes against 10
shell    a shell step over vLLM and transformers, against its script by hand
runtimes staging beside against in place; making an environment against pip alone; what is sent; memory
model    a model to eight nodes against one; what the origin sends; hashing against sha256sum; memory
endpoint what the router adds to a small request; its memory with 1,000 streams
images   with Docker and Podman: deploy.yml with nothing to do; a changed pack against the node's own install
gpu      with STOCK_PYTHON: the outage of a flag's change, against a restart by hand with warm caches
"""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tools import install
from tools.commands import ToolError, output, run_tool
from tools.lab import host
from tools.layout import CHECKOUT, CONTROLLER

from . import fleet_files, fleet_model, fleet_serving, shell

PARTS = ("files", "idle", "local", "restart", "scale", "calls", "shell", "runtimes", "model", "endpoint", "images")
GPU = "gpu"


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a number of 1 or more, found {text!r}")
    return int(text)


def _on_controller(name: str, *arguments: object) -> None:
    """Under the controller's interpreter, which has Ansible and the pip that we use."""
    argv = [str(CONTROLLER / "bin" / "python"), "-m", f"benchmarks.{name}", *map(str, arguments)]
    if subprocess.call(argv, env={**os.environ, "PYTHONPATH": str(CHECKOUT / "collections")}):
        raise ToolError(f"The benchmark {name} failed. Its own message is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="*", help="default: all")
    parser.add_argument("--rounds", type=_positive, default=3, help="figures are medians (default: %(default)s)")
    parser.add_argument("--no-copy-loop", action="store_true", help="leave out the baseline that takes minutes")
    parser.add_argument("--sizes", type=_positive, nargs=2, default=[4, 20], metavar="NODES", help="default: 4 20")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.part if part not in (*PARTS, GPU)]:
        parser.error(f"there is no part {', '.join(unknown)}. Choose from: {' '.join(PARTS)} {GPU}")
    tools = [tool for tool in fleet_files.TOOLS if not (arguments.no_copy_loop and tool == "copy loop")]
    parts = {
        "files": partial(fleet_files.measure, tools=tools),
        "idle": partial(fleet_serving.idle),
        "local": partial(fleet_serving.local),
        "restart": partial(fleet_serving.restart),
        "scale": partial(fleet_serving.scale, sizes=arguments.sizes),
        "shell": shell.measure,
        "calls": lambda folder, rounds: _on_controller("calls"),
        "runtimes": partial(_on_controller, "runtimes"),
        "model": fleet_model.measure,
        "images": lambda folder, rounds: _on_controller("images", rounds),
        "endpoint": lambda folder, rounds: _on_controller("endpoint", rounds),
        GPU: lambda folder, rounds: _on_controller("gpu_restart", "--rounds", rounds),
    }
    chosen = arguments.part or ([*PARTS, GPU] if "STOCK_PYTHON" in os.environ else PARTS)
    host.prepare()
    install.controller()
    install.vendor()
    print(
        f"{os.cpu_count()} {platform.machine()} cores for the controller and all nodes, load {os.getloadavg()[0]:.1f}"
    )
    try:
        for part in chosen:
            with tempfile.TemporaryDirectory() as folder:
                parts[part](Path(folder), arguments.rounds)
    finally:
        output(sys.executable, "-m", "tools.lab", "down")


if __name__ == "__main__":
    run_tool(main)
