"""Long work on a node, which the controller looks in on, so that it can say how far that is."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack
from typing import Any, Callable

from . import detached, durable, locks
from .errors import FleetError

LOOK_SECONDS = 15.0


def attend(note: str, ticket: str, is_done: Callable[[], bool], work: Callable[[], None]) -> bool:
    """Starts `work` unless it runs, and waits a while. Returns whether it is done, or raises its error.

    The work holds the lock on the folder of `note`, a file that keeps its error for the caller with this `ticket`.
    Another run has another ticket, and so tries again.
    """

    def working() -> dict[str, Any]:
        work()
        return {}

    def noting() -> None:
        try:
            detached.run(working)
            durable.remove(note)
        except FleetError as error:
            durable.write_json(note, [ticket, str(error)], 0o600)

    durable.make_folder(os.path.dirname(note))
    deadline = time.monotonic() + LOOK_SECONDS
    while True:
        with ExitStack() as held:
            try:
                held.enter_context(locks.locked(os.path.dirname(note), deadline - time.monotonic()))
            except FleetError:
                return False
            if is_done():
                durable.remove(note)
                return True
            whose, error = durable.read_json(note) or (None, "")
            if whose == ticket:
                durable.remove(note)
                raise FleetError(error)
            durable.write_json(note, [ticket, "The work on the node was killed before it ended. Run again."], 0o600)
            detached.leave_running(noting)  # which inherits the lock
