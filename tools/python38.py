"""Find a real Python 3.8, the oldest that node-side code must run on."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from .commands import ToolError, long_step, succeeds
from .layout import LOCAL

VARIABLE = "FLEETOPS_PYTHON38"
OWN = LOCAL / "python38"
HOW_TO_GET = f"no Python 3.8 is on PATH or in pyenv, and no micromamba or conda could install one. Set {VARIABLE}"


def _is_38(python: str | Path) -> bool:
    # A pyenv shim is on PATH even when it refuses to run.
    return succeeds(python, "-c", "import sys; sys.exit(sys.version_info[:2] != (3, 8))")


def find(install: bool) -> str | None:
    """The interpreter's path, or None. With `install`, conda-forge is the last resort."""
    if chosen := os.environ.get(VARIABLE):
        if not _is_38(chosen):
            raise ToolError(f"{VARIABLE} is {chosen}, which is not a working Python 3.8. Correct it or unset it.")
        return chosen
    own = OWN / "bin" / "python3.8"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for candidate in (*sorted(pyenv.glob("versions/3.8.*/bin/python3.8")), shutil.which("python3.8"), own):
        if candidate and _is_38(candidate):
            return str(candidate)
    conda = shutil.which("micromamba") or shutil.which("conda")
    if not (install and conda):
        return None
    if OWN.exists():
        shutil.rmtree(OWN)
    create = [conda, "create", "--yes", "--prefix", str(OWN), "--override-channels", "--channel", "conda-forge"]
    long_step("Installing Python 3.8", "install-python38", [*create, "python=3.8"])
    return str(own)
