"""A run's line to one node. It outlasts a lost connection, and a run that died while it held the node."""

from __future__ import annotations

import copy
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Concatenate, ParamSpec, Protocol, Sequence, TypeVar, cast, get_type_hints

from ansible.errors import AnsibleConnectionFailure
from ansible.utils.display import Display

from ...module_utils._base.errors import FleetError, given
from ...module_utils._operations import acceptance, status
from ...module_utils._operations.calls import Call
from ...module_utils._operations.stage import Answer
from ...module_utils._operations.visit import Visit, answer_of
from ...module_utils._records.calls import Event, Expected, Said
from ...module_utils._records.request import Request
from ...module_utils._slot.holder import Run
from ...module_utils._store import codec
from ...module_utils._verify.examination import SIGN_OF_LIFE, Findings, Questions
from ...module_utils._verify.load import Load
from ...module_utils._verify.snapshot import Snapshot
from .._inputs import loads
from .._inputs.variables import Variables
from .._judge import verification
from .._supply import kernels, needs
from .._supply.transfer import Line
from . import runs, sentry, wording
from .outcome import Outcome

RECONNECT_SECONDS = 30
LEASE_SECONDS = 120  # without a call, after which a run on another controller counts as dead
PAUSE = 3
SENTRY_SECONDS = 24 * 3600


P = ParamSpec("P")
T = TypeVar("T")


class Action(Line, sentry.Caller, Protocol):
    @property
    def variables(self) -> Variables: ...
    @property
    def check_mode(self) -> bool: ...
    def forget_connection(self) -> None: ...


class Link:
    def __init__(self, line: Action, node: Outcome, has_secrets: bool, reconnects: bool) -> None:
        """A node that has not answered yet is not waited for."""
        self.line, self.node, self.settings, self.reconnects = line, node, given(node.settings), reconnects
        self.say, self.variables, self.check_mode = line.say, line.variables, line.check_mode
        self.secrets = line.variables.sealed() if has_secrets else None
        self.run = replace(runs.this_run(line.task_vars), host=line.host)
        self.event: Event | None = None

    @property
    def expected(self) -> Expected:
        return Expected(self.settings.python, self.settings.env, self.settings.host, self.settings.port)

    def ask(self, operation: Callable[Concatenate[Visit, P], T], *arguments: P.args, **__: P.kwargs) -> T:
        """Run one of the node's operations there."""

        token, began = uuid.uuid4().hex, time.monotonic()

        def send() -> T:
            outcome = self.line.call(self._options(operation, arguments, token))
            self._pass_on(outcome["said"])
            return cast(T, answer_of(get_type_hints(operation)["return"], outcome))

        while True:
            try:
                return self._taking_over(send)
            except FleetError as error:
                if "draining" not in error.details:
                    raise
                left, limit = wording.counted(error.details["draining"], "request"), self.settings.drain_timeout
                self.say(f"draining, {time.monotonic() - began:.0f} s of at most {limit:g}: {left} still running")

    def noting(self, event: Event) -> Link:
        """For a call that also writes the node's history."""
        noting = copy.copy(self)
        noting.event = event
        return noting

    def wait(
        self,
        questions: Questions,
        examine: Callable[[Visit, Questions], Findings] = acceptance.examine,
        first: Findings | None = None,
        began: float | None = None,
    ) -> Findings:
        """The findings of a server once it is ready. A switch that `began` then has brought the `first` ones."""

        def ask(asked: Questions) -> Findings:
            return self.ask(examine, asked)

        now = time.monotonic()
        loading_since = max(began or now, now - SIGN_OF_LIFE)  # the drain and the stop do not count
        return verification.wait(first or ask(questions), questions, ask, self.say, loading_since)

    def endure(self, load: Load, questions: Questions) -> dict[str, float]:
        self.say(f"under load, for at most {load.timeout:g} s")
        return self.ask(acceptance.endure, questions, loads.with_lines(load, self.line.find))

    def stage(self, request: Request) -> Answer:
        options = {"patience": codec.encode(self.settings.patience), "secrets": self.secrets}
        return self._taking_over(lambda: needs.stage(self.line, request, run=codec.encode(self.run), **options))

    def build(self, **options: Any) -> dict[str, Any]:
        return self._reconnecting(lambda: kernels.build(self.line, {**options, "state_dir": self.settings.state_dir}))

    def to(self, peer: str) -> Link:
        """For a look at a host that the run leaves out, in a task that is delegated to it."""
        theirs, hasty = self.variables.of(peer), copy.copy(self)
        state_dir = (theirs if "vllm_state_dir" in theirs.task_vars else self.variables)["vllm_state_dir"]
        hasty.settings, hasty.secrets, hasty.reconnects = replace(self.settings, state_dir=state_dir), None, False
        return hasty

    def place_sentry(self, post: Path, seen: Snapshot) -> None:
        sentry.place(post, self.line, self._options(status.stand_sentry, (seen, SENTRY_SECONDS), ""))

    def _options(self, operation: Callable[..., object], arguments: Sequence[object], token: str) -> dict[str, Any]:
        state_dir, patience = self.settings.state_dir, self.settings.patience
        call = Call(operation.__name__, list(arguments), self.run, patience, token, self.event)
        return {"state_dir": state_dir, "call": codec.encode(call), "secrets": self.secrets}

    def _pass_on(self, encoded: object) -> None:
        said = codec.decode(Said, encoded)
        for warning in said.warnings:
            Display().warning(f"[{self.node.host}] {warning}")
        for note in said.notes:
            self.say(note, color="yellow")
        self.node.notes += said.notes

    def _taking_over(self, send: Callable[[], T]) -> T:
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
                self.say(f"taking over from the run of {other.who}, which has ended")
                self.run, last_idle = replace(self.run, replaces=other.id), 0
                continue
            if not last_idle:
                self.say(f"held by the run of {other.who}: waiting up to {LEASE_SECONDS - idle:.0f} s for it")
            last_idle = idle
            time.sleep(PAUSE)

    def _reconnecting(self, send: Callable[[], T]) -> T:
        deadline = None
        while True:
            try:
                return send()
            except AnsibleConnectionFailure:
                self.line.forget_connection()
                if not self.reconnects or (deadline and time.monotonic() >= deadline):
                    raise
            if deadline is None:
                self.say(f"the connection was lost: trying again for {RECONNECT_SECONDS} s")
                deadline = time.monotonic() + RECONNECT_SECONDS
            time.sleep(PAUSE)
