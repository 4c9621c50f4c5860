"""Real wheels from the package index, fetched once into .local/cache."""

import fcntl
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / ".local" / "cache" / "wheels"
# Nothing in them is run, so the x86-64 wheels serve on any machine.
PLATFORMS = ["manylinux1_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 40))]


def _cached(folder, fill):
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = CACHE / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            fill(partial)
            partial.rename(folder)
    return folder


def _download(name, version, folder):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    subprocess.run([*pip, *(f"--platform={tag}" for tag in PLATFORMS), f"{name}=={version}"], check=True)
    return next(folder.glob("*.whl"))


def wheel(name, version):
    return next(_cached(CACHE / f"{name}-{version}", lambda folder: _download(name, version, folder)).glob("*.whl"))


def python_tree(name, version):
    """A site folder with the wheel's Python files and metadata. Copy it before changing it."""

    def fill(folder):
        file = _download(name, version, folder)
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if n.endswith(".py") or ".dist-info/" in n])
        file.unlink()

    return _cached(CACHE / f"{name}-{version}-python", fill)
