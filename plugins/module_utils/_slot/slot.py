"""One server on one node. Nothing else changes its phase or its history."""

from __future__ import annotations

import time
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable, Iterator, Mapping

from .._base.errors import FleetError
from .._files.session import settle
from .._records import phases
from .._records.phases import Move, Phase
from .._records.release import Release, Server
from .._records.service import EMPTY, Act, Attempt, Checkpoint, Deploy, Intent, Stop, read_service
from .._store import codec, releases
from .._store.records import SERVICE_FORMAT, State
from .._store.store import Store
from .._supervisor.registry import supervisor_of
from .._supervisor.supervisor import Supervisor
from . import credentials, history

AS_FOUND = "as-found"
Commit = Callable[[], "list[str]"]  # swaps the files in and saves the state, in one rename


class Slot:
    """Each method that changes something has reached the disk when it returns. Its caller holds the store's lock."""

    def __init__(self, store: Store, state: State | None = None) -> None:
        self.store = store
        self.state = state or store.load()
        self.service = read_service(self.state, store.path("state.json"))

    @classmethod
    @contextmanager
    def locked(cls, store: Store, read_only: bool = False) -> Iterator[Slot]:
        with store.locked(create=False):
            settle(store, read_only)
            yield cls(store)

    @property
    def phase(self) -> Phase:
        return self.service.phase

    @property
    def is_outdated(self) -> bool:
        """Its launcher could not read what we write."""
        return self.state["service"] is not None and self.state["format"] < SERVICE_FORMAT

    @property
    def supervisor(self) -> Supervisor | None:
        return supervisor_of(self.store, self.service.installed) if self.service.installed else None

    @property
    def unfinished(self) -> Deploy | None:
        """A deploy that the node began to take, and that is not in service."""
        return self.service.attempt.deploy if self.service.attempt else None

    @property
    def latest(self) -> Deploy | None:
        return self.unfinished or history.top(self.service.history)

    @property
    def newest_time(self) -> float:
        """Of all that the node knows."""
        known = (*self.service.history, self.unfinished, self.service.rollback)
        return max([self.service.changed_secrets, *(each.time for each in known if each)])

    def release(self, release_id: str, records: Mapping[str, str] | None = None) -> Release:
        name = (self.service.records if records is None else records).get(release_id, release_id)
        return releases.load(self.store, Release, name)

    def kept_release(self, release_id: str | None) -> Release | None:
        return self.release(release_id) if release_id and release_id in releases.stored(self.store) else None

    def before(self, act: str) -> Checkpoint | None:
        """What taking `act` back would return to. None unless it is the last that stands here."""
        service, served = self.service, history.top(self.service.history)
        if service.checkpoint and service.checkpoint.act == act:
            return service.checkpoint
        earlier = [deploy for deploy in service.history if deploy != served]
        previous = history.top(earlier)
        if served and previous and (served.id, served.release) == (act, service.last_good):  # as after a rollback to it
            return Checkpoint(act, previous.release, earlier, service.records, is_settled=True)
        return None

    def is_within(self, act: str) -> bool:
        """Whether the node has begun `act`, and is not yet in service."""
        return self.service.attempt is not None and self.service.attempt.act == act

    def records_to_keep(self, count: int) -> set[str]:
        """Those of the latest `count` releases, and of all that the node serves, or could revert to."""
        service, checkpoint = self.service, self.service.checkpoint
        recent = list(dict.fromkeys(deploy.release for deploy in reversed(service.history)))[:count]
        ids = {*recent, service.release, service.last_good, checkpoint.last_good if checkpoint else None}
        variants = [*service.records.items(), *(checkpoint.records.items() if checkpoint else ())]
        names = [*ids, *(name for release_id, name in variants if release_id in ids)]
        return set(filter(None, [*names, service.attempt.record if service.attempt else None]))

    def keeps_more_than(self, count: int) -> bool:
        older = self.records_to_keep(len(self.service.history)) - self.records_to_keep(count)
        return not older.isdisjoint(releases.records(self.store))

    def find(self, zero: Release, begins_history: bool, commit: Commit) -> None:
        """Make release zero, the node as it is, the last good one."""
        self._set(release=zero.id, last_good=zero.id, checkpoint=None)
        if begins_history:
            later = [deploy for deploy in self.service.history if deploy.time]
            first = Deploy(AS_FOUND, 0, zero.id, undone=False, id=AS_FOUND)
            move = Move.FIND_SERVER if zero.server else Move.FIND_FILES
            self._set(move, history=[first, *later], installed=zero.server)
        commit()

    def leave(self) -> None:
        """Before the user's hook takes the node out of a balancer, so that a later run puts it back."""
        self._save(Move.LEAVE)

    def begin(self, attempt: Attempt, act: Act, marks: list[str], rejects: bool = False) -> None:
        """Record the intent. With `rejects`, a revert first takes back the last act that was verified."""
        service, deploy = self.service, self.unfinished
        if attempt.intent is not Intent.REVERT and service.checkpoint and not self.is_within(service.checkpoint.act):
            self._set(checkpoint=replace(service.checkpoint, is_settled=True))
        if attempt.intent is Intent.DEPLOY:
            served = history.top(service.history)
            deploy = None
            if served is None or served.release != attempt.release:
                deploy = Deploy(act.label, act.time, attempt.release, False, act.id, sorted({*marks, *act.marks}))
                deploy = history.on_top(service.history, deploy)
        elif attempt.intent is Intent.ROLLBACK:
            self._set(rollback=act if act.intent is Intent.ROLLBACK else None)
        elif rejects and (before := self.before(act.id)):
            deploy = next((each for each in service.history if each.id == before.act), None)
            self._set(last_good=before.last_good, history=before.history, records=before.records, checkpoint=None)
        self._save(attempt=replace(attempt, deploy=deploy))

    def stop(self, successor: Server | None) -> None:
        """End whatever may be running, and uninstall it unless `successor` takes its place."""
        self._save(Move.STOP)
        old, supervisor = self.service.installed, self.supervisor
        if old and supervisor:
            supervisor.stop()
            if not successor or (successor.manager, successor.name) != (old.manager, old.name):
                supervisor.uninstall()
                self._save(installed=None)

    def keep_down(self, stop: Stop) -> None:
        """End the server so that no boot starts it. It stays `installed`, and so keeps its port and its key."""
        self._save(Move.KEEP_DOWN, stop=stop, attempt=None)
        if self.supervisor:
            self.supervisor.stop()
            self.supervisor.uninstall()

    def install(self, server: Server) -> Supervisor:
        """Before the commit, so that a node that reboots in the middle of it runs the recovery."""
        self._save(installed=server)
        return supervisor_of(self.store, server)

    def commit(self, release: Release, serves: bool, commit: Commit, on_other_model: bool = False) -> list[str]:
        self._set(Move.COMMIT if release.server else Move.COMMIT_FILES, release=release.id, started_at=time.time())
        self._set(on_other_model=on_other_model, credentials=credentials.digest(release.server) or None)
        if not serves:  # nothing will verify it
            self._set(attempt=None)
        return commit()

    def start(self, key: str | None) -> None:
        if self.supervisor:
            self.supervisor.start(key)
        self._save(Move.START)

    def verify(self, release_id: str, speed: dict[str, float] | None) -> Attempt:
        """Only this makes a release the last good one, and only this lets an act into the history."""
        service, attempt = self.service, self._attempt_at(release_id)
        deploys, deploy = service.history, attempt.deploy if attempt.intent is Intent.DEPLOY else None
        if deploy and deploy not in deploys:
            deploys = history.with_deploy(deploys, deploy)
        if attempt.as_of is not None:
            deploys = history.undone_after(deploys, attempt.as_of)
        speeds = dict(service.speeds)
        # Only a deploy and a start are held to the speed before, so any other could lower the mark unseen.
        sets_mark = attempt.intent is Intent.DEPLOY or service.stop or release_id not in speeds
        if speed and sets_mark and attempt.intent is not Intent.REVERT:
            speeds[release_id] = speed
        stored = releases.stored(self.store)
        self._set(
            Move.VERIFY,
            last_good=release_id,
            stop=None,
            changed_secrets=attempt.changes_secrets or (service.changed_secrets if attempt.as_of is None else 0),
            history=deploys,
            attempt=replace(attempt, deploy=deploy),
            records=self._records_with(release_id, attempt.record),
            speeds={known: each for known, each in speeds.items() if known in stored},
        )
        before, now = (Checkpoint(attempt.act, s.last_good, s.history, s.records) for s in (service, self.service))
        if before != now:
            self._set(checkpoint=before)
        if attempt.intent is Intent.DEPLOY:  # it has overtaken any rollback that is still open
            self._finish_rollback()
        self._save()
        return attempt

    def serve(self, release_id: str) -> Attempt:
        attempt = self._attempt_at(release_id)
        self._save(Move.SERVE, attempt=None)
        return attempt

    def roll_back_in_place(self, as_of: float, act: Act) -> None:
        """For a node that serves the rollback's release already."""
        deploys = history.undone_after(self.service.history, as_of)
        if deploys != self.service.history:
            rollback = act if act.intent is Intent.ROLLBACK else None
            self._save(history=deploys, checkpoint=None, rollback=rollback, changed_secrets=0)

    def finish_rollback(self, act: str) -> None:
        if self.service.rollback and self.service.rollback.id == act:
            self._finish_rollback()
            self._save()

    def describe_anew(self, release_id: str, record: str) -> None:
        """The release in service has a record that says more of the same files."""
        if self.service.records.get(release_id, release_id) != record:
            self._save(records=self._records_with(release_id, record))

    def migrate(self, started_with: str | None) -> None:
        """Once the launcher is today's. `started_with` is for `Service.credentials`."""
        self.state["format"] = SERVICE_FORMAT
        self._save(credentials=started_with)

    def remove(self, commit: Commit) -> list[str]:
        """It stays there, empty, for a run that has to finish this one."""
        self.service = replace(EMPTY, phase=self.phase)
        self._set(Move.REMOVE)
        return commit()

    def _attempt_at(self, release_id: str) -> Attempt:
        service = self.service
        if not service.attempt or {service.release, service.attempt.release} != {release_id}:
            raise FleetError(
                f"Release {release_id} was to be started here, and release {service.release} is "
                f"{service.phase.value or 'not'}. Is another deploy running?"
            )
        return service.attempt

    def _records_with(self, release_id: str, record: str) -> dict[str, str]:
        stored, records = releases.stored(self.store), {**self.service.records, release_id: record}
        return {known: name for known, name in records.items() if name != known and known in stored}

    def _finish_rollback(self) -> None:
        if self.service.rollback:
            self._set(rollback=replace(self.service.rollback, finished=True))

    def _set(self, move: Move | None = None, **changes: Any) -> None:
        if self.is_outdated:
            raise AssertionError("fleetops.vllm was about to write a state that it has not migrated")
        self.service = replace(self.service, phase=phases.after(self.phase, move) if move else self.phase, **changes)
        self.state["service"], self.state["format"] = codec.encode(self.service), SERVICE_FORMAT

    def _save(self, move: Move | None = None, **changes: Any) -> None:
        self._set(move, **changes)
        self.store.save(self.state)
