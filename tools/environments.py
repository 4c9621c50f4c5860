"""Small environments for programs that cannot share the controller's. Each is installed from its lock on first use."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from . import install, prerequisites
from .commands import ToolError, exclusive, long_step, succeeds
from .layout import LOCAL, LOCKS

NEWEST_PYTHON = "3.13"  # the oldest that the newest ansible-core runs on


def python_of(series: str, needed_by: str) -> str:
    name, own = f"python{series}", LOCAL / f"python{series}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    installed = sorted(pyenv.glob(f"versions/{series}.*/bin/{name}"))
    for candidate in (*installed, shutil.which(name), own / "bin" / name):
        if candidate and succeeds(candidate, "-c", "import ensurepip"):
            return str(candidate)
    conda = shutil.which("micromamba") or shutil.which("conda")
    if not conda:
        raise ToolError(f"{needed_by} needs {name}. Put it on PATH, or install micromamba to fetch it.")
    if own.exists():
        shutil.rmtree(own)
    create = [conda, "create", "--yes", "--prefix", str(own), "--override-channels", "--channel", "conda-forge"]
    long_step(f"Installing Python {series}", f"install-{name}", [*create, f"python={series}"])
    return str(own / "bin" / name)


def pythons(name: str) -> tuple[str, ...]:
    """The series of Python, such as 3.11, on each release of which locks/`name`.txt must install. Oldest first."""
    return (NEWEST_PYTHON,) if name == "core-newest" else prerequisites.PYTHONS


def interpreter(name: str) -> str:
    """The Python that installs locks/`name`.txt."""
    return python_of(NEWEST_PYTHON, "The newest ansible-core") if NEWEST_PYTHON in pythons(name) else sys.executable


def programs(name: str) -> Path:
    """The bin folder of the environment that locks/`name`.txt describes."""
    folder = LOCAL / "environments" / name
    with exclusive(folder.with_suffix(".lock"), f"another install of {name}"):
        install.environment(folder, LOCKS / f"{name}.txt", f"Installing {name}", interpreter(name))
    return folder / "bin"
