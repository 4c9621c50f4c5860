"""A release from the packs, the kernels that are built so far, and the server's settings."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Iterator, Mapping, NamedTuple

from .._base.errors import Damaged, FleetError
from .._files import spec, views
from .._files.changes import Changes
from .._files.kernels import plan as kernel_plan
from .._files.kernels import spec as kernel_spec
from .._files.kernels.cache import Cache
from .._files.kernels.spec import Planned
from .._files.kernels.trials import Trials
from .._files.plan import Plan
from .._files.session import Session, open_session
from .._files.survey import SERVICE
from .._model import patched
from .._model.hashes import Hashes
from .._records import identity
from .._records.release import PackUsed, Release
from .._records.request import Request
from .._runtime import environments
from .._slot.slot import Slot
from .._store import releases
from .._store.records import RootRecord
from .._store.releases import ID_LENGTH
from .._store.store import Store
from . import migration, models, server


class Assembly(NamedTuple):
    slot: Slot
    session: Session
    hashes: Hashes
    release: Release
    changes: Changes
    kernels: list[Planned]
    unbuilt: list[Planned]
    left_out: list[str]  # optional kernels that failed, each with its reason
    warnings: list[str]

    def store_contents(self) -> None:
        views.detach(self.slot.store, self.session.blobs)
        self.changes.store_contents(self.release.blobs + self.session.adopted_blobs, with_views=not self.unbuilt)


def kernel_cache(store: Store) -> Cache:
    return Cache(store.path("kernels"))


@contextmanager
def assemble(request: Request, secret_env: Mapping[str, str], read_only: bool) -> Iterator[Assembly]:
    """Holds the store's lock."""
    slot = Slot(Store(request.state_dir))
    if slot.is_outdated and not read_only:
        migration.migrate(slot.store)
    if as_before := migration.on_narrow_copy(request, slot):
        with _assemble(as_before, secret_env, read_only) as assembly:
            if _own_name(assembly.release) == _own_name(assembly.slot.release(str(assembly.slot.service.release))):
                yield assembly
                return
    with _assemble(request, secret_env, read_only) as assembly:
        yield assembly


@contextmanager
def _assemble(request: Request, secret_env: Mapping[str, str], read_only: bool) -> Iterator[Assembly]:
    facts, packs = request.node, request.packs
    for pack in packs:
        if pack["platforms"] and facts["platform"] not in pack["platforms"]:
            raise FleetError(
                f"Pack {pack['name']} is for {' or '.join(pack['platforms'])} nodes, and this one is "
                f"{facts['platform']}. Check that the GPU's tools are installed, or take the pack out of vllm_packs."
            )
    if request.image and not request.server:
        raise FleetError("Packs for an image are mounted when it serves. Set vllm_model, or use the export playbook.")
    kernels = kernel_plan.plan([kernel for pack in packs for kernel in pack["kernels"]], facts, request.kernels or {})
    sources = [sha for planned in kernels for sha in kernel_spec.blobs(planned["kernel"])]
    env = server.environment(request)
    options = {**vars(request), "python": request.python, "model": request.model_folder}
    if request.is_beside:  # a view comes before every install
        options["roots"] = "active"
    with open_session(options, SERVICE, env, read_only, sources) as session:
        locked = environments.locked(session.survey.store, request.environment, session.survey.installs)
        plan = Plan(session.survey, session.blobs, packs, sharing=session.sharing)
        slot = Slot(session.survey.store, session.survey.state)
        hashes = Hashes(slot.store, read_only, request.model_hashes)
        release = models.as_it_is(replace(_without_kernels(request, plan, env, kernels), locked=locked), hashes)
        committed = migration.committed(slot, release, hashes, secret_env, read_only)
        release = _named(release, request, slot, committed)
        unbuilt, left_out = _add_kernels(plan, session, kernels, release.id)
        blobs = sorted({*plan.kept(), *sources, *(session.adopted_blobs if request.is_beside else ())})
        release = replace(release, left_out=left_out, blobs=blobs)
        if kernels:
            release = models.as_it_is(replace(release, roots=_roots(request, plan)), hashes)
            release = _named(release, request, slot, committed)
        if request.is_beside:
            session.survey.leave_as_found()
        changes = Changes(session.survey, release.roots, session.blobs)
        yield Assembly(slot, session, hashes, release, changes, kernels, unbuilt, left_out, plan.warnings)


def _named(release: Release, request: Request, slot: Slot, committed: Release | None) -> Release:
    """Under the id of an equal release, if the node keeps one."""
    rank = request.server.rank if request.server else None
    if rank:
        # Its part has a name too. Until those of the other ranks are known, they count as unchanged.
        alone = _with_parts(release, [])
        equal = (each for each in _kept(slot, committed) if identity.is_same(_with_parts(each, []), alone))
        before = committed.server.rank if committed and committed.server else None
        parts = list(rank.parts or (before.parts if before and before.hosts == rank.hosts else [""] * len(rank.hosts)))
        parts[rank.number] = next(map(_own_name, equal), None) or identity.new_id(alone)
        release = _with_parts(release, parts)
    same = next((each for each in _kept(slot, committed) if identity.is_same(each, release)), None)
    return replace(release, id=same.id if same else identity.new_id(release))


def _kept(slot: Slot, committed: Release | None) -> Iterator[Release]:
    """The one in service comes first, and is usually the only one that is read."""
    yield from [committed] if committed else []
    for name in sorted({*releases.stored(slot.store)} - {slot.service.release, *slot.state["patched"]}):
        with suppress(Damaged):  # it is dropped later
            yield slot.release(name)


def _with_parts(release: Release, parts: list[str]) -> Release:
    if not (release.server and release.server.rank):
        return release
    return replace(release, server=replace(release.server, rank=replace(release.server.rank, parts=parts)))


def _own_name(release: Release) -> str:
    """A rank's release is another when any rank's part is."""
    rank = release.server and release.server.rank
    return rank.parts[rank.number] if rank else release.id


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
        server=patched.serving(described, roots) if described else None,
        env=env,
        imports=plan.imports,
        checks=request.checks,
        pack_checks=[check for pack in packs for check in pack["checks"]],
        forbid_log=sorted({*request.forbid_log, *(line for pack in packs for line in pack["forbid_log"])}),
        require_log=sorted({*request.require_log, *(line for pack in packs for line in pack["require_log"])}),
        allow_log=sorted(request.allow_log),
        packs=[PackUsed(pack["name"], pack["commit"], spec.digest(pack)[:ID_LENGTH]) for pack in packs],
        root=active[0].path,
        kind=request.node["kind"],
        platform=request.node["platform"],
        packed=identity.packed(roots),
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
