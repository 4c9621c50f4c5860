"""Work that must not end with the SSH session that asked for it."""

from __future__ import annotations

import inspect
import json
import os
import select
import sys
import traceback
from typing import Any, Callable

from .errors import FleetError
from .module import explain


def run(work: Callable[[], dict[str, Any]], meanwhile: Callable[[], object] = tuple) -> dict[str, Any]:
    """Run `work` in a session of its own and wait for it. If we are killed, or `meanwhile` raises, it goes on."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(reader)
            _detach()
            answer = json.dumps(_outcome(work))
            with open(writer, "w", encoding="utf-8") as stream:
                stream.write(answer)
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, encoding="utf-8") as stream:
        while not select.select([stream], [], [], 0.5)[0]:
            meanwhile()
        text = stream.read()
    if not text:
        raise FleetError("The work on the node was killed before it ended. Run again, which finishes or undoes it.")
    outcome = json.loads(text)
    if "error" in outcome:
        raise FleetError(outcome["error"], **outcome["details"])
    return dict(outcome["result"])


def keep_sources() -> None:
    """For work that goes on after this module has ended: Ansible then deletes our files, and a start needs some."""
    for name, module in list(sys.modules.items()):
        if name.startswith(__name__.rsplit(".", 2)[0] + ".") and not hasattr(module, "__path__"):
            inspect.getsource(module)  # which remembers it


def leave_running(work: Callable[[], None]) -> None:
    """Start `work` in a session of its own, to go on after this module has ended."""
    keep_sources()
    child = os.fork()
    if child == 0:
        try:
            _detach()
            os.chdir("/")
            work()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def _detach() -> None:
    os.setsid()
    if os.fork():
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)


def _outcome(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"result": work()}
    except FleetError as error:
        return {"error": str(error), "details": error.details}
    except OSError as error:
        return {"error": explain(error), "details": {}}
    except Exception:  # a bug of ours, which the parent could not otherwise show
        return {"error": traceback.format_exc(), "details": {}}
