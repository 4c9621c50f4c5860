"""A run's line to one node. It outlasts a lost connection, and a run that died while it held the node."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any, Callable, Protocol

from ansible.errors import AnsibleConnectionFailure

from ...module_utils._base.errors import FleetError
from ...module_utils._operations.calls import Call, Verb
from ...module_utils._slot.holder import Run
from ...module_utils._store import codec
from ...module_utils._verify.examination import SIGN_OF_LIFE, Findings, Questions
from ...module_utils._verify.load import Load
from .._inputs import loads
from .._inputs.settings import Settings
from .._judge import verification
from . import runs

RECONNECT_SECONDS = 30
LEASE_SECONDS = 120  # without a call, after which a run on another controller counts as dead
PAUSE = 3


class Action(Protocol):
    def call(self, args: dict[str, Any], module: str | None = None) -> dict[str, Any]: ...
    def stage(self, args: dict[str, Any]) -> dict[str, Any]: ...
    def build(self, args: dict[str, Any]) -> dict[str, Any]: ...
    def say(self, text: str, color: str | None = None) -> None: ...
    def forget_connection(self) -> None: ...
    def find(self, name: str, /) -> str: ...


class Link:
    def __init__(self, action: Action, run: Run, settings: Settings, secrets: object, reconnects: bool) -> None:
        """A node that has not answered yet is not waited for."""
        self.action, self.run, self.settings, self.secrets, self.reconnects = action, run, settings, secrets, reconnects

    def ask(self, verb: Verb, **parts: Any) -> dict[str, Any]:
        def send() -> dict[str, Any]:
            call = Call(verb, self.settings.state_dir, self.run, self.settings.patience, **parts)
            return self.action.call({"call": codec.encode(call), "secrets": self.secrets})

        return self._taking_over(send)

    def wait(self, switched: dict[str, Any], questions: Questions, began: float) -> Findings:
        """From the answer of a switch that `began` then, to the findings of its server once that is ready."""

        def again(pid: int | None, timeout: float) -> Findings:
            answer = self.ask(Verb.EXAMINE, questions=replace(questions, pid=pid, ready_timeout=timeout))
            return codec.decode(Findings, answer["findings"])

        loading_since = max(began, time.monotonic() - SIGN_OF_LIFE)  # the drain and the stop do not count
        first = codec.decode(Findings, switched["findings"])
        return verification.wait(first, again, self.action.say, loading_since, self.settings.ready_timeout)

    def endure(self, load: Load, questions: Questions) -> dict[str, float]:
        self.action.say(f"under load, for at most {load.timeout:g} s")
        return dict(self.ask(Verb.ENDURE, load=loads.with_lines(load, self.action.find), questions=questions)["load"])

    def stage(self, options: dict[str, Any]) -> dict[str, Any]:
        given = {**options, **vars(self.settings.patience), "secrets": self.secrets}
        return self._taking_over(lambda: self.action.stage({**given, "run": codec.encode(self.run)}))

    def build(self, **options: Any) -> dict[str, Any]:
        return self._reconnecting(lambda: self.action.build({**options, "state_dir": self.settings.state_dir}))

    def _taking_over(self, send: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A run that shows a sign of life keeps the node, and its name is in the error."""
        last_idle = 0.0
        while True:
            try:
                return self._reconnecting(send)
            except FleetError as error:
                if "held_by" not in error.details:
                    raise
                other, idle = codec.decode(Run, error.details["held_by"]), error.details["idle"]
                is_alive = runs.is_alive(other)
                if is_alive or (is_alive is None and idle <= last_idle):
                    raise
            if is_alive is False or idle >= LEASE_SECONDS:
                self.action.say(f"taking over from the run of {other.who}, which has ended")
                self.run, last_idle = replace(self.run, replaces=other.id), 0
                continue
            if not last_idle:
                self.action.say(f"held by the run of {other.who}: waiting up to {LEASE_SECONDS - idle:.0f} s for it")
            last_idle = idle
            time.sleep(PAUSE)

    def _reconnecting(self, send: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        deadline = None
        while True:
            try:
                return send()
            except AnsibleConnectionFailure:
                self.action.forget_connection()
                if not self.reconnects or (deadline and time.monotonic() >= deadline):
                    raise
            if deadline is None:
                self.action.say(f"the connection was lost: trying again for {RECONNECT_SECONDS} s")
                deadline = time.monotonic() + RECONNECT_SECONDS
            time.sleep(PAUSE)
