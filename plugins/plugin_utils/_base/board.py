"""What the hosts' workers tell each other through Ansible's folder for the run."""

from __future__ import annotations

import json
import secrets
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

from ...module_utils._base import digests, durable, locks
from ...module_utils._base.errors import FleetError

PATIENCE = 7 * 24 * 3600  # a lock dies with its worker, so only work keeps the others waiting


def run_folder() -> Path:
    """Ansible's temporary folder on the controller, which all hosts of a run share."""
    from ansible import constants

    return Path(constants.DEFAULT_LOCAL_TMP)  # type: ignore[attr-defined]


class FailedElsewhere(FleetError):
    """The work has failed on as many hosts as were to try it."""


class Board:
    def __init__(self, name: str) -> None:
        self.folder = run_folder() / f"board-{name}"
        self.folder.mkdir(exist_ok=True)

    def _path(self, topic: str, about: str) -> Path:
        return self.folder / f"{topic}-{digests.of_value(about)[:16]}"

    def turn(self, about: str) -> ContextManager[bool]:
        return locks.locked(str(self._path("lock", about)), PATIENCE)

    @contextmanager
    def turn_if_free(self, about: str) -> Iterator[bool]:
        with ExitStack() as held:
            try:
                is_ours = held.enter_context(locks.locked(str(self._path("lock", about)), 0))
            except FleetError:
                is_ours = False
            yield is_ours

    def post(self, topic: str, about: str, value: object) -> None:
        durable.write_json(f"{self._path(topic, about)}.json", [about, value], 0o600)

    def read(self, topic: str, about: str) -> Any:
        found = durable.read_json(f"{self._path(topic, about)}.json")
        return found and found[1]

    def all(self, topic: str) -> dict[str, Any]:
        return dict(json.loads(file.read_text()) for file in sorted(self.folder.glob(f"{topic}-*.json")))

    def once(self, about: str, work: Callable[[], object], attempts: int | None = None) -> Any:
        """One host works, and the others wait for its result. If it fails the next one tries, up to `attempts`."""
        with self.turn(about):
            if self.read("once", about) is None:
                failures = self.read("failures", about) or []
                if attempts and len(failures) >= attempts:
                    raise FailedElsewhere(failures[-1])
                try:
                    self.post("once", about, work())
                except FleetError as error:
                    self.post("failures", about, [*failures, str(error)])
                    raise
            return self.read("once", about)

    @property
    def password(self) -> str:
        return str(self.once("password", lambda: secrets.token_hex(24)))

    @contextmanager
    def paced(self, sender: str, size: int, bytes_a_second: float) -> Iterator[None]:
        """For sending `size` bytes. All workers together keep to the limit."""
        if not bytes_a_second:
            yield
            return
        with self.turn(f"pace of {sender}"):
            start = max(self.read("pace", sender) or 0, time.monotonic())
            end = start + size / bytes_a_second
            self.post("pace", sender, end)
        time.sleep(max(start - time.monotonic(), 0))
        yield
        time.sleep(max(end - time.monotonic(), 0))
