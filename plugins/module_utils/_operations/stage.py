"""Stages a new release."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, Mapping

from .._base.errors import FleetError
from .._files import report
from .._model.shelf import Shelf
from .._records import needs
from .._records.needs import Lacking, Need, Needs
from .._records.request import Request
from .._records.service import Intent
from .._runtime import environments, images, runtime
from .._runtime.pulling import Depot, Wanted
from .._slot import holder, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._slot.staged import Staged
from .._store import codec, releases
from .._store.store import Store
from .._supervisor.registry import BY_NAME, serves, supervisor_of
from .._verify import snapshot
from .._verify.snapshot import Patience
from . import as_found, claims, obstacles, preflight, retention, todo
from . import server as servers
from .assembly import Assembly, assemble, kernel_cache


def answer(options: Mapping[str, Any], check_mode: bool, diff: bool) -> dict[str, Any]:
    """To the stage module's options: a `Prepared`, or the `Needs` that come first."""
    request = codec.decode(Request, {**options["request"], "state_dir": options["state_dir"]})
    run = codec.decode(Run, options["run"]) if options["run"] else None
    patience = codec.decode(Patience, options["patience"] or {})

    def work() -> dict[str, Any]:
        if request.server and not request.start_stopped and (slot := Slot(Store(request.state_dir))).service.stop:
            # Nothing is probed: its driver may be half installed.
            return todo.nothing(slot, snapshot.take(slot, patience)).result(not_taken=[])
        try:
            placed, about = _in_runtime(request, options["login"], check_mode)
        except Lacking:
            if check_mode:
                return _without_runtime(Store(request.state_dir), patience)
            raise
        return {**stage(_probed(placed), secrets.unseal(options["secrets"]), patience, run, check_mode, diff), **about}

    return needs.answer(work)


def _in_runtime(request: Request, login: str | None, check_mode: bool) -> tuple[Request, dict[str, Any]]:
    """Also returns what the controller is told of it."""
    store = Store(request.state_dir)
    if request.runtime and "image" in request.runtime:
        wanted = codec.decode(Wanted, request.runtime)
        depot = Depot(store, wanted, login)
        found = depot.present(check_mode)
        image = images.opened(store, depot.engine, wanted.image, found.id, wanted.options, check_mode)
        return replace(request, image=image), {"found": codec.encode(found)}
    python = request.interpreter and os.path.expanduser(os.path.expandvars(request.interpreter))
    if not request.runtime:
        return replace(request, interpreter=python), {}
    base = environments.base_python(python, request.env)
    environment = environments.of_lock(store, request.runtime["digest"], base)
    if not environment.is_ready():
        raise Lacking(Needs(Need.ENVIRONMENT, "The node lacks the lock's environment. Run again."))
    return replace(request, interpreter=environment.python, environment=environment.name), {}


def _probed(request: Request) -> Request:
    facts, server = runtime.observe(request.interpreter, request.env, request.image), request.server
    if server:
        model, args = preflight.model_and_args(facts, server.model or None, server.args)
        server = replace(server, model=model, args=dict(args))
    if request.preflight:
        is_served = server and (server.manager == "auto" or BY_NAME[server.manager].serves_here)
        model, args = (server.model, server.args) if server and is_served else (None, {})
        preflight.refuse_unready(facts, model, args, request.env, request.state_dir)
    return replace(request, node=facts, server=server)


def stage(
    request: Request, secret_env: Mapping[str, str], patience: Patience, run: Run | None, check_mode: bool, diff: bool
) -> dict[str, Any]:
    if run and not check_mode:  # before the lock too, which a drain may hold for long
        holder.refuse_if_held(Store(request.state_dir), run)
    with assemble(request, check_mode) as assembly:
        slot, release, changes, survey = assembly.slot, assembly.release, assembly.changes, assembly.session.survey
        if run and not check_mode:
            holder.refuse_if_held(slot.store, run)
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
        result = prepared.result(is_new=True, node=request.node, **report.summary(changes, diff), **_kernels(assembly))
        result["not_taken"] = assembly.warnings if result["changes"] else []
        if check_mode:
            return result

        assembly.store_contents()
        assembly.hashes.save()
        if release.server:
            Shelf(slot.store).turn_to(release.server.model)
        # Where links lead may be new although the release is not, and so may a payload's commit.
        relinked = bool(not reasons and slot.supervisor and slot.supervisor.install(release.paths()))
        if not prepared.todo:
            slot.describe_anew(release.id, releases.save(slot.store, release))
            return {**result, "changed": relinked}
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
        return {**result, "changed": relinked or earlier is None}


def _without_runtime(store: Store, patience: Patience) -> dict[str, Any]:
    """What check mode can say of a runtime that the node lacks."""
    slot, steps = Slot(store), [todo.REHEARSE, todo.START, todo.VERIFY]
    reason = "a new runtime would be brought, and only then can the packs be tried"
    prepared = replace(
        todo.nothing(slot, snapshot.take(slot, patience)), release="unknown", todo=steps, reasons=[reason]
    )
    return prepared.result(changes=[], drift=[], kernels=[], cached=[], left_out=[], not_taken=[])


def _kernels(assembly: Assembly) -> dict[str, Any]:
    cache = kernel_cache(assembly.session.survey.store)
    return {
        "kernels": [
            {"name": planned["name"], "key": planned["key"], "built": planned not in assembly.unbuilt}
            for planned in assembly.kernels
        ],
        "cached": cache.keys(),
        "left_out": assembly.left_out,
    }
