"""What the machine itself must have, checked before anything slow starts."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from .commands import ToolError

# ansible-core 2.19 sets the lower bound, and numpy 1, which vLLM 0.6.3 needs, the upper.
PYTHONS = ((3, 11), (3, 12))


def missing(compiler: bool) -> list[str]:
    """Each thing that is lacking, with the Debian package that has it."""
    found = []
    if sys.platform != "linux":
        found.append(f"Linux: this is {sys.platform}")
    if sys.version_info[:2] not in PYTHONS:
        found.append(
            f"Python 3.11 or 3.12: {sys.executable} is {sys.version.split()[0]}. "
            "Name another with `make PYTHON=/path/to/python3.12 ...`"
        )
    if importlib.util.find_spec("ensurepip") is None:
        found.append("Python's venv and ensurepip modules (Debian: python3-venv)")
    if compiler and not Path(sysconfig.get_path("include"), "Python.h").exists():
        found.append("Python's C headers (Debian: python3-dev)")
    if compiler and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        found.append(f"a C++ compiler: no c++, g++ or clang++ is on PATH ({os.environ.get('PATH')}) (Debian: g++)")
    return found


def require(compiler: bool) -> None:
    lacking = missing(compiler)
    if lacking:
        raise ToolError("This machine lacks:\n" + "\n".join(f"- {thing}" for thing in lacking))
