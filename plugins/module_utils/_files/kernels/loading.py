"""Proof that a built kernel loads and computes on this node, before any server depends on it."""

from __future__ import annotations

from typing import Mapping

from ..._base import children
from ..._base.errors import FleetError, refuse
from . import loading_helper
from .spec import Planned, Result, module_name


def check(
    planned: Planned,
    result: Result,
    python: str,
    env: Mapping[str, str],
    account: children.Account | None,
    timeout: float,
    self_test: bool,
) -> None:
    """Load each binary in a child, then run the self-test in another. `env` must show the staged files."""
    if result["error"]:
        return
    name, kernel = planned["name"], planned["kernel"]
    files = []
    for file in result["files"]:
        output = None if file["loads_as"] is None else kernel["outputs"][file["loads_as"]]
        if output and output["load"] != "none":
            files.append({**output, "path": file["path"], "module": module_name(file["path"])})
    if files:
        request = {"preload": kernel["preload"], "files": files}
        finished, answer = children.run_helper(loading_helper, request, python, env, timeout, account)
        if not finished.ok:
            doing = answer["doing"] if answer else "starting"
            raise FleetError(f"Kernel {name} does not load. While {doing}, {python} {finished.explain()}")
        if not answer or answer["problems"] is None:
            raise FleetError(f"Kernel {name} ended the process that loaded it, which {finished.explain()}")
        refuse(f"Kernel {name} was built, but cannot be used.", answer["problems"])
    if self_test and kernel["self_test"]:
        finished = children.run([python, "-B", "-m", kernel["self_test"]], timeout, env, "/", account)
        if not finished.ok:
            raise FleetError(f"Kernel {name} failed its self-test. {kernel['self_test']} {finished.explain()}")
