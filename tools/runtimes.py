"""Install stock vLLM wheels for a CPU, from locks/runtimes. Nothing patches these environments."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

from . import environments, install
from .commands import ToolError, exclusive, long_step, run_tool
from .layout import RUNTIME_LOCKS, RUNTIME_PYTHON, RUNTIMES

CURRENT = "0.36"
SERIES = sorted(source.stem.split("-")[1] for source in RUNTIME_LOCKS.glob("*.in"))

SOURCES = RUNTIMES / "sources"
OPTIONS = ("--no-deps", "--require-hashes", "--no-compile")
# What a server's processes import. A module that a series lacks, or that needs a GPU, is passed over.
_IMPORT = """
import contextlib, importlib, vllm.entrypoints.cli.serve
for name in ("v1.engine.core", "v1.worker.cpu_worker", "model_executor.models.llama"):
    with contextlib.suppress(ImportError):
        importlib.import_module(f"vllm.{name}")
"""


def lock(series: str) -> Path:
    return RUNTIME_LOCKS / f"vllm-{series}-cpu.txt"


def site(series: str) -> Path:
    return RUNTIMES / series / "lib" / f"python{RUNTIME_PYTHON}" / "site-packages"


def _write_bytecode(series: str, interpreter: Path) -> None:
    """Only for what a server imports: pip would take minutes over the rest. Lab nodes cannot write their own."""
    done = interpreter.parents[1] / ".imported"
    if done.exists() and done.read_text() == install.sha256(lock(series)):
        return
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    importing: list[str | Path] = [interpreter, "-c", _IMPORT]
    long_step(f"Importing vLLM {series} once", f"import-vllm-{series}", importing, env)
    done.write_text(install.sha256(lock(series)))


def _install(series: str, base: str, title: str) -> None:
    """PyPI has no CPU build of torch. Without its label, the pin takes one if pip has it, else the CUDA build."""
    folder, pins = RUNTIMES / series, lock(series).read_text().splitlines()
    if install.has(folder, lock(series)):
        return
    builds = [pin for pin in pins if "+cpu " in pin]
    with tempfile.TemporaryDirectory() as scratch:
        hashed, unlabelled = Path(scratch, f"vllm-{series}.txt"), Path(scratch, f"torch-for-{series}.txt")
        hashed.write_text("\n".join(pin for pin in pins if pin not in builds))
        unlabelled.write_text("\n".join(pin.partition("+cpu ")[0] for pin in builds))
        install.environment(folder, hashed, f"Installing {title}", base, *OPTIONS)
        install.environment(folder, unlabelled, f"Installing torch for {title}", base, "--no-compile")
    install.stamp(folder, lock(series))


def python(series: str) -> Path:
    """The environment's interpreter. It is installed on first use."""
    folder, title = RUNTIMES / series, f"vLLM {series} on a CPU"
    if platform.machine() != "x86_64":
        raise ToolError(f"{lock(series)} names wheels for x86_64, and this machine is {platform.machine()}.")
    is_suitable = platform.python_version().startswith(f"{RUNTIME_PYTHON}.")
    base = sys.executable if is_suitable else environments.python_of(RUNTIME_PYTHON, title)
    with exclusive(folder.with_name(f"{series}.lock"), f"another install of {title}"):
        _install(series, base, title)
        _write_bytecode(series, folder / "bin" / "python")
    return folder / "bin" / "python"


def sources() -> Path:
    """A folder with the current vLLM's files alone, for what only reads them. It needs no build of torch."""
    with exclusive(SOURCES.with_name("sources.lock"), "another install of vLLM's sources"):
        install.vllm_sources(SOURCES, f"{CURRENT}.0", Path(sys.executable), "manylinux_2_28_x86_64", "--no-compile")
    return SOURCES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs="+", choices=SERIES)
    for series in parser.parse_args().series:
        python(series)


if __name__ == "__main__":
    run_tool(main)
