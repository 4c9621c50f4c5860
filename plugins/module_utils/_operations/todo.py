"""What remains to be done for a release. Always read from the node."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, Dict, List, Mapping, Optional

from .._engine.traits import API_KEY
from .._files.changes import Changes
from .._model import contents
from .._records import identity
from .._records.phases import Phase
from .._records.release import Rank, Release, Server
from .._records.service import Deploy
from .._slot import credentials, secrets
from .._slot.slot import Slot
from .._supervisor.registry import serves, supervisor_of
from .._verify.checks import Brief, brief
from .._verify.snapshot import Health, Snapshot
from . import differences, models
from .claims import Claim

BUILD, REHEARSE, START, KEYS, VERIFY = "build", "rehearse", "start", "keys", "verify"


@dataclass(frozen=True)
class Kernel:
    name: str
    key: str
    built: bool


@dataclass(frozen=True)
class Prepared:
    """A node's answer to being staged, for any intent."""

    release: Optional[str]
    previous: Optional[str]
    todo: List[str]
    reasons: List[str]
    differences: List[str]
    snapshot: Snapshot
    kind: str = ""
    configuration: str = ""
    model: str = ""  # a digest of its content, where that is known
    earlier_models: List[str] = field(default_factory=list)  # the same, of the releases that it keeps
    marks: List[str] = field(default_factory=list)
    brief: Optional[Brief] = None
    latest: Optional[Deploy] = None
    is_unfinished: bool = False  # the latest is not in service
    only_checks: bool = False  # are new, so the server is verified again where it stands
    claim: Optional[Claim] = None
    rank: Optional[Rank] = None
    clock: float = 0  # the node's
    newest_time: float = 0
    notes: List[str] = field(default_factory=list)  # for the report
    changes: List[Any] = field(default_factory=list)  # of files
    kernels: List[Kernel] = field(default_factory=list)
    cached: List[str] = field(default_factory=list)  # kernels' keys
    left_out: List[str] = field(default_factory=list)  # optional kernels that failed, each with its reason
    payloads: List[Dict[str, str]] = field(default_factory=list)

    @property
    def unbuilt(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if not kernel.built]

    @property
    def only_keys(self) -> bool:
        """Are new, so the server stays in service during its turn."""
        return KEYS in self.todo and self.brief is None


def nothing(slot: Slot, seen: Snapshot) -> Prepared:
    return Prepared(slot.service.release, slot.service.release, [], [], [], seen)


def restart_reasons(
    slot: Slot, changes: Changes, release: Release, secret_env: Mapping[str, str], seen: Snapshot, force: bool = False
) -> list[str]:
    """Also refuses a release whose server could not start on the files that are there."""
    is_new = slot.service.release != release.id
    reasons = ["new release"] if is_new else _reasons_in_service(slot, changes, release, secret_env, seen, force)
    models.refuse_unusable(release, is_to_start=bool(reasons))
    return reasons


def _reasons_in_service(
    slot: Slot, changes: Changes, release: Release, secret_env: Mapping[str, str], seen: Snapshot, force: bool
) -> list[str]:
    server, reasons = release.server, {"files drifted": changes.is_needed, "forced": force}
    if server and serves(server):
        supervisor = supervisor_of(slot.store, server)
        reasons["secrets changed"] = _has_other_secrets(slot, server, secret_env) and not takes_keys(slot, secret_env)
        reasons["certificate or key file changed"] = slot.service.credentials not in (None, credentials.digest(server))
        reasons["unit changed"] = not _runs_alike(slot.service.installed, server) or not supervisor.is_installed()
        reasons["started on other files of the model"] = slot.service.on_other_model
        reasons["it was not running"] = seen.health in (Health.DOWN, Health.NO_SERVER)
        reasons["it was not answering"] = seen.health in (Health.SILENT, Health.FROZEN)
    elif server is None:
        reasons["still running"] = slot.service.installed is not None
    return [reason for reason, holds in reasons.items() if holds]


def _has_other_secrets(slot: Slot, server: Server, secret_env: Mapping[str, str]) -> bool:
    return serves(server) and supervisor_of(slot.store, server).runs_launcher and secrets.differ(slot.store, secret_env)


def takes_keys(slot: Slot, secret_env: Mapping[str, str]) -> bool:
    """Whether the running server has other keys, and can take these without a restart."""
    server = slot.service.installed
    return bool(
        server and _has_other_secrets(slot, server, secret_env) and secrets.can_follow(slot.store, server, secret_env)
    )


def _runs_alike(installed: Server | None, server: Server) -> bool:
    return installed is not None and identity.as_run(installed) == identity.as_run(server)


def prepared(
    slot: Slot, release: Release, secret_env: Mapping[str, str], seen: Snapshot, reasons: list[str], first: list[str]
) -> Prepared:
    """`reasons` are those for a restart, and `first` is what must precede one."""
    todo = [*first, START] if reasons else []
    is_done = slot.phase is Phase.IN_SERVICE and not slot.service.attempt
    if serves(release.server) and (reasons or not is_done or seen.health is Health.LOADING):
        todo.append(VERIFY)
    if todo and not reasons:
        reasons = ["still loading" if is_done else f"an earlier run ended at '{slot.phase.value}'"]
    committed = slot.kept_release(slot.service.release)
    old = committed if slot.service.release != release.id else None
    changed = differences.between(old, release) if old and old.root else []
    new_checks = differences.of_checks(committed, release) if committed and serves(release.server) and not todo else []
    if new_checks:
        todo, reasons = [VERIFY], [each.text for each in new_checks]
    asks = VERIFY in todo
    if START not in todo and takes_keys(slot, secret_env):
        todo, reasons = [KEYS, VERIFY], [*reasons, secrets.described(secrets.load(slot.store), secret_env)]
    configuration = differences.configuration(release)
    marks = [differences.digest(changed)] if changed else []
    if not (old and differences.configuration(old) == configuration):
        marks.append(configuration)
    if slot.supervisor and slot.supervisor.runs_launcher and serves(release.server):
        changed += differences.named("secret", secrets.load(slot.store), secret_env)
    return Prepared(
        release=release.id,
        previous=slot.service.release,
        todo=todo,
        reasons=reasons,
        differences=[each.text for each in changed if START in todo],
        snapshot=seen,
        kind=release.kind,
        configuration=configuration,
        model=release.contents.get(contents.MODEL, ""),
        marks=marks,
        brief=brief(release, has_key=bool(secret_env.get(API_KEY))) if asks else None,
        latest=slot.latest,
        is_unfinished=slot.unfinished is not None,
        only_checks=bool(new_checks) and KEYS not in todo,
        rank=release.server.rank if release.server else None,
        clock=time.time(),
        newest_time=slot.newest_time,
    )
