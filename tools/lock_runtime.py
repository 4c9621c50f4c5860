"""Resolve locks/runtimes/*.in afresh: whole environments for a stock vLLM wheel on a CPU, with the hash of each wheel.

Such a lock is complete, and is installed without dependencies. vLLM's own metadata asks for a GPU's libraries.
"""

from __future__ import annotations

import argparse
import ast
import tempfile
from pathlib import Path

import tomllib

from . import environments, prerequisites
from .commands import long_step, output, run_tool
from .layout import RUNTIME_LOCKS, RUNTIME_PYTHON

PLATFORM = "x86_64-manylinux_2_31"


def _sources(pip: Path) -> list[str]:
    """Where this machine's pip looks for wheels, in uv's words. PyPI lacks torch's CPU build."""
    settings = (line.partition("=") for line in output(pip, "config", "list").splitlines())
    return [
        f"--{name}={place}"
        for key, __, value in settings
        if (name := key.rpartition(".")[2]) in ("index-url", "extra-index-url", "find-links")
        for place in ast.literal_eval(value).split()
    ]


def resolve(source: Path) -> list[str]:
    programs = environments.programs("uv")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "pylock.toml"
        uv: list[str | Path] = [programs / "uv", "pip", "compile", source, "--output-file", result, "--generate-hashes"]
        uv += ["--excludes", RUNTIME_LOCKS / "excludes", "--overrides", RUNTIME_LOCKS / "overrides"]
        uv += [f"--python-version={RUNTIME_PYTHON}", f"--python-platform={PLATFORM}", "--only-binary=:all:"]
        uv += ["--index-strategy=unsafe-best-match", *dict.fromkeys(_sources(programs / "pip"))]
        long_step(f"Resolving {source.name}", "lock", uv)
        packages = tomllib.loads(result.read_text())["packages"]
    return [
        f"{package['name']}=={package['version']}"
        + "".join(sorted({f" --hash=sha256:{wheel['hashes']['sha256']}" for wheel in package["wheels"]}))
        for package in packages
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="+", choices=[source.stem for source in RUNTIME_LOCKS.glob("*.in")])
    names = parser.parse_args().name
    prerequisites.require()
    for name in names:
        title = (
            f"# Written by `make lock` from {name}.in, for Python {RUNTIME_PYTHON} on x86-64. Install with --no-deps."
        )
        (RUNTIME_LOCKS / f"{name}.txt").write_text("\n".join([title, *resolve(RUNTIME_LOCKS / f"{name}.in")]) + "\n")


if __name__ == "__main__":
    run_tool(main)
