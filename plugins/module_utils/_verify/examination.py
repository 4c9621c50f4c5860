"""Waits for the committed release's server, and puts the checks' requests to it. The controller judges the answers."""

from __future__ import annotations

import base64
import math
import os
import time
from dataclasses import dataclass, field, replace
from typing import Any, Dict, List, Mapping, NoReturn, Optional

from .._base import ports, processes
from .._base.blanking import Blanker
from .._base.errors import FleetError, given, refuse, tail
from .._engine import tasks
from .._engine.client import Answer, Client, NoAnswer, NoModel
from .._engine.tasks import Task
from .._engine.traits import API_KEY
from .._launcher import launcher, tether
from .._probe import selection
from .._records.service import Intent
from .._slot import secrets, stops
from .._slot.slot import Slot
from .._supervisor.supervisor import Supervisor
from . import baseline, evidence, exposure, numerics, outcomes, reference
from .agreement import IF_MEANT, LAST_GOOD, Agreement, Probes, Step, Wanted
from .asking import SERIAL, Asker
from .baseline import Answers, Baseline
from .checks import Brief, brief, is_on_trial, judged, run_command
from .clients.talk import Subject
from .load import Load, Trial
from .reference import Fingerprint
from .speed import Pace

SIGN_OF_LIFE = 15
SIGN_OF_PROGRESS = 3  # seconds, after which a call returns between two steps
LOG_LINES = 40


@dataclass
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
    numbers: Optional[Answers] = None
    model: Optional[Fingerprint] = None
    rank: int = 0
    slowdown: Optional[float] = None  # of a new release, as a factor
    task: Optional[Task] = None
    heard: List[stops.News] = field(default_factory=list)
    steps_done: int = 0
    next_step: str = ""  # which a further call begins with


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
    records: bool = False  # its answers are to become a reference
    so_far: Optional[Findings] = None  # of the earlier calls. The node keeps nothing between them.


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
        self.is_new = is_on_trial(slot, self.release)
        self.is_serial = questions.is_serial or not self.is_new
        self.warnings: list[str] = []

    def run(self) -> Findings:
        """Returns with the answers, or when it is time for a sign of life. Fails at once if the server dies."""
        questions, so_far = self.questions, self.questions.so_far
        patience = min(questions.ready_timeout, SIGN_OF_LIFE)
        ready = bool(so_far) or processes.wait_until(self._is_ready, patience, interval=0.1)
        pid, start = (self.main.pid, self.main.start) if self.main else (None, None)
        found = so_far or Findings(self.release.id, ready, pid, start, "", heard=stops.read(self.slot.store))
        if ready and questions.planned_load:
            trial = Trial(self.client, questions.planned_load, self.server.args, self._model_card(), {})
            refuse("vllm_load cannot be used:", [each[:500] for each in self.blank(trial.obstacles())])
        if ready and questions.checks is not None:
            (self._inspect if self.server.is_headless else self._ask)(questions.checks, found)
            found.problems += [] if found.next_step else self._afterwards()
            found.answers, found.problems = self.blank(found.answers), self.blank(found.problems)
            if found.agreement:
                found.agreement.notes = self.blank(found.agreement.notes)
                found.agreement.problems = self.blank(found.agreement.problems)
        else:
            found.brief = brief(self.release, bool(self.held_key))
        return replace(found, log=self._log_tail())

    def endure(self, load: Load) -> dict[str, float]:
        """Returns what was measured, unless the server fails."""
        old = baseline.load(self.store, self.slot.service.last_good)
        trial, figures = Trial(self.client, load, self.server.args, self._model_card(), old.load if old else {}), {}
        is_cpu = self.release.platform == "cpu"
        try:
            figures = trial.run(lambda: None if is_cpu else selection.fullest(self.release.env, self.server.args))
            if trial.outcomes and self.questions.agreement and self.is_new and not trial.problems:
                self._compare_outcomes(trial, old, self.questions.agreement)
        except FleetError as error:
            trial.problems.append(f"{error}.")
        problems = [each[:500] for each in self.blank([*trial.problems, *self._afterwards()])]
        try:
            refuse(f"Release {self.release.id} failed under vllm_load:", problems)
        except FleetError as error:
            self._fail(str(error))
        return figures

    def _compare_outcomes(self, trial: Trial, old: Baseline | None, wanted: Wanted) -> None:
        own = baseline.load(self.store, self.release.id)
        if not own:
            return
        changes = own.numerics.changes_since(old.numerics) if old else []
        if old and not (wanted.expect_change or "model" in changes):
            asker = Asker(self.client, self.server.args, self.questions.request_timeout)
            may_differ = "weights" in changes or own.numerics.prompts_otherwise(old.numerics)
            found = outcomes.differences(trial.pairs(), not (may_differ or asker.has_dated_template()))
            trial.problems += [f"{each}\n{IF_MEANT}" for each in found]
        baseline.save(self.store, self.release.id, replace(own, load=trial.outcomes))

    def _ask(self, checks: list[dict[str, Any]], found: Findings) -> None:
        """Takes the steps that remain, or as many as fit before the operator should hear of it."""
        card, began, doing = self._model_card(), time.monotonic(), "Asking what the model does"
        found.next_step, found.last_good_speed = "", self.slot.service.speeds.get(self.slot.service.last_good or "")
        try:
            found.task = found.task or tasks.detect(self.client, self.questions.request_timeout)
            probes = self._probes(checks, card, found)
            steps = [Step("the checks", lambda: self._check(checks, found))]
            steps += [Step("its speed", lambda: self._measure(found))] * self.supervisor.runs_launcher
            steps += probes.steps() if probes else []
            for number, step in list(enumerate(steps, 1))[found.steps_done :]:
                doing, step_began = f"Verifying {step.name}", time.monotonic()
                if probes and found.speed:
                    probes.asker.tokens_per_second = found.speed.get("tokens_per_second") or math.inf
                step.run()
                if found.agreement:
                    found.agreement.seconds[step.name] = round(time.monotonic() - step_began, 2)
                found.steps_done = number
                if number < len(steps) and time.monotonic() - began > SIGN_OF_PROGRESS:
                    found.next_step = f"{steps[number].name} ({number + 1} of {len(steps)})"
                    return
            if probes:
                self._keep(probes, found)
        except FleetError as error:  # what follows would only wait for the same dead engine
            found.problems.append(f"{error}." if "probe" in error.details else f"{doing}: {error}.")
        if found.agreement:
            found.problems += found.agreement.problems
            found.agreement.problems = []

    def _check(self, checks: list[dict[str, Any]], found: Findings) -> None:
        for check in checks:
            is_due = given(found.task).value in check["tasks"] and not check.get("feature")
            try:
                found.answers.append(self._answer(check) if is_due else None)
            except FleetError as error:
                raise FleetError(f"Check {check['name']}: {error}", probe=check["name"]) from error

    def _measure(self, found: Findings) -> None:
        pace = Pace(self.slot, self.release, self.client, self.questions.request_timeout, given(found.task))
        found.speed = pace.measure(self.questions.min_tokens_per_second, self.questions.max_slowdown)
        found.slowdown = pace.slowdown
        found.problems += pace.problems

    def _probes(self, checks: list[dict[str, Any]], card: Mapping[str, Any], found: Findings) -> Probes | None:
        """None for a release that a rollback or a revert returns to, and for a server that was started by hand."""
        service, release, wanted = self.slot.service, self.release, self.questions.agreement
        features = [check for check in checks if check.get("feature")]
        is_return = service.attempt and not (self.is_new or (service.attempt.intent is Intent.RESTART and wanted))
        if is_return or not (self.supervisor.runs_launcher and (wanted or features)):
            return None
        source, old = baseline.latest(self.store, baseline.predecessors(self.slot) if self.is_new else [release.id])
        subject = Subject(
            baseline.numerics_of(self.store, release),
            numerics.read_checkpoint(baseline.model_folder(self.store, release), self.server.args),
            card,
            given(found.task),
            [check["name"] for check in features],
            base64.b64decode(next((check["speech"] for check in features if "speech" in check), "")),
            has_gpu=release.platform != "cpu",
            is_in_service=not self.is_new,
        )
        if old and not self.is_new:  # its own, so no other words for its model may excuse other answers
            old = replace(old, numerics=replace(subject.known, prompting=old.numerics.prompting))
        asker = Asker(self.client, self.server.args, self.questions.request_timeout, is_serial=self.is_serial)
        against = LAST_GOOD if source in (None, service.last_good) else f"the earlier release {source}"
        probes = Probes(asker, subject, old, wanted, against)
        if found.agreement and found.numbers:
            probes.resume(found.agreement, found.numbers.baseline)
        found.agreement, found.numbers = probes.found, Answers(baseline.setup_of(release), probes.own)
        return probes

    def _keep(self, probes: Probes, found: Findings) -> None:
        old, own = probes.old, probes.own
        if self.questions.records:
            found.model = reference.fingerprint(baseline.model_folder(self.store, self.release), self.server.args)
            if old:  # a server in service gets no long prompt
                own.long, own.ledger_lines = old.long, old.ledger_lines
        if self.is_new and probes.compares and not probes.found.problems:
            last_good = self.slot.kept_release(self.slot.service.last_good)
            if own.has_numbers and not (old and old.has_numbers) and last_good and last_good.server:
                probes.found.notes.append("Not compared with the last good release, whose answers are not known")
            baseline.save(self.store, self.release.id, own)

    def _inspect(self, checks: list[dict[str, Any]], found: Findings) -> None:
        """A rank that its head speaks for takes no request, and still has processes, files and a log."""
        found.answers = [self._answer(check) if "inspect" in check else None for check in checks]
        found.rank = given(self.server.rank).number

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
        except (NoModel, NoAnswer) as error:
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
            return dict(self._send(check["request"], timeout))
        return {name: self._send(request, timeout) for name, request in check["requests"]}

    def _send(self, request: Mapping[str, Any], timeout: float) -> Answer:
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
            is_return = bool(self.slot.service.attempt) and not self.is_new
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
