"""Real vLLM trees with packs applied, for tests that run under the vendor's interpreter."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TREES = ROOT / ".local" / "trees"


def _digest(packs):
    digest = hashlib.sha256(sys.executable.encode())
    for folder in (ROOT / "files" / "packs" / pack for pack in packs):
        for file in sorted(folder.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(str(file).encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def patched_site(*packs):
    """A folder for PYTHONPATH with vLLM 0.6.3, the packs and their kernels. Shared between tests: only read it."""
    site = TREES / _digest(packs)
    TREES.mkdir(parents=True, exist_ok=True)
    with open(f"{site}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not site.exists():
            partial = site.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            controller = ROOT / ".local" / "venv" / "bin" / "python"
            command = [controller, "-m", "tools.patched_tree", partial, "--python", sys.executable, *packs]
            env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
            subprocess.run(command, cwd=ROOT, env=env, check=True)
            partial.rename(site)
    return site
