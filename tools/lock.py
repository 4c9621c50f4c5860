"""Resolve locks/*.in afresh, and write the versions to locks/*.txt.

A lock holds for every supported Python, whichever one runs this: it is resolved for the oldest, and each pin must have
a wheel for the others. The Pythons that a release accepts stand beside its pin, where a test reads them.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from . import environments, prerequisites
from .commands import long_step, output, run_tool
from .layout import LOCKS


def _releases(venv: Path, python: str, title: str, *wanted: str | Path) -> list[dict[str, Any]]:
    """The metadata of the wheels that pip would install on that version of Python."""
    report = venv / "report.json"
    pip: list[str | Path] = [venv / "bin" / "python", "-m", "pip", "install", "--dry-run", "--report", report]
    pip += [f"--python-version={python}", "--only-binary=:all:", "--target", venv / "unused"]
    long_step(f"{title} for Python {python}", "lock", [*pip, *wanted])
    return [entry["metadata"] for entry in json.loads(report.read_text())["install"]]


def _pin(release: dict[str, Any]) -> str:
    # Without a local label such as +cpu, a pin accepts whichever build of torch the machine's index has.
    return f"{release['name']}=={release['version'].partition('+')[0]}"


def resolve(source: Path) -> list[str]:
    oldest, *others = (f"{series}.0" for series in environments.pythons(source.stem))
    with tempfile.TemporaryDirectory() as folder:
        output(environments.interpreter(source.stem), "-m", "venv", folder)
        releases = _releases(Path(folder), oldest, f"Resolving {source.name}", "--requirement", source)
        for python in others:
            _releases(Path(folder), python, "Finding their wheels", "--no-deps", *map(_pin, releases))
    return sorted(
        (f"{_pin(each)}  # Python {each.get('requires_python') or 'any'}" for each in releases), key=str.lower
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="+", choices=[source.stem for source in LOCKS.glob("*.in")])
    names = parser.parse_args().name
    prerequisites.require()
    for name in sorted(names):  # a lock sorts after the one that constrains it
        lines = [f"# Written by `make lock` from {name}.in.", *resolve(LOCKS / f"{name}.in")]
        (LOCKS / f"{name}.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    run_tool(main)
