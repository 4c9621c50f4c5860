"""A release from the packs, the kernels that are built so far, and the server's settings."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Mapping, NamedTuple

from .._base import digests
from .._base.errors import FleetError
from .._kernels import plan as kernel_plan
from .._kernels import spec as kernel_spec
from .._kernels.cache import Cache
from .._kernels.spec import Planned
from .._patch.changes import Changes
from .._patch.plan import Plan
from .._patch.session import Session, open_session
from .._patch.survey import SERVICE
from .._service.records import Release, service_of
from .._store import releases
from .._store.store import Store
from . import describe


class Assembly(NamedTuple):
    session: Session
    release: Release
    changes: Changes
    kernels: list[Planned]
    unbuilt: list[Planned]
    left_out: list[str]  # optional kernels that failed, each with its reason

    def store(self) -> None:
        self.changes.store_contents(self.release["blobs"] + self.session.adopted_blobs)
        store, release = self.session.survey.store, self.release.copy()
        verified = {deploy["release"] for deploy in service_of(self.session.survey.state)["history"]}
        # A kernel that is built again has other bytes under the same id. They must pass verify before they count.
        if release["id"] in verified.intersection(releases.stored(store)):
            release["roots"] = releases.load(store, release["id"])["roots"]
        releases.save(store, release)


def kernel_cache(store: Store) -> Cache:
    return Cache(store.path("kernels"))


@contextmanager
def assemble(request: Mapping[str, Any], read_only: bool) -> Iterator[Assembly]:
    """Holds the store's lock. `request` is the stage module's options without the secrets."""
    facts, packs = request["node"], request["packs"]
    for pack in packs:
        if pack["platforms"] and facts["platform"] not in pack["platforms"]:
            raise FleetError(
                f"Pack {pack['name']} is for {' or '.join(pack['platforms'])} nodes, and this one is "
                f"{facts['platform']}. Check that the GPU's tools are installed, or take the pack out of vllm_packs."
            )
    kernels = kernel_plan.plan(
        [kernel for pack in packs for kernel in pack["kernels"]], facts, request["kernels"] or {}
    )
    sources = [sha for planned in kernels for sha in kernel_spec.blobs(planned["kernel"])]
    env = describe.environment(request)
    options = {**request, "python": facts["python"]["executable"]}
    with open_session(options, SERVICE, env, read_only, sources) as session:
        plan = Plan(session.survey, session.blobs, packs)
        release = _identify(request, plan, env, kernels)
        unbuilt, left_out = _add_kernels(plan, session, kernels)
        release["roots"] = plan.roots(always=session.survey.named("vllm")[:1])
        release["blobs"] = sorted({*plan.kept(), *sources})
        changes = Changes(session.survey, release["roots"], session.blobs)
        yield Assembly(session, release, changes, kernels, unbuilt, left_out)


def _identify(request: Mapping[str, Any], plan: Plan, env: dict[str, str], kernels: list[Planned]) -> Release:
    """The release with its id. Binaries are not reproducible, so a kernel counts by its cache key."""
    facts, packs, survey = request["node"], request["packs"], plan.survey
    active = survey.named("vllm")[:1]
    if not active:
        raise FleetError(f"{survey.installs.python} finds no vLLM. Check vllm_python, and PYTHONPATH in vllm_env.")
    roots, server = plan.roots(always=active), None
    if request["server"]:
        server = describe.server(request, plan.trees[0], [*roots, *env.values()])
    release = Release(
        id="",
        owner=SERVICE,
        roots=roots,
        blobs=[],
        kernels=[planned["key"] for planned in kernels],
        server=server,
        env=env,
        imports=[],
        checks=request["checks"],
        pack_checks=[check for pack in packs for check in pack["checks"]],
        forbid_log=sorted({*request["forbid_log"], *(line for pack in packs for line in pack["forbid_log"])}),
        packs=[],
        root=active[0].path,
        kind="",
        platform=facts["platform"],
    )
    release["id"] = digests.of_value(release)[: releases.ID_LENGTH]
    # These describe the release, and decide nothing that it serves.
    release["imports"] = list(dict.fromkeys(name for pack in packs for name in pack["imports"]))
    release["packs"] = [{"name": pack["name"], "commit": pack["commit"]} for pack in packs]
    release["kind"] = facts["kind"]
    return release


def _add_kernels(plan: Plan, session: Session, kernels: list[Planned]) -> tuple[list[Planned], list[str]]:
    cache, unbuilt, left_out = kernel_cache(session.survey.store), [], []
    for planned in kernels:
        result = cache.result(planned["key"])
        if result is None:
            unbuilt.append(planned)
            continue
        if result["error"]:
            left_out.append(f"{planned['name']}: {result['error']}")
        for file in result["files"]:
            session.blobs.add_file(cache.file(planned["key"], file["sha"]), file["sha"])
            plan.add(file["path"], file["sha"], file["mode"])
    return unbuilt, left_out
