"""From a server that has started to one that is verified, is in service, and has stayed well."""

from __future__ import annotations

import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Dict, Iterator, List, Optional

from .._base.blanking import Blanker
from .._base.errors import FleetError
from .._records.calls import Watch
from .._records.service import Intent
from .._slot import holder, secrets, staged
from .._slot.slot import Slot
from .._verify import baseline, checks, reference, snapshot
from .._verify.baseline import Answers
from .._verify.examination import Examination, Findings, Questions, log_tail
from .._verify.load import Load
from .._verify.reference import Fingerprint
from .._verify.snapshot import Health, Snapshot
from . import differences, retention, status
from .visit import Visit

INTERVAL = 0.25


@dataclass(frozen=True)
class Settled:
    snapshot: Snapshot
    has_previous_secrets: bool  # which the run's last call deletes


def examine(visit: Visit, questions: Questions) -> Findings:
    with visit.attending():
        return recheck(visit, questions)


def recheck(visit: Visit, questions: Questions) -> Findings:
    """Of a server that stays in service, on a node that the run has not taken."""
    with _examining(visit, questions) as examination:
        return examination.run()


def rechecked(visit: Visit, release: str, has_passed: bool) -> None:
    checks.conclude(visit.store, release, has_passed)


def endure(visit: Visit, questions: Questions, load: Load) -> Dict[str, float]:
    with visit.attending(), _examining(visit, questions) as examination:
        return examination.endure(load)


def known_answers(visit: Visit) -> Optional[Answers]:
    slot = Slot(visit.store)
    known, release = baseline.in_service(slot), slot.kept_release(slot.service.last_good)
    return replace(known, configuration=differences.configuration(release)) if known and release else None


def unlike_reference(visit: Visit, release: str, expected: Fingerprint) -> List[str]:
    """Why a reference is not for the model of a staged release."""
    found = staged.load(Slot(visit.store), release).release
    flags = found.server.args if found.server else None
    return (
        [] if flags is None else list(reference.mismatches(expected, baseline.model_folder(visit.store, found), flags))
    )


def accept(visit: Visit, watch: Watch) -> None:
    """Make it the last good release, before a hook puts the node back in service."""
    with Slot.locked(visit.store) as slot, visit.attending():
        _verify(visit, slot, watch)


def settle(visit: Visit, watch: Watch) -> Settled:
    """Put it in service if it is not yet, and see that it stays well. After that, each further call only looks."""
    store = visit.store
    with visit.attending():
        if Slot(store).service.attempt:
            with Slot.locked(store) as slot:
                holder.refuse_if_overtaken(store, visit.run)
                _verify(visit, slot, watch)
                _serve(visit, slot, watch.release)
        slot, deadline = Slot(store), time.monotonic() + watch.seconds
        seen = _refuse_unwell(visit, slot, watch)
        while time.monotonic() < deadline:
            time.sleep(min(INTERVAL * (1 + watch.seconds // 5), max(deadline - time.monotonic(), 0)))
            seen = _refuse_unwell(visit, slot, watch)
    if watch.lets_go and holder.is_held_by(store, visit.run):
        with store.locked(create=False):
            holder.let_go(store, visit.run)
    return Settled(seen, secrets.has_previous(store))


def close(visit: Visit, finished: Optional[str]) -> Snapshot:
    """The run's last call, where there is something to end. `finished` is a rollback that has reached every node."""
    store, run = visit.store, visit.run
    if store.exists and (finished or holder.is_last(store, run)):
        with Slot.locked(store) as slot:
            if finished:
                slot.finish_rollback(finished)
            if holder.is_last(store, run):
                secrets.forget_previous(store)
                holder.let_go(store, run)
    return status.look(visit)


@contextmanager
def _examining(visit: Visit, questions: Questions) -> Iterator[Examination]:
    """What fails in here is the server's fault."""
    try:
        examination = Examination(Slot(visit.store), questions, visit.secrets)
        yield examination
    except FleetError as error:
        raise FleetError(str(error), unwell=True) from error
    visit.said.warnings += examination.warnings


def _verify(visit: Visit, slot: Slot, watch: Watch) -> None:
    _refuse_unwell(visit, slot, watch)
    was_stopped = slot.service.stop is not None  # and has missed every change of its secrets
    attempt = slot.verify(watch.release, watch.speed)
    secrets.confirm(slot.store)
    if attempt.intent is Intent.REVERT or was_stopped:
        secrets.forget_previous(slot.store)


def _serve(visit: Visit, slot: Slot, release_id: str) -> None:
    attempt = slot.serve(release_id)
    staged.drop(slot, release_id)
    try:
        if attempt.keep_releases is not None:  # only after a deploy: a failed one's kernels stay for the next try
            retention.collect(slot, attempt.keep_releases)
    except FleetError as error:  # a server that works is not reverted for a failure to tidy up
        visit.said.warnings.append(f"Old releases were not deleted: {error}")


def _refuse_unwell(visit: Visit, slot: Slot, watch: Watch) -> Snapshot:
    seen = snapshot.take(slot, visit.patience)
    if seen.pid is not None and (seen.pid, seen.start) != (watch.pid, watch.start):
        how = "has restarted"
    elif seen.health is not Health.ANSWERS:
        how = {Health.FROZEN: "is frozen", Health.SILENT: "does not answer"}.get(seen.health, "has ended")
    else:
        return seen
    blank = Blanker(visit.secrets, *secrets.known(slot.store))
    log = log_tail(slot.supervisor, blank, slot.service.started_at) if slot.supervisor else ""
    raise FleetError(
        f"The server of release {watch.release} {how} since it was verified.\nThe end of its log:\n{log}", unwell=True
    )
