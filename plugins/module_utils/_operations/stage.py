"""Stages a new release."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Dict, List, Mapping, Optional

from .._base.errors import FleetError
from .._files import report
from .._model.shelf import Shelf
from .._records import needs
from .._records.needs import Needs
from .._records.release import Release
from .._records.request import Request
from .._records.service import Intent
from .._runtime import runtime
from .._runtime.pulling import Found
from .._slot import holder, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._slot.staged import Staged
from .._store import codec, releases
from .._store.store import Store
from .._supervisor.registry import BY_NAME, serves, supervisor_of
from .._verify import snapshot
from .._verify.snapshot import Patience
from . import as_found, claims, migration, obstacles, preflight, retention, todo
from . import server as servers
from .assembly import assemble, kernel_cache


@dataclass(frozen=True)
class Answer:
    """A `Prepared`, and what matters only to the task that has asked."""

    prepared: todo.Prepared
    changed: bool
    node: Optional[Dict[str, Any]] = None  # its facts
    diff: List[Dict[str, str]] = field(default_factory=list)
    not_taken: List[str] = field(default_factory=list)  # warnings of the packs' steps
    image: Optional[Found] = None

    def task_result(self) -> dict[str, Any]:
        shown = {"node": self.node, "diff": self.diff}
        return {"changed": self.changed, **{name: value for name, value in shown.items() if value}}


def answer(options: Mapping[str, Any], check_mode: bool, diff: bool) -> dict[str, Any]:
    """To the stage module's options: an `Answer`, or the `Needs` that come first."""
    request = codec.decode(Request, {**options["request"], "state_dir": options["state_dir"]})
    run = codec.decode(Run, options["run"]) if options["run"] else None
    patience = codec.decode(Patience, options["patience"] or {})

    def work() -> Answer | Needs:
        if request.server and not request.start_stopped and (slot := Slot(Store(request.state_dir))).service.stop:
            # Nothing is probed: its driver may be half installed.
            return Answer(todo.nothing(slot, snapshot.take(slot, patience)), changed=False)
        located = runtime.locate(request, options["login"], check_mode)
        if isinstance(located, Needs):
            return _without_runtime(Store(request.state_dir), patience) if check_mode else located
        placed, image = located
        secret_env = secrets.unseal(options["secrets"])
        return replace(stage(_probed(placed), secret_env, patience, run, check_mode, diff), image=image)

    return needs.answer(work)


def _probed(request: Request) -> Request:
    facts, server = runtime.observe(request.interpreter, request.env, request.image), request.server
    if server:
        model, args = preflight.model_and_args(facts, server.model or None, server.args)
        server = replace(server, model=model, args=dict(args))
    if request.preflight:
        is_served = server and (server.manager == "auto" or BY_NAME[server.manager].serves_here)
        model, args = (server.model, server.args) if server and is_served else (None, {})
        preflight.refuse_unready(facts, model, args, request.env, request.state_dir, request.image)
    return replace(request, node=facts, server=server)


def stage(
    request: Request, secret_env: Mapping[str, str], patience: Patience, run: Run | None, check_mode: bool, diff: bool
) -> Answer:
    if run and not check_mode:  # before the lock too, which a drain may hold for long
        holder.refuse_if_held(Store(request.state_dir), run)
    with assemble(request, secret_env, check_mode) as assembly:
        slot, release, changes, survey = assembly.slot, assembly.release, assembly.changes, assembly.session.survey
        if run and not check_mode:
            holder.refuse_if_held(slot.store, run)
        if check_mode:  # which has not moved them to the others
            held = migration.secrets_in_record(slot, release, secret_env)
            secret_env = {name: value for name, value in secret_env.items() if name not in held}
        committed = slot.kept_release(slot.service.release) if request.packs_are_unset else None
        if lost := ", ".join(pack.name for pack in (committed.packs if committed else ())):
            raise FleetError(
                f"vllm_packs is not set, and the node's release has packs ({lost}), so nothing was stopped. "
                "List them, or write `vllm_packs: []` for the vendor's files."
            )
        changes.refuse_edits(request.overwrite_edits)
        by_hand = servers.hand_started(request, release.server) if as_found.is_as_found(slot) else None
        obstacles.refuse_server(slot, release.server, secret_env, by_hand or slot.service.installed)

        if release.server:
            obstacles.refuse_closed_token(release, secret_env)
            is_allowed = release.server.allow_unauthenticated
            obstacles.refuse_opening(slot, by_hand or slot.service.installed, secret_env, is_allowed)
        seen = snapshot.take(slot, patience, supervisor_of(slot.store, by_hand) if by_hand else None)
        reasons = todo.restart_reasons(slot, changes, release, secret_env, seen, request.force)
        if assembly.unbuilt and not reasons:
            reasons = ["kernel cache lost"]
        if reasons and release.server:
            obstacles.refuse_switch(slot, changes, request.force)
        proven = release.id == slot.service.last_good and not (assembly.unbuilt or changes.files)
        first = [todo.BUILD] * bool(assembly.unbuilt) + [todo.REHEARSE] * (not proven)
        prepared = todo.prepared(slot, release, secret_env, seen, reasons, first)
        if serves(release.server):
            prepared = replace(prepared, claim=claims.of(slot, release, request.node))
        if reasons and prepared.claim:
            claims.refuse_neighbours(slot, prepared.claim, request.node)
        files = report.summary(changes, diff)
        kernels = [todo.Kernel(each["name"], each["key"], each not in assembly.unbuilt) for each in assembly.kernels]
        cached, left_out = kernel_cache(slot.store).keys(), assembly.left_out
        prepared = replace(prepared, changes=files["changes"], kernels=kernels, cached=cached, left_out=left_out)
        not_taken = assembly.warnings if prepared.changes else []
        result = Answer(prepared, bool(prepared.todo), request.node, files.get("diff", []), not_taken)
        if check_mode:
            return result

        assembly.store_contents()
        assembly.hashes.save()
        if release.server:
            Shelf(slot.store).turn_to(release.server.model)
        relinked = not reasons and _install_anew(slot, release)
        if not prepared.todo:
            slot.describe_anew(release.id, releases.save(slot.store, release))  # a payload's commit may be new
            if slot.keeps_more_than(request.keep_releases) and not (run and holder.is_held_by(slot.store, run)):
                retention.collect(slot, request.keep_releases)
            return replace(result, changed=relinked)
        entry = Staged(
            Intent.DEPLOY,
            release,
            slot.state["commit"],
            changes.fingerprint(),
            request.overwrite_edits,
            request.force,
            request=replace(request, archive=None, sharing=None),
            kernels=assembly.kernels,
            adopted=survey.adopted,
            hand_started=by_hand,
            marks=prepared.marks,
            rehearsed=proven,
            self_tested=proven,
            only_checks=prepared.only_checks,
        )
        earlier = staged.peek(slot, release.id, Intent.DEPLOY)
        if earlier and earlier.rehearsed and (earlier.release, earlier.fingerprint) == (release, entry.fingerprint):
            entry = replace(entry, rehearsed=True, self_tested=earlier.self_tested)  # another run may rely on it
        staged.save(slot, entry)
        if not (run and holder.is_held_by(slot.store, run)):  # as when it compares several releases
            retention.collect(slot, request.keep_releases)
        return replace(result, changed=relinked or earlier is None)


def _install_anew(slot: Slot, release: Release) -> bool:
    """For the server's next start. The GPUs' groups and where links lead may be new although the release is not."""
    installed, server = slot.service.installed, release.server
    if installed and server and serves(server) and installed.groups != server.groups:
        slot.install(replace(installed, groups=server.groups))
    return bool(slot.supervisor and slot.supervisor.install(servers.needed_paths(release)))


def _without_runtime(store: Store, patience: Patience) -> Answer:
    """What check mode can say of a runtime that the node lacks."""
    slot, steps = Slot(store), [todo.REHEARSE, todo.START, todo.VERIFY]
    reason = "a new runtime would be brought, and only then can the packs be tried"
    nothing = todo.nothing(slot, snapshot.take(slot, patience))
    return Answer(replace(nothing, release="unknown", todo=steps, reasons=[reason]), changed=True)
