"""A release from the packs, the kernels that are built so far, and the server's settings."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator, NamedTuple

from .._base import digests
from .._base.errors import FleetError
from .._engine import argv
from .._files import views
from .._files.changes import Changes
from .._files.kernels import plan as kernel_plan
from .._files.kernels import spec as kernel_spec
from .._files.kernels.cache import Cache
from .._files.kernels.spec import Planned
from .._files.kernels.trials import Trials
from .._files.plan import Plan
from .._files.session import Session, open_session
from .._files.survey import SERVICE
from .._model import patched as model_view
from .._records.release import PackUsed, Release
from .._records.request import Request
from .._runtime import environments
from .._store.records import RootRecord
from .._store.releases import ID_LENGTH
from .._store.store import Store
from . import identity, server


class Assembly(NamedTuple):
    session: Session
    release: Release
    changes: Changes
    kernels: list[Planned]
    unbuilt: list[Planned]
    left_out: list[str]  # optional kernels that failed, each with its reason
    warnings: list[str]

    def store_contents(self) -> None:
        views.detach(self.session.survey.store, self.session.blobs)
        self.changes.store_contents(self.release.blobs + self.session.adopted_blobs, with_views=not self.unbuilt)


def kernel_cache(store: Store) -> Cache:
    return Cache(store.path("kernels"))


@contextmanager
def assemble(request: Request, read_only: bool) -> Iterator[Assembly]:
    """Holds the store's lock."""
    facts, packs = request.node, request.packs
    for pack in packs:
        if pack["platforms"] and facts["platform"] not in pack["platforms"]:
            raise FleetError(
                f"Pack {pack['name']} is for {' or '.join(pack['platforms'])} nodes, and this one is "
                f"{facts['platform']}. Check that the GPU's tools are installed, or take the pack out of vllm_packs."
            )
    kernels = kernel_plan.plan([kernel for pack in packs for kernel in pack["kernels"]], facts, request.kernels or {})
    sources = [sha for planned in kernels for sha in kernel_spec.blobs(planned["kernel"])]
    env = server.environment(request)
    options = {**vars(request), "python": request.python, "model": request.model_folder}
    if request.is_beside:  # a view comes before every install
        options["roots"] = "active"
    with open_session(options, SERVICE, env, read_only, sources) as session:
        locked = environments.locked(session.survey.store, request.environment, session.survey.installs)
        plan = Plan(session.survey, session.blobs, packs, sharing=session.sharing)
        release = _without_kernels(request, plan, env, kernels)
        release_id = identity.on_node(session.survey.store, _as_spelled(release, request))
        unbuilt, left_out = _add_kernels(plan, session, kernels, release_id)
        release = replace(
            release,
            id=release_id,
            left_out=left_out,
            locked=locked,
            roots=_roots(request, plan),
            blobs=sorted({*plan.kept(), *sources, *(session.adopted_blobs if request.is_beside else ())}),
        )
        if request.is_beside:
            session.survey.leave_as_found()
        changes = Changes(session.survey, release.roots, session.blobs)
        yield Assembly(session, release, changes, kernels, unbuilt, left_out, plan.warnings)


def _as_spelled(release: Release, request: Request) -> Release:
    """An id hashes the flags as the user wrote them, so that a better reading of them restarts no server."""
    if not (release.server and request.server):
        return release
    return replace(release, server=replace(release.server, args=argv.normalise(request.server.args)))


def _roots(request: Request, plan: Plan) -> dict[str, RootRecord]:
    survey = plan.survey
    roots = plan.roots(always=survey.named("vllm")[:1])
    if request.is_beside:
        roots = survey.over_found(roots)
    return views.assign(survey.store, roots, survey.model, request.is_beside)


def _without_kernels(request: Request, plan: Plan, env: dict[str, str], kernels: list[Planned]) -> Release:
    packs, survey = request.packs, plan.survey
    active = survey.named("vllm")[:1]
    if not active:
        raise FleetError(f"{survey.installs.python} finds no vLLM. Check vllm_python, and PYTHONPATH in vllm_env.")
    roots = _roots(request, plan)
    used_paths = [*roots, *env.values()]
    described = server.describe(request.server, request, plan.trees[0], used_paths) if request.server else None
    return Release(
        id="",
        owner=SERVICE,
        roots=roots,
        blobs=[],
        kernels=[planned["key"] for planned in kernels],
        server=model_view.serving(described, roots) if described else None,
        env=env,
        imports=plan.imports,
        checks=request.checks,
        pack_checks=[check for pack in packs for check in pack["checks"]],
        forbid_log=sorted({*request.forbid_log, *(line for pack in packs for line in pack["forbid_log"])}),
        require_log=sorted({*request.require_log, *(line for pack in packs for line in pack["require_log"])}),
        allow_log=sorted(request.allow_log),
        packs=[
            PackUsed(pack["name"], pack["commit"], digests.of_value({**pack, "commit": None})[:ID_LENGTH])
            for pack in packs
        ],
        root=active[0].path,
        kind=request.node["kind"],
        platform=request.node["platform"],
    )


def _add_kernels(
    plan: Plan, session: Session, kernels: list[Planned], release_id: str
) -> tuple[list[Planned], list[str]]:
    cache, unbuilt, left_out = kernel_cache(session.survey.store), [], []
    for planned in kernels:
        result = cache.result(planned["key"])
        if result is None:
            unbuilt.append(planned)
            continue
        failure = result["error"] or Trials(cache, planned).failure(release_id)
        if failure:
            left_out.append(f"{planned['name']}: {failure}")
            continue
        for file in result["files"]:
            session.blobs.add_file(cache.file(planned["key"], file["sha"]), file["sha"])
            plan.add(file["path"], file["sha"], file["mode"])
    return unbuilt, left_out
