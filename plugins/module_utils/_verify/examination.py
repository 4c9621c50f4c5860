"""Waits for the committed release's server, and puts the checks' requests to it. The controller judges the answers."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any, Dict, List, Mapping, NoReturn, Optional

from .._base import ports, processes
from .._base.blanking import Blanker
from .._base.errors import FleetError, given, refuse, tail
from .._engine import tasks
from .._engine.client import Client, NoAnswer, NoModel
from .._engine.traits import API_KEY
from .._launcher import launcher, tether
from .._probe import selection
from .._slot import secrets
from .._slot.slot import Slot
from .._supervisor.supervisor import Supervisor
from . import evidence, exposure
from .agreement import Agreement, Wanted, reach
from .asking import SERIAL, Asker
from .checks import Brief, brief, is_on_trial, judged, run_command
from .load import Load, Trial
from .speed import Pace

SIGN_OF_LIFE = 15
LOG_LINES = 40


@dataclass(frozen=True)
class Questions:
    release: Optional[str]
    pid: Optional[int]  # the process that must answer
    checks: Optional[List[Dict[str, Any]]]  # None only waits
    ready_timeout: float
    request_timeout: float
    agreement: Optional[Wanted] = None
    min_tokens_per_second: Optional[float] = None
    max_slowdown: Optional[float] = None  # None is the default, which holds only for the same model and flags
    is_serial: bool = False  # a new release too gets one prompt at a time
    planned_load: Optional[Load] = None  # is not sent, but refused if the server could not take it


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
    agreement: Optional[Agreement] = None
    rank: int = 0
    slowdown: Optional[float] = None  # of a new release, as a factor


class Examination:
    def __init__(self, slot: Slot, questions: Questions, todays: Mapping[str, str], key: str | None = None) -> None:
        """`key` is sent in place of the one that the node holds. Today's secrets are only blanked."""
        self.slot, self.store, self.questions = slot, slot.store, questions
        committed, supervisor = slot.service.release, slot.supervisor
        if not (committed and supervisor and supervisor.serves_here):
            raise FleetError(f"{slot.store.folder} has no server to verify. Deploy first, or correct vllm_state_dir.")
        if questions.release not in (None, committed):
            raise FleetError(f"Release {committed} is committed here, and not {questions.release}.")
        self.release, self.supervisor, self.server = judged(slot, committed), supervisor, supervisor.server
        self.held_key = secrets.load(self.store).get(API_KEY)
        self.blank = Blanker(todays, *secrets.known(self.store))
        self.client = Client(self.server, key or self.held_key)
        self.main = supervisor.main()
        self.since = slot.service.started_at
        self.is_serial = questions.is_serial or not is_on_trial(slot, self.release)
        self.warnings: list[str] = []

    def run(self) -> Findings:
        """Returns with the answers, or when it is time for a sign of life. Fails at once if the server dies."""
        ready = processes.wait_until(self._is_ready, min(self.questions.ready_timeout, SIGN_OF_LIFE), interval=0.1)
        if ready and self.questions.planned_load:
            trial = Trial(self.client, self.questions.planned_load, self.server.args, self._model_card())
            refuse("vllm_load cannot be used:", [each[:500] for each in self.blank(trial.obstacles())])
        if ready and self.questions.checks is not None:
            more = (self._inspect if self.server.is_headless else self._ask)(self.questions.checks)
        else:
            more = {"brief": brief(self.release, bool(self.held_key))}
        pid, start = (self.main.pid, self.main.start) if self.main else (None, None)
        return Findings(self.release.id, ready, pid, start, self._log_tail(), **more)

    def endure(self, load: Load) -> dict[str, float]:
        """Returns what was measured, unless the server fails."""
        trial, figures = Trial(self.client, load, self.server.args, self._model_card()), {}
        is_cpu = self.release.platform == "cpu"
        try:
            figures = trial.run(lambda: None if is_cpu else selection.fullest(self.release.env, self.server.args))
        except FleetError as error:
            trial.problems.append(f"{error}.")
        problems = [each[:500] for each in self.blank([*trial.problems, *self._afterwards()])]
        try:
            refuse(f"Release {self.release.id} failed under vllm_load:", problems)
        except FleetError as error:
            self._fail(str(error))
        return figures

    def _ask(self, checks: list[dict[str, Any]]) -> dict[str, Any]:
        card, timeout, wanted = self._model_card(), self.questions.request_timeout, self.questions.agreement
        answers, measured, slowdown, agreement, doing = [], None, None, None, "Asking what the model does"
        problems: list[str] = []
        last_good_speed = self.slot.service.speeds.get(self.slot.service.last_good or "")
        try:
            task = tasks.detect(self.client, timeout)
            for check in checks:
                doing = f"Check {check['name']}"
                answers.append(self._answer(check) if task.value in check["tasks"] else None)
            doing = "Measuring the speed"
            if self.supervisor.runs_launcher:
                pace = Pace(self.slot, self.release, self.client, timeout, task)
                measured = pace.measure(self.questions.min_tokens_per_second, self.questions.max_slowdown)
                slowdown, problems = pace.slowdown, pace.problems
            doing = "Comparing its answers"
            if self.supervisor.runs_launcher and wanted:
                asker = Asker(self.client, self.server.args, timeout, is_serial=self.is_serial)
                agreement = reach(self.slot, self.release, asker, card, task, wanted)
        except FleetError as error:  # what follows would only wait for the same dead engine
            problems.append(f"{doing}: {error}.")
        if agreement:
            problems += agreement.problems
        problems += self._afterwards()
        return {
            "answers": self.blank(answers),
            "problems": self.blank(problems),
            "speed": measured,
            "slowdown": slowdown,
            "last_good_speed": last_good_speed,
            "agreement": agreement and replace(agreement, notes=self.blank(agreement.notes), problems=[]),
        }

    def _inspect(self, checks: list[dict[str, Any]]) -> dict[str, Any]:
        """A rank that its head speaks for takes no request, and still has processes, files and a log."""
        answers = [self._answer(check) if "inspect" in check else None for check in checks]
        problems, number = self._afterwards(), given(self.server.rank).number
        return {"answers": self.blank(answers), "problems": self.blank(problems), "rank": number}

    def _is_alive(self) -> bool:
        return self.questions.pid in (None, self.main and self.main.pid) and self.supervisor.still_runs(self.main)

    def _is_ready(self) -> bool:
        if not self._is_alive():
            why = tether.why_restarted(self.store, self.questions.pid or (self.main and self.main.pid))
            if why:
                self._fail(f"The server was stopped, because {why}.")
            self._fail("The server is not running: its process has ended.")
        if self.server.is_headless:
            return bool(self.main and not tether.is_waiting(self.store, self.main) and self._witnessed())
        if not ports.listeners(self.server.host, self.server.port):
            return False
        if self.supervisor.runs_launcher:
            ports.refuse_strays(self.server.host, self.server.port, self.supervisor.members())
        return self.client.is_healthy(5)

    def _model_card(self) -> dict[str, Any]:
        try:
            card = self.client.model_card(self.questions.request_timeout)
        except NoModel as error:
            self._fail(self.blank(str(error))[:350])
        self.client.model = card["id"]
        return card

    def _answer(self, check: Mapping[str, Any]) -> dict[str, Any]:
        timeout = check.get("timeout", self.questions.request_timeout)
        if "command" in check:
            return run_command(check["command"], self.client, timeout, check.get("files"))
        if "inspect" in check:
            return {"processes": self._witnessed()}
        if "request" in check:
            return self._send(check["request"], timeout)
        return {name: self._send(request, timeout) for name, request in check["requests"]}

    def _send(self, request: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        if self.is_serial:
            return tasks.send_singly(self.client, request, timeout)
        try:
            return self.client.send(request, timeout)
        except NoAnswer as error:
            if tasks.is_batch(request):
                raise NoAnswer(f"several texts at once got no answer. {SERIAL}.\n{error}") from error
            raise

    def _witnessed(self) -> list[dict[str, Any]]:
        return evidence.witnessed(self.store, self.supervisor.members())

    def _afterwards(self) -> list[str]:
        """What is wrong with the server, now that it has had requests."""
        alive = (self.server.is_headless or self.client.is_healthy(10)) and self._is_alive()
        problems = [] if alive else ["The process that was started no longer answers /health after these requests."]
        if not self.supervisor.runs_launcher:
            return problems
        if alive and self.main:
            problems += [
                *evidence.identity_problems(self.release, self.supervisor.vllm_process(self.main), self._witnessed()),
                *evidence.address_problems(self.server),
            ]
            if self.held_key and not self.server.is_headless:
                problems += exposure.route_problems(self.store, self.client, self.questions.request_timeout)
                keys = secrets.keys(secrets.load(self.store))
                problems += exposure.key_problems(self.server, keys, self.questions.request_timeout)
            is_return = bool(self.slot.service.attempt) and not is_on_trial(self.slot, self.release)
            open_ports, warnings = exposure.open_ports(self.store, self.release, self.supervisor.members(), is_return)
            problems += open_ports
            self.warnings += warnings
            # Its supervisor may have restarted it since the deploy, and an earlier process's log is not its own.
            self.since = max(self.since, os.path.getmtime(self.store.path("run", launcher.STARTED)))
        try:
            launcher.check_files(self.slot.state, self.release)
        except FleetError as error:
            problems.append(str(error))
        return [*problems, *evidence.log_problems(self.supervisor.log(self.since), self.release, self.blank)]

    def _log_tail(self) -> str:
        return log_tail(self.supervisor, self.blank, self.since)

    def _fail(self, message: str) -> NoReturn:
        raise FleetError(f"{message}\nThe end of its log:\n{self._log_tail()}")


def log_tail(supervisor: Supervisor, blank: Blanker, since: float, lines: int = LOG_LINES) -> str:
    """Secrets are blanked before any line is cut."""
    return tail(blank("\n".join(supervisor.log_tail(lines, since))), lines)
