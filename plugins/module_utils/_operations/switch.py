"""Stop, commit and start: one locked operation for every intent, which outlives its SSH session."""

from __future__ import annotations

import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Dict, Iterator, Optional

from .._base import ports, processes
from .._base.errors import FleetError, refuse
from .._engine.traits import API_KEY
from .._files.changes import Changes, base_changes
from .._files.survey import SERVICE, Survey
from .._launcher import draining, launcher_files
from .._probe import gpus
from .._records.calls import Inquiry, Switch
from .._records.phases import Phase
from .._records.service import Attempt, Intent
from .._slot import credentials, reserve, secrets, staged
from .._slot.slot import Slot
from .._slot.staged import TakesBack
from .._store import releases
from .._store.blobs import Blobs
from .._supervisor import accounts
from .._supervisor.registry import serves
from .._verify import exposure, old_server
from .._verify.examination import Findings, Questions
from . import acceptance, as_found, edits, migration, models, obstacles, rehearsal, retention, revert, todo
from .server import needed_paths
from .visit import Visit


@dataclass(frozen=True)
class Switched:
    pid: Optional[int] = None  # of a server that this call has started
    seconds: Dict[str, float] = field(default_factory=dict)
    findings: Optional[Findings] = None


def leave(visit: Visit, asked: Optional[Switch]) -> None:
    """Take the node, and note that it leaves service. For a switch, only if another run has not overtaken it."""
    with visit.slot() as slot:
        if asked:
            staged.load(slot, asked.release, asked.intent)
        if visit.store.exists:
            visit.take()
            slot.leave()


def switch(visit: Visit, asked: Switch, questions: Optional[Questions]) -> Switched:
    """With `questions` it goes on to a first look at the new server, which for a quick one is the only look."""
    switched = visit.outliving(Switched, lambda: _switch(visit, asked))
    if questions is None:
        return switched
    return replace(switched, findings=acceptance.examine(visit, replace(questions, pid=switched.pid)))


def _switch(visit: Visit, asked: Switch) -> Switched:
    with visit.slot_after_drain(asked.drain_timeout) as slot, visit.store.blobs() as blobs:
        if _is_repeated(slot, asked):
            return Switched()
        switching = _Switching(visit, slot, blobs, asked)
        visit.take()
        with visit.attending():
            if asked.restarts:
                return switching.restart()
            switching.begin()
            switching.take_keys()
            return Switched()


def _is_repeated(slot: Slot, asked: Switch) -> bool:
    """The same call, whose answer was lost with its connection."""
    attempt = slot.service.attempt
    is_same = bool(asked.token and attempt and attempt.token == asked.token)
    return is_same and slot.phase is Phase.STARTED and staged.peek(slot, asked.release) is None


class _Switching:
    def __init__(self, visit: Visit, slot: Slot, blobs: Blobs, asked: Switch) -> None:
        self.visit, self.slot, self.store, self.blobs, self.asked = visit, slot, slot.store, blobs, asked
        self.entry = entry = staged.load(slot, asked.release, asked.intent)
        self.release, server = entry.release, entry.release.server
        # A new driver may have given the GPUs to another group since this release was recorded.
        self.server = server and replace(server, groups=gpus.device_groups(self.release.platform))
        self.is_revert = entry.intent is Intent.REVERT
        self.secrets = revert.secrets_at_switch(slot, entry, visit.secrets)

    def restart(self) -> Switched:
        self.changes = self._changes()
        self._check()
        self._know_old_release()
        with drained(self.visit, self.slot, self.asked.drain_timeout):
            began = time.monotonic()
            self.begin()
            self.slot.stop(successor=self.server)
        if self.asked.only_stops:
            return self._stage_the_rest()
        stopped = time.monotonic()
        self._self_test()
        self._install()
        committing = time.monotonic()
        self._commit()
        seconds = {"stop": stopped - began, "commit": time.monotonic() - committing}
        return Switched(self._start(), {**seconds, "total": time.monotonic() - began})

    def begin(self) -> None:
        entry = self.entry
        attempt = Attempt(
            entry.intent,
            self.asked.act.id,
            self.release.id,
            releases.save(self.store, self.release),
            as_of=entry.as_of,
            keep_releases=entry.request.keep_releases if entry.request else None,
            token=self.asked.token,
            changes_secrets=self.asked.act.time if self._changes_only_secrets() else None,
        )
        if entry.takes_back.secrets:
            secrets.take_back(self.store)
        elif not self.is_revert:
            secrets.forget_previous(self.store)
        self.slot.begin(attempt, self.asked.act, entry.marks, rejects=entry.takes_back.act)

    def take_keys(self) -> None:
        """The running server's guard reads them with its next request."""
        server, held = self.slot.service.installed, secrets.keys(secrets.load(self.store))
        if not (server and todo.takes_keys(self.slot, self.secrets)):
            return
        account, keys = accounts.lookup(server), secrets.keys(self.secrets)
        secrets.save(self.store, self.secrets, account[:2] if account else None)
        if not server.is_headless:
            problems = exposure.key_problems(server, keys, self.visit.patience.request_timeout, {*held} - {*keys})
            refuse("The server has not taken its new keys:", problems)

    def _changes(self) -> Changes:
        return Changes(Survey(self.store, self.slot.state, SERVICE, self.entry.adopted), self.release.roots, self.blobs)

    def _changes_only_secrets(self) -> bool:
        is_same_release = self.entry.intent is Intent.DEPLOY and self.release.id == self.slot.service.last_good
        has_other_files = self.slot.service.credentials not in (None, credentials.digest(self.server))
        return is_same_release and (has_other_files or secrets.last_verified(self.store) != self.secrets)

    def _check(self) -> None:
        """All that staging has checked may have changed since."""
        slot, entry, release, changes = self.slot, self.entry, self.release, self.changes
        if entry.urgent:
            return
        if not entry.rehearsed:
            raise FleetError(f"Release {release.id} has not been rehearsed, so it is not started. Deploy again.")
        problems = base_changes(changes.survey, release.roots)
        if changes.fingerprint() != entry.fingerprint:
            problems += [f"{each.path} was {each.kind}." for each in changes.drift] or ["Files are not as they were."]
        refuse("The node has changed since the release was staged, so nothing was stopped. Run again:", problems)
        changes.refuse_edits(entry.overwrite_edits)
        obstacles.refuse_server(slot, self.server, self.secrets, entry.hand_started or slot.service.installed)
        obstacles.refuse_release(changes, release)
        changes.store_contents(obstacles.refuse_switch(slot, changes, entry.force))
        if serves(self.server):
            accounts.prepare(self.store, self.server)
            reserve.set_aside(slot, changes)
            models.read_ahead(release)

    def _know_old_release(self) -> None:
        """What a new release is compared with, and reverts to."""
        if self.entry.intent is not Intent.DEPLOY:
            return
        if as_found.is_needed(self.slot, self.changes.survey, self.entry.hand_started):
            as_found.record(self.slot, self.changes, self.release, self.entry.hand_started)
            self.changes = self._changes()
        edits.note_as_found(self.store, self.changes.survey, self.release)
        if self.asked.inquiry and serves(self.server):
            self._ask_old_server(self.asked.inquiry)

    def _ask_old_server(self, inquiry: Inquiry) -> None:
        slot, good, old = self.slot, self.slot.service.last_good, self.slot.supervisor
        if not (old and good and good == slot.service.release != self.release.id):
            return
        if not ports.listeners(old.server.host, old.server.port) or any(map(processes.is_frozen, old.members())):
            return
        release, key = slot.release(good), _key_in_use(self.visit, slot)
        if release.server:  # it has none if it only stands for the files of a vendor's upgrade
            old_server.ask(slot, release, old.server, key, self.release, inquiry)

    def _stage_the_rest(self) -> Switched:
        rest = replace(self.entry, hand_started=None, takes_back=TakesBack(), urgent=True)
        staged.save(self.slot, replace(rest, commit=self.slot.state["commit"]))
        return Switched()

    def _self_test(self) -> None:
        """Of the kernels for which the old server left no room on the GPU."""
        entry, timeout = self.entry, self.asked.self_test_timeout
        if entry.request and not entry.self_tested and serves(self.server):
            with rehearsal.rehearsing(self.changes, entry.request.python, self.release, timeout) as trial:
                for planned in entry.kernels:
                    if planned["kernel"]["self_test"]:
                        trial.try_kernel(planned, self_test=True)

    def _install(self) -> None:
        if self.server is None:
            return
        store, supervisor = self.store, self.slot.install(self.server)
        account = accounts.prepare(store, self.server)
        if supervisor.runs_launcher:
            accounts.give_folders(store, account)
            launcher_files.install(store, supervisor.python)
        if supervisor.serves_here:
            owner = account[:2] if account else None
            secrets.save(store, self.secrets, owner)
            migration.close_records(store, owner)
        supervisor.install(needed_paths(self.release))

    def _commit(self) -> None:
        on_other_model = self.is_revert and models.reverts_to_other_model(self.slot, self.release)
        self.slot.commit(self.release, serves(self.server), self.changes.commit, on_other_model)

    def _start(self) -> int | None:
        """A release that does not serve here is complete as it is."""
        slot = self.slot
        if not serves(self.server):
            staged.drop(slot, self.release.id)
            if self.entry.request:
                retention.collect(slot, self.entry.request.keep_releases)
            return None
        slot.start(self.secrets.get(API_KEY))
        main = slot.supervisor.main() if slot.supervisor else None
        return main.pid if main else None


def _key_in_use(visit: Visit, slot: Slot) -> str | None:
    """Of a hand-started server we hold none."""
    held = secrets.load(slot.store)
    return (held if slot.supervisor and slot.supervisor.runs_launcher else visit.secrets or held).get(API_KEY)


@contextmanager
def drained(visit: Visit, slot: Slot, timeout: float) -> Iterator[None]:
    """Stop the old server within this."""
    old = slot.supervisor
    members = old.members() if old else []
    if old is None or old.server.is_headless or not old.is_running() or any(map(processes.is_frozen, members)):
        yield
        return
    limits = draining.Limits(timeout, old.server.hang_timeout or 2 * visit.patience.request_timeout, visit.diary.tell)
    pids = {processes.own_pid(each.pid) for each in members}
    with draining.drained(old.server, _key_in_use(visit, slot), slot.store.path("run"), pids, limits) as cut:
        visit.said.notes += cut
        visit.diary.tell(0)
        yield
