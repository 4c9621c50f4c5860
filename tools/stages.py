"""The stages of `make test`. Each installs what it needs, and yields the commands that must succeed."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Callable, Iterator, Sequence, Union

from . import install, prerequisites, runtimes
from .commands import ToolError, succeeds
from .lab import host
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
    install.vendor()
    install.controller()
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
        yield [python, "-m", "pytest", "-q", *arguments]

    return stage


def _integration(chosen: str = "not long") -> Commands:
    if os.geteuid() == 0 and shutil.which("apt-get"):  # elsewhere, a test that lacks one says so
        host.install_programs({"rsync": "rsync", "haproxy": "haproxy"})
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
        if scenario in ("default", "current"):
            runtimes.python(runtimes.CURRENT)
        install.controller()
        settings = [f"FLEETOPS_MARKERS={chosen}", "FLEETOPS_KEEP_LAB=1"]
        yield ["env", *settings, BIN / "molecule", "test", "--scenario-name", scenario]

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


# The story on real vLLM begins, so that its install runs beside the others. The last test of `systemd` removes the lab.
SCENARIOS = ("default", "bi100", "systemd")
LONG_SCENARIOS = ("current", "fleet", "image")

# They start in this order. Of those that take minutes, the longest come first, so that the cores end together.
EVERYTHING: dict[str, Callable[[], Commands]] = {
    **{f"molecule-{scenario}": _molecule(scenario) for scenario in SCENARIOS},
    "ruff": _ruff,
    "mypy": _mypy,
    "integration": _integration,
    "packs": _pytest(VENDOR_PYTHON, "tests/packs"),
    "unit": _pytest(BIN / "python", *PARALLEL, "tests/unit"),
    "mypy-packs": _mypy_packs,
    "ansible-lint": _ansible_lint,
    "sanity": _pytest(BIN / "python", "tests/sanity"),
}
ON_REQUEST: dict[str, Callable[[], Commands]] = {
    "quick": _quick,
    "integration-long": lambda: _integration("long"),
    "long": _pytest(BIN / "python", "tests/long"),
    **{f"molecule-{scenario}": _molecule(scenario) for scenario in LONG_SCENARIOS},
    **{f"molecule-{scenario}-long": _molecule(scenario, "long") for scenario in ("default", "systemd")},
    "gpu": _gpu,
    "sanity-full": _sanity_full,
}
FILLERS = {"mypy-packs", "ansible-lint", "sanity"}  # they have no deadlines, so they can wait for an idle core
NEED_PYTHON38 = {"unit", "integration", "sanity", "sanity-full"}
