"""Resolve locks/*.in afresh, and write the versions to locks/*.txt."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from . import environments, prerequisites
from .commands import long_step, output, run_tool
from .layout import LOCKS


def resolve(source: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        output(environments.interpreter(source.stem), "-m", "venv", folder)
        report = Path(folder, "report.json")
        pip = [f"{folder}/bin/python", "-m", "pip", "install", "--dry-run", "--ignore-installed"]
        long_step(f"Resolving {source.name}", "lock", [*pip, "--report", report, "--requirement", source])
        packages = [entry["metadata"] for entry in json.loads(report.read_text())["install"]]
    # Without a local label such as +cpu, a pin accepts whichever build of torch the machine's index has.
    return sorted((f"{package['name']}=={package['version'].partition('+')[0]}" for package in packages), key=str.lower)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="+", choices=[source.stem for source in LOCKS.glob("*.in")])
    names = parser.parse_args().name
    prerequisites.require(compiler=False)
    for name in names:
        lines = [f"# Written by `make lock` from {name}.in.", *resolve(LOCKS / f"{name}.in")]
        (LOCKS / f"{name}.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    run_tool(main)
