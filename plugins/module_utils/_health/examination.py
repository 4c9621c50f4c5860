"""Waits for the committed release's server, and puts the checks' requests to it. The controller judges the answers."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Dict, List, Mapping, NoReturn, Optional

from .._base import ports, processes
from .._base.blanking import Blanker
from .._base.errors import FleetError, tail
from .._engine import tasks
from .._engine.client import Client
from .._engine.tasks import Task
from .._engine.traits import API_KEY
from .._slot import launcher, recheck, secrets
from .._slot.slot import Slot
from .._supervisor.supervisor import Supervisor
from . import commands, evidence, logs, speed
from .brief import Brief, brief

SIGN_OF_LIFE = 15
LOG_LINES = 40


@dataclass(frozen=True)
class Questions:
    release: Optional[str]
    pid: Optional[int]  # the process that must answer
    checks: Optional[List[Dict[str, Any]]]  # None only waits
    ready_timeout: float
    request_timeout: float


@dataclass(frozen=True)
class Findings:
    release: str
    ready: bool
    pid: Optional[int]
    start: Optional[int]
    log: str
    brief: Optional[Brief] = None
    answers: List[Optional[Dict[str, Any]]] = field(default_factory=list)  # None for a check of another task
    problems: List[str] = field(default_factory=list)
    speed: Optional[Dict[str, float]] = None
    last_good_speed: Optional[Dict[str, float]] = None


class Examination:
    def __init__(self, slot: Slot, questions: Questions, todays: Mapping[str, str], key: str | None = None) -> None:
        """`key` is sent in place of the one that the node holds. Today's secrets are only blanked."""
        self.slot, self.store, self.questions = slot, slot.store, questions
        committed, supervisor = slot.service.release, slot.supervisor
        if not (committed and supervisor and supervisor.serves_here):
            raise FleetError(f"{slot.store.folder} has no server to verify. Deploy first, or correct vllm_state_dir.")
        if questions.release not in (None, committed):
            raise FleetError(f"Release {committed} is committed here, and not {questions.release}.")
        self.release, self.supervisor, self.server = recheck.judged(slot, committed), supervisor, supervisor.server
        self.held_key = secrets.load(self.store).get(API_KEY)
        self.blank = Blanker(todays, *secrets.known(self.store))
        self.client = Client(self.server, key or self.held_key)
        self.main = supervisor.main()
        self.since = slot.service.started_at

    def run(self) -> Findings:
        """Returns with the answers, or when it is time for a sign of life. Fails at once if the server dies."""
        ready = processes.wait_until(self._is_ready, min(self.questions.ready_timeout, SIGN_OF_LIFE), interval=0.1)
        if ready and self.questions.checks is not None:
            more = self._ask(self.questions.checks)
        else:
            more = {"brief": brief(self.release, bool(self.held_key))}
        pid, start = (self.main.pid, self.main.start) if self.main else (None, None)
        return Findings(self.release.id, ready, pid, start, self._log_tail(), **more)

    def _ask(self, checks: list[dict[str, Any]]) -> dict[str, Any]:
        self.client.model = self._model()
        answers, problems, measured, doing = [], [], None, "Asking what the model does"
        try:
            task = tasks.detect(self.client, self.questions.request_timeout)
            for check in checks:
                doing = f"Check {check['name']}"
                answers.append(self._answer(check) if task.value in check["tasks"] else None)
            doing = "Measuring the speed"
            if self.supervisor.runs_launcher and task is Task.GENERATE:
                measured = speed.measure(self.client, self.questions.request_timeout)
        except FleetError as error:  # what follows would only wait for the same dead engine
            problems.append(f"{doing}: {error}.")
        problems += self._afterwards()
        return {
            "answers": self.blank(answers),
            "problems": self.blank(problems),
            "speed": measured,
            "last_good_speed": self.slot.service.speeds.get(self.slot.service.last_good or ""),
        }

    def _is_alive(self) -> bool:
        return self.questions.pid in (None, self.main and self.main.pid) and self.supervisor.still_runs(self.main)

    def _is_ready(self) -> bool:
        if not self._is_alive():
            self._fail("The server is not running: its process has ended.")
        if not ports.listeners(self.server.host, self.server.port):
            return False
        if self.supervisor.runs_launcher:
            ports.refuse_strays(self.server.host, self.server.port, self.supervisor.members())
        return self.client.is_healthy(5)

    def _model(self) -> str:
        answer = self.client.send({"path": "/v1/models"}, self.questions.request_timeout)
        if answer["status"] in (401, 403):
            raise FleetError(
                f"Authentication failed: the server refuses the key ({answer['status']}). Check vllm_api_key."
            )
        try:
            return str(answer["body"]["data"][0]["id"])
        except (TypeError, LookupError):
            self._fail(
                f"/v1/models names no model. It answered {answer['status']}: {self.blank(str(answer['body']))[:300]}"
            )

    def _answer(self, check: Mapping[str, Any]) -> dict[str, Any]:
        timeout = check.get("timeout", self.questions.request_timeout)
        if "command" in check:
            return commands.run(check["command"], self.client, timeout)
        if "inspect" in check:
            return {"processes": evidence.witnessed(self.store, self.supervisor.members())}
        if "request" in check:
            return self.client.send(check["request"], timeout)
        return {name: self.client.send(request, timeout) for name, request in check["requests"]}

    def _afterwards(self) -> list[str]:
        alive = self.client.is_healthy(10) and self._is_alive()
        problems = [] if alive else ["The process that was started no longer answers /health after these requests."]
        if not self.supervisor.runs_launcher:
            return problems
        if alive and self.main:
            seen = evidence.witnessed(self.store, self.supervisor.members())
            problems += [
                *evidence.identity_problems(self.release, self.main, seen),
                *evidence.address_problems(self.server),
            ]
            # Its supervisor may have restarted it since the deploy, and an earlier process's log is not its own.
            self.since = max(self.since, os.path.getmtime(self.store.path("run", launcher.STARTED)))
        try:
            launcher.check_files(self.slot.state, self.release)
        except FleetError as error:
            problems.append(str(error))
        return [*problems, *logs.problems(self.supervisor.log(self.since), self.release, self.blank)]

    def _log_tail(self) -> str:
        return log_tail(self.supervisor, self.blank, self.since)

    def _fail(self, message: str) -> NoReturn:
        raise FleetError(f"{message}\nThe end of its log:\n{self._log_tail()}")


def log_tail(supervisor: Supervisor, blank: Blanker, since: float, lines: int = LOG_LINES) -> str:
    """Secrets are blanked before any line is cut."""
    return tail(blank("\n".join(supervisor.log_tail(lines, since))), lines)
