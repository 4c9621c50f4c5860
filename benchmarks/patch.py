"""fleetops.vllm.patch through ansible-playbook on this machine, against one ping: `python -m benchmarks.patch`."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import venv
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

from tests.support import downloads

CHECKOUT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
FILE_BYTES = 27_000  # a typical vLLM source file


class Run(NamedTuple):
    seconds: float
    peak_mib: float  # of the largest process, on the controller or the node


def play(folder: Path, task: dict[str, Any], changes: bool, prefix: tuple[str, ...] = ()) -> Run:
    (folder / "play.yml").write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": [task]}]))
    command = [Path(sys.executable).parent / "ansible-playbook", "-i", "node,", "-c", "local", folder / "play.yml"]
    env = {**os.environ, "ANSIBLE_CONFIG": str(CHECKOUT / "ansible.cfg"), "ANSIBLE_PYTHON_INTERPRETER": sys.executable}
    with (folder / "log").open("w") as log:
        start = time.perf_counter()
        child = subprocess.Popen([*prefix, *command], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
    output = (folder / "log").read_text()
    if child.returncode or f"changed={changes:d}" not in output:
        sys.exit(f"The playbook did not do what is to be timed:\n{output}")
    return Run(seconds, usage.ru_maxrss / 1024)


def files(count: int, size: int, pack: Path, site: Path) -> dict[str, Any]:
    """Random hex digits, which compress to about half."""
    (pack / "files").mkdir()
    for number in range(count):
        with (pack / "files" / f"f{number}.py").open("w") as stream:
            for start in range(0, size, MIB):
                stream.write(os.urandom(min(MIB, size - start) // 2).hex())
    return {"copy": {"src": "files", "dest": "vllm/added/"}}


def wheel(pack: Path, site: Path) -> dict[str, Any]:
    with zipfile.ZipFile(downloads.wheel("transformers", "4.51.3")) as installed:
        installed.extractall(site)
    shutil.copy(downloads.wheel("transformers", "4.55.3"), pack)
    return {"wheel": {"src": "*.whl"}}


CASES: dict[str, Callable[[Path, Path], dict[str, Any]]] = {
    **{f"{n} files, {n * FILE_BYTES / 1e6:.1f} MB": partial(files, n, FILE_BYTES) for n in (60, 600, 6000)},
    "transformers 4.51.3 to 4.55.3": wheel,
    **{f"one file, {size} MiB": partial(files, 1, size * MIB) for size in (64, 512)},
}


def measure(folder: Path, prepare: Callable[[Path, Path], dict[str, Any]], rounds: int) -> list[list[Run]]:
    """For each round: a ping, the first run, a run with nothing to do, and the restore."""
    pack, site = folder / "pack", folder / "site"
    for each in (pack, site / "vllm"):
        each.mkdir(parents=True)
    (site / "vllm" / "__init__.py").touch()
    (pack / "pack.yml").write_text(json.dumps({"format": 1, "name": "benchmark", "steps": [prepare(pack, site)]}))
    venv.create(folder / "venv", symlinks=True)
    node = {"python": f"{folder}/venv/bin/python", "env": {"PYTHONPATH": str(site)}, "state_dir": f"{folder}/state"}
    patch, restore = ({"fleetops.vllm.patch": {"packs": packs, **node}} for packs in ([str(pack)], []))
    tasks = [({"ansible.builtin.ping": {}}, False), (patch, True), (patch, False), (restore, True)]
    runs = []
    for _ in range(rounds):
        os.sync()
        runs.append([play(folder, task, changes) for task, changes in tasks])
        shutil.rmtree(folder / "state")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Pack | Ping | First run | Nothing to do | Restore | Peak memory |\n|---|---|---|---|---|---|")
    for name, prepare in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            runs = measure(Path(folder), prepare, rounds)
        ping = statistics.median(each[0].seconds for each in runs)
        ratios = (statistics.median(each[phase].seconds / each[0].seconds for each in runs) for phase in (1, 2, 3))
        peak = max(run.peak_mib for each in runs for run in each)
        print(f"| {name} | {ping:.1f} s | {' | '.join(f'{r:.1f}x' for r in ratios)} | {peak:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
