"""A shell step over vLLM and transformers, against its script by hand. As root: `python -m benchmarks.shell`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from tools.install import copy_vllm
from tools.layout import VENDOR_PYTHON

from .patch import play

SCRIPT = """#!/bin/bash
set -e
root() { python3 -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])"; }
for file in $(find "$(root vllm)" -name '*.py' | sort | head -90) "$(root transformers)"/*.py; do
    echo "# $1" >>"$file"
done
echo 'int answer() { return 42; }' | g++ -x c++ -shared -fPIC - -o "$(root vllm)/answer.so"
"""
WAYS = {"With privileges": (), "Without": ("setpriv", "--bounding-set=-sys_admin", "--")}


def _site(folder: Path) -> Path:
    folder.mkdir()
    copy_vllm(folder)
    (transformers,) = VENDOR_PYTHON.parent.parent.glob("lib/*/site-packages/transformers")
    shutil.copytree(transformers, folder / "transformers")
    return folder


def _by_hand(script: Path, site: Path) -> float:
    env = {"PATH": f"{VENDOR_PYTHON.parent}:{os.environ['PATH']}", "PYTHONPATH": str(site)}
    start = time.perf_counter()
    subprocess.run(["bash", script, "by hand"], env=env, check=True)
    return time.perf_counter() - start


def measure(folder: Path, rounds: int) -> None:
    """The interpreter is the vendor's, so torch is on its path."""
    site, other, pack = _site(folder / "site"), _site(folder / "other"), folder / "pack"
    pack.mkdir()
    (pack / "run.sh").write_text(SCRIPT)
    node = {"python": str(VENDOR_PYTHON), "env": {"PYTHONPATH": str(site)}, "state_dir": f"{folder}/state"}
    task = {"fleetops.vllm.patch": {"packs": [str(pack)], "roots": "active", **node}}
    print("| Node | The script by hand | Ping | Script changed | Script unchanged | Added by a change (at most 10 s) |")
    print("|---|---|---|---|---|---|")
    for way, prefix in WAYS.items():
        runs = []
        for number in range(rounds):
            step = {"src": "run.sh", "args": [f"{way} {number}"], "packages": ["transformers"], "pinned": []}
            (pack / "pack.yml").write_text(json.dumps({"format": 1, "name": "benchmark", "steps": [{"shell": step}]}))
            tasks = (({"ansible.builtin.ping": {}}, False), (task, True), (task, False))
            runs.append([_by_hand(pack / "run.sh", other), *(play(folder, *each, prefix).seconds for each in tasks)])
        own, ping, changed, unchanged = map(median, zip(*runs))
        ratios = f"{changed / ping:.1f} pings | {unchanged / ping:.1f} pings"
        print(f"| {way} | {own:.1f} s | {ping:.1f} s | {ratios} | {changed - unchanged - own:.1f} s |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        measure(Path(work), rounds=3)
