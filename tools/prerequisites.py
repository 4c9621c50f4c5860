"""What the machine itself must have, checked before anything slow starts."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Iterator

from .commands import ToolError

# ansible-core 2.19 sets the lower bound, and numpy 1, which vLLM 0.6.3 needs, the upper.
PYTHONS = ("3.11", "3.12")


def _missing(compiler: bool, headers: bool) -> Iterator[tuple[str, str | None]]:
    """Each thing that is lacking, and the Debian package that has it."""
    series = sysconfig.get_python_version()
    if sys.platform != "linux":
        yield f"Linux: this is {sys.platform}", None
    if series not in PYTHONS:
        found = f"Python {' or '.join(PYTHONS)}: {sys.executable} is {sys.version.split()[0]}"
        yield f"{found}. Name another with `make PYTHON=/path/to/python3.12 ...`", None
    elif importlib.util.find_spec("ensurepip") is None:
        yield "Python's ensurepip module, which puts pip into a virtual environment", f"python{series}-venv"
    if headers and not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Python's C headers", f"python{series}-dev"
    if compiler and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        yield f"a C++ compiler: no c++, g++ or clang++ is on PATH ({os.environ.get('PATH')})", "g++"


def require(compiler: bool = False, headers: bool = False) -> None:
    lacking = dict(_missing(compiler, headers))
    lines = [f"- {thing}" for thing in lacking]
    if packages := list(filter(None, lacking.values())):
        lines.append(f"On Debian or Ubuntu, run: sudo apt install {' '.join(packages)}")
    if lines:
        raise ToolError("\n".join(["This machine lacks:", *lines]))
