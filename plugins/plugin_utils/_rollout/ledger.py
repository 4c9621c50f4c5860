"""Where a run keeps its plan and its hosts' outcomes: in Ansible's own folder for the run, which it deletes.

Each task runs in a process of its own. Facts would do too, but Ansible would template the whole fleet's for each host.
"""

from __future__ import annotations

import json
from pathlib import Path

from ...module_utils._base import digests
from ...module_utils._store import codec
from .._base.board import run_folder
from .outcome import Outcome
from .plan import Plan


class Ledger:
    def __init__(self) -> None:
        self.folder = run_folder() / "fleetops-vllm-rollout"
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def _file(self, kind: str, host: str = "") -> Path:
        return self.folder / f"{kind}-{digests.of_value(host)[:32]}"

    def plan(self) -> Plan:
        file = self._file("plan")
        return codec.decode(Plan, json.loads(file.read_bytes())) if file.exists() else Plan()

    def outcome(self, host: str) -> Outcome | None:
        file = self._file("outcome", host)
        return codec.decode(Outcome, json.loads(file.read_bytes())) if file.exists() else None

    def save(self, record: Plan | Outcome) -> None:
        file = self._file("outcome", record.host) if isinstance(record, Outcome) else self._file("plan")
        new = file.with_suffix(".new")  # a replica's hosts read each other's, also while they are written
        new.write_text(json.dumps(codec.encode(record)))
        new.replace(file)

    def members(self, node: Outcome) -> list[Outcome]:
        """Of its replica, with `node` itself."""
        return [node if host == node.host else self.outcome(host) or Outcome(host) for host in node.members]

    def post(self, host: str) -> Path:
        """Of its sentry."""
        return self._file("post", host)

    def listen_for_hooks(self) -> None:
        """Says that `note_unreachable` will be called, so that Ansible may go on past such a task."""
        self._file("listening").touch()

    @property
    def listens_for_hooks(self) -> bool:
        return self._file("listening").exists()

    def note_unreachable(self, host: str, message: str) -> None:
        if not self._file("hook", host).exists():
            self._file("hook", host).write_text(message, encoding="utf-8")

    def pop_unreachable(self, host: str) -> str | None:
        file = self._file("hook", host)
        message = file.read_text(encoding="utf-8") if file.exists() else None
        file.unlink(missing_ok=True)
        return message
