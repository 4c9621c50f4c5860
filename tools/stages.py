"""The stages of `make test`. Each installs what it needs, and yields the commands that must succeed."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Callable, Iterator, Sequence, Union

from . import install, prerequisites, runtimes
from .commands import ToolError, succeeds
from .lab import control, host
from .layout import CHECKOUT, CONTROLLER, LOCAL, VENDOR_PYTHON, VENDOR_SITE

Commands = Iterator[Sequence[Union[str, Path]]]
BIN = CONTROLLER / "bin"
PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")


class Skipped(Exception):
    """This machine cannot run the stage. The message says why."""


def _ruff() -> Commands:
    install.controller()
    yield [BIN / "ruff", "check"]
    yield [BIN / "ruff", "format", "--check"]


def _mypy() -> Commands:
    install.controller()
    yield [BIN / "mypy"]


def _mypy_packs() -> Commands:
    """Against the real torch, and a pack at a time: two packs may each have a module of the same name."""
    install.controller()
    install.vendor()
    for pack in sorted((CHECKOUT / "files" / "packs").iterdir()):
        if any(pack.rglob("*.py")):
            mypy = [BIN / "mypy", "--config-file", "tools/mypy-packs.ini", "--python-executable", VENDOR_PYTHON]
            yield [*map(str, mypy), pack.relative_to(CHECKOUT)]


def _ansible_lint() -> Commands:
    install.controller()
    yield [BIN / "ansible-lint"]


def _quick() -> Commands:
    install.controller()
    install.vendor_tests()
    yield [BIN / "pytest", "-q", *PARALLEL, "-m", "not slow and not long", "tests/unit", "tests/integration"]


def _pytest(python: Path, *arguments: str) -> Callable[[], Commands]:
    def stage() -> Commands:
        prerequisites.require(compiler=True, headers=True)
        install.controller()
        install.vendor_tests()
        yield [python, "-m", "pytest", "-q", "--durations=5", *arguments]

    return stage


def _integration(chosen: str = "not long") -> Commands:
    if os.geteuid() == 0 and shutil.which("apt-get"):  # elsewhere, its tests are skipped if it is missing
        host.install_programs({"rsync": "rsync"})
    in_order = "--no-loadscope-reorder"  # else the demo's one long test would start last, and run alone
    yield from _pytest(BIN / "python", *PARALLEL, in_order, "-m", chosen, "tests/integration")()


def _sanity_full() -> Commands:
    """On request, because ansible-test takes minutes to install an environment for each of its tests."""
    install.controller()
    yield ["env", "FLEETOPS_FULL_SANITY=1", BIN / "pytest", "-q", "tests/sanity"]


def _molecule(scenario: str, chosen: str = "not long") -> Callable[[], Commands]:
    def stage() -> Commands:
        try:
            host.prepare()
        except ToolError as error:
            raise Skipped(str(error)) from error
        install.controller()
        if scenario == "current":
            runtimes.python(runtimes.CURRENT)
        try:
            yield ["env", f"FLEETOPS_MARKERS={chosen}", BIN / "molecule", "test", "--scenario-name", scenario]
        finally:  # Molecule leaves the lab up when it is interrupted
            control.down()

    return stage


def _gpu() -> Commands:
    """Under GPU_PYTHON, or else the first of this interpreter and the vendor's whose torch sees a GPU."""
    chosen = os.environ.get("GPU_PYTHON")
    candidates = [chosen] if chosen else [sys.executable, str(VENDOR_PYTHON)]
    sees_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    python = next((python for python in candidates if succeeds(python, "-c", sees_gpu)), None)
    if python is None:
        raise Skipped(f"no torch that sees a GPU is in {' or '.join(candidates)}. Set GPU_PYTHON")
    if python == str(VENDOR_PYTHON):
        install.vendor_tests()
    elif not VENDOR_SITE.exists():  # the tests patch a copy of it
        install.vendor()
    yield [python, "-m", "pytest", "-o", f"cache_dir={LOCAL / 'cache' / 'pytest-gpu'}", "tests/gpu"]


SCENARIOS = sorted(path.parent.name for path in CHECKOUT.glob("molecule/*/molecule.yml"))
LONG_SCENARIOS = ["current", "fleet"]

EVERYTHING: dict[str, Callable[[], Commands]] = {
    "ruff": _ruff,
    "mypy": _mypy,
    "mypy-packs": _mypy_packs,
    "ansible-lint": _ansible_lint,
    "unit": _pytest(BIN / "python", *PARALLEL, "tests/unit"),
    "integration": _integration,
    "sanity": _pytest(BIN / "python", "tests/sanity"),
    "packs": _pytest(VENDOR_PYTHON, "tests/packs"),
    **{f"molecule-{scenario}": _molecule(scenario) for scenario in SCENARIOS if scenario not in LONG_SCENARIOS},
}
ON_REQUEST: dict[str, Callable[[], Commands]] = {
    "quick": _quick,
    "integration-long": lambda: _integration("long"),
    "long": _pytest(BIN / "python", "tests/long"),
    **{f"molecule-{scenario}": _molecule(scenario) for scenario in LONG_SCENARIOS},
    "molecule-systemd-long": _molecule("systemd", "long"),
    "gpu": _gpu,
    "sanity-full": _sanity_full,
}
MOSTLY_WAIT = {"molecule-bi100", "molecule-systemd"}
ONE_CORE = {"ruff", "mypy", "mypy-packs", "ansible-lint", "sanity", "packs"}
NEED_PYTHON38 = {"unit", "integration", "sanity", "sanity-full"}
