"""Views and environments through ansible-playbook on this machine: `make bench BENCH=runtimes`."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import time
import venv
import zipfile
from pathlib import Path
from typing import Any, Callable

from tests.support import downloads
from tests.support.pack_files import write_pack
from tests.support.wheelhouse import Wheelhouse
from tools import install

from .patch import MIB, Run, play

REAL = (("transformers", "4.55.3"), ("sympy", "1.13.3"), ("numpy", "1.26.4"), ("scipy", "1.14.1"))


def _compare(what: str, target: str, rounds: int, ours: Callable[[], float], baseline: Callable[[], float]) -> None:
    pairs = [(ours(), baseline()) for _ in range(rounds)]
    seconds = (f"{statistics.median(each):.1f} s" for each in zip(*pairs))
    ratio = statistics.median(first / second for first, second in pairs)
    print(f"{what}: {' against '.join(seconds)}, {ratio:.2f}x (target: at most {target})", flush=True)


def _fresh(folder: Path, module: str, **options: Any) -> Run:
    shutil.rmtree(folder / "state", ignore_errors=True)
    os.sync()
    return _run(folder, module, **options)


def _run(folder: Path, module: str, **options: Any) -> Run:
    variables = {f"vllm_{name}": value for name, value in {"state_dir": str(folder / "state"), **options}.items()}
    return play(folder, {f"fleetops.vllm.{module}": {}, "vars": variables}, changes=True)


def _staging(folder: Path, rounds: int) -> None:
    install.copy_vllm(folder / "site")
    venv.create(folder / "venv", symlinks=True)
    pack = write_pack(folder / "pack", [{"copy": {"content": "", "dest": "vllm/added.py"}}])
    node = {"python": f"{folder}/venv/bin/python", "env": {"PYTHONPATH": f"{folder}/site"}, "packs": [str(pack)]}

    def staging(how: str) -> Callable[[], float]:
        return lambda: _fresh(folder, "stage", install=how, **node).seconds

    _compare("Staging beside, against in place", "1.5x", rounds, staging("beside"), staging("in_place"))


def _making(folder: Path, rounds: int) -> None:
    house = Wheelhouse(folder)
    old, new = house.vllm("1"), house.vllm("2")
    real = [Path(shutil.copy(downloads.wheel(*each), old.parent)) for each in REAL]
    runtime = house.lock(old, *real)

    def pip_alone() -> float:
        shutil.rmtree(folder / "alone", ignore_errors=True)
        os.sync()
        start = time.perf_counter()
        venv.create(folder / "alone", symlinks=True)
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", f"{folder}/alone/bin/python", "install", "-q"]
        env = {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        subprocess.run([*pip, "--no-deps", "--require-hashes", "-r", runtime["lock"]], env=env, check=True)
        return time.perf_counter() - start

    def ours() -> float:
        return _fresh(folder, "runtime", runtime=runtime, python=sys.executable).seconds

    _compare("A playbook that makes an environment, against pip alone", "1.3x", rounds, ours, pip_alone)
    before = {path: path.stat().st_mtime_ns for path in folder.glob("state/wheels/*/*")}
    _run(folder, "runtime", runtime=house.lock(new, *real), python=sys.executable)
    sent = [path.name for path in folder.glob("state/wheels/*/*") if before.get(path) != path.stat().st_mtime_ns]
    print(f"Sent for a lock in which one of {len(real) + 1} wheels differs: {', '.join(sent)}", flush=True)


def _memory(folder: Path) -> None:
    house, peaks = Wheelhouse(folder), []
    for size in (8, 512):
        wheel = house.vllm(str(size))
        with zipfile.ZipFile(wheel, "a") as archive, archive.open("vllm/large.bin", "w") as stream:
            for _ in range(size):
                stream.write(os.urandom(MIB))
        peaks.append(_fresh(folder, "runtime", runtime=house.lock(wheel), python=sys.executable).peak_mib)
    print(f"The largest process with a wheel of 512 MiB, against 8: {peaks[1]:.0f} MiB against {peaks[0]:.0f} MiB")


def measure(folder: Path, rounds: int) -> None:
    _staging(folder, rounds)
    _making(folder, rounds)
    _memory(folder)


if __name__ == "__main__":
    measure(Path(sys.argv[1]), int(sys.argv[2]))
