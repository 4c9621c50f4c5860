"""Tries a release in child processes, while the old server keeps serving."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator, NamedTuple

from .._base import children, durable, paths
from .._base.children import Account
from .._base.errors import FleetError, given, refuse
from .._engine import argv
from .._files import views
from .._files.changes import Changes
from .._files.kernels import trials
from .._files.kernels.spec import Planned
from .._files.kernels.trials import Trials
from .._files.mirror import Files, Mirror
from .._launcher import contained
from .._model import named, patched
from .._model.contents import MODEL
from .._probe.selection import offered_gpus, selecting
from .._records.calls import Rehearsed
from .._records.image import Image
from .._records.release import Release
from .._records.request import Request
from .._records.service import Intent
from .._runtime import images
from .._runtime import runtime as runtimes
from .._runtime.runtime import Runtime
from .._slot import staged
from .._slot.slot import Slot
from .._store import entries
from .._store.store import Store
from .._supervisor import accounts, registry
from .._supervisor.containers import Mount
from . import preflight, rehearsal_helper
from .assembly import assemble, kernel_cache

SELF_TEST_MIB = 1024  # a GPU context, and a few small tensors
_ON_THE_HUB = re.compile(r"[\w.-]+(/[\w.-]+)?")
_COMPILED = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class Preview(NamedTuple):
    """A release's packages, for processes that must see them before they are committed."""

    env: dict[str, str]
    prefix: str  # of its paths, which messages leave out
    changed: list[str]  # the files in it that differ from the live ones
    removed: list[str]  # top-level names that the release lacks


@contextmanager
def _previewed(store: Store, changes: Changes, imported: dict[str, str], env: dict[str, str]) -> Iterator[Preview]:
    """`imported` maps top-level names to the roots that the service imports. Unchanged files are only linked."""
    if os.path.isdir(store.path("overlays")):  # what a killed run left. The caller holds the store's lock.
        shutil.rmtree(store.path("overlays"))
    durable.make_folder(store.path("overlays"))  # not in /tmp, which may forbid loading a library
    with tempfile.TemporaryDirectory(dir=store.path("overlays")) as site, tempfile.TemporaryDirectory() as home:
        os.chmod(site, 0o755)
        mirror = Mirror(changes.blobs)
        changed: list[str] = []
        sources = _sources(changes, imported)
        for top, (source, files) in sources.items():
            mirror.update(source, os.path.join(site, top), files)
            changed += [entries.join(os.path.join(site, top), path) for path, entry in files.items() if entry]
        removed = [top for top in sources if not os.path.exists(os.path.join(site, top))]
        search = os.pathsep.join(filter(None, (site, *views.search_path(changes.views), env.get("PYTHONPATH"))))
        yield Preview(
            {"HOME": home, **env, "PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1"}, site + os.sep, changed, removed
        )


@contextmanager
def _as_mounted(release: Release, image: Image) -> Iterator[Preview]:
    """In a container, the release's views are where the server will have them."""
    viewed = {
        path: record
        for path, record in release.roots.items()
        if not record["top"].startswith((paths.MODEL, views.PAYLOAD))
    }
    changed = [
        entries.join(image.inside(path), name)
        for path, record in viewed.items()
        for name, file in record["files"].items()
        if file["current"]
    ]
    search = os.pathsep.join(filter(None, (*contained.search_path(release), release.env.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory(dir=image.folder) as home:
        env = {
            "HOME": home,
            **contained.user_of(release),
            **release.env,
            "PYTHONPATH": search,
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        yield Preview(env, "", changed, [])


def closed_caches(store: Store, release: Release, account: Account | None) -> Iterator[str]:
    """The server opens them only after the stop. Those of a container that was started by hand belong to root."""
    server, env = given(release.server), release.env
    needs = {env[name]: "write" for name in _COMPILED if name in env}
    homes = [f"{env['HF_HOME']}/hub"] if "HF_HOME" in env else []
    hubs = [server.args.get("download-dir"), env.get("HF_HUB_CACHE"), env.get("HUGGINGFACE_HUB_CACHE"), *homes]
    hub = next(filter(None, hubs), None)
    if hub and server.model and _ON_THE_HUB.fullmatch(server.model) and "VLLM_USE_MODELSCOPE" not in env:
        held = f"{hub}/models--{server.model.replace('/', '--')}"
        needs.update({held: "read"} if os.path.isdir(held) else {str(hub): "write"})
    on_node = [cache for cache in contained.caches(release) if not paths.is_within(cache, store.folder)]
    for folder, access in needs.items():
        around = [cache for cache in on_node if paths.is_within(os.path.normpath(folder), cache)]
        if not (account and around):
            continue
        # The engine mounts a folder whoever may enter those above it, but an image has a closed /root of its own.
        mounted = (cache for cache in around if os.path.isdir(cache) and not paths.is_within(cache, "/root"))
        start = max(mounted, default="/")
        test = f'test -x "$0" && test -{access[0]} "$0"'
        way = os.path.join(".", os.path.relpath(paths.existing(folder), start))
        if not children.run(["/bin/sh", "-c", test, way], 60, {}, start, account).ok:
            yield (
                f"The server's account cannot {access} the cache {folder}. Give it that folder, outside of /root, "
                "or set vllm_user to its owner."
            )


def _sources(changes: Changes, imported: dict[str, str]) -> dict[str, tuple[str, Files]]:
    """By top-level name: a folder, and how the commit will change it. A view that is in use may await a repair."""
    sources: dict[str, tuple[str, Files]] = {}
    for top, root in imported.items():
        inside = (operation for operation in changes.files if paths.is_within(operation["path"], root))
        sources[top] = root, {operation["path"][len(root) + 1 :]: operation["after"] for operation in inside}
    sources.update((record["top"], (record["view"], views.changed_files(record))) for record in changes.views.values())
    return {top: source for top, source in sources.items() if not top.startswith((paths.MODEL, views.PAYLOAD))}


class Rehearsal:
    def __init__(self, store: Store, runtime: Runtime, release: Release, preview: Preview, timeout: float) -> None:
        self.store, self.runtime, self.release, self.preview, self.timeout = store, runtime, release, preview, timeout
        self.warnings: list[str] = []
        self.account: Account | None = accounts.prepare(store, release.server)
        if self.account and "HOME" not in release.env:
            durable.set_owner(preview.env["HOME"], self.account.uid, self.account.gid)

    def try_python(self) -> None:
        server = self.release.server
        runner: children.Runner = self.runtime.run
        below = self.store.path("overlays")  # a unit has a /tmp of its own
        if self.release.image:
            below = self.release.image.folder
        elif server:
            runner = registry.supervisor_of(self.store, server).run_like_the_server
        flagged = named.by(server.args) if server and server.image and registry.serves(server) else []
        request = {
            "compile": [path for path in self.preview.changed if path.endswith(".py")],
            "removed": [top.split(".")[0] for top in self.preview.removed],
            "models": [server.model] if server and MODEL in self.release.contents else [],
            "imports": self.release.imports,
            "argv": server.argv[2:] if server else None,
            "flags": server.args if server else {},
            "off": argv.switched_off(server.args) if server else [],
            "for_another_machine": not registry.serves(server),
            "named": [each[:2] for each in flagged if each.role is not named.Role.OTHER],
        }
        finished, answer = children.run_helper(
            rehearsal_helper, request, self.runtime.python, self.preview.env, self.timeout, self.account, runner, below
        )
        self.warnings += answer["warnings"] if answer else []
        problems = list(answer["problems"]) if answer else []
        if not answer or answer["doing"]:
            problems.append(f"{answer['doing'] if answer else 'starting'}: {self.runtime.python} {finished.explain()}")
        if server and server.image:
            problems += [*contained.hidden(self.release), *closed_caches(self.store, self.release, self.account)]
        who = f" as the account {server.user}" if server and server.user else ""
        refuse(
            f"The release failed its rehearsal{who}, and nothing was changed:",
            (each.replace(self.preview.prefix, "") for each in problems),
        )

    def leaves_out_one_of(self, kernels: list[Planned]) -> bool:
        """Notes the last optional kernel that does not load. Its files may hide good ones, so assemble again."""
        for planned in reversed(kernels):
            if planned["optional"]:
                try:
                    self.try_kernel(planned, self_test=False)
                except FleetError as error:
                    Trials(kernel_cache(self.store), planned).note(
                        self.release.id, str(error).replace(self.preview.prefix, "")
                    )
                    return True
        return False

    def try_kernel(self, planned: Planned, self_test: bool) -> None:
        """One that loads and computes wrongly is never tolerated, even if it is optional."""
        cache = kernel_cache(self.store)
        result = cache.result(planned["key"])
        if result is None:
            raise FleetError(f"Kernel {planned['name']} is not built. Run the deploy again.")
        if not Trials(cache, planned).failure(self.release.id):
            env = selecting(
                self.release.platform, self.release.server.args if self.release.server else {}, self.preview.env
            )
            trials.try_loading(planned, result, self.runtime, env, self.account, self.timeout, self_test)


@contextmanager
def rehearsing(changes: Changes, python: str, release: Release, timeout: float) -> Iterator[Rehearsal]:
    runtime = runtimes.of_release(release, python)
    if release.image:
        with _as_mounted(release, release.image) as preview:
            home = preview.env["HOME"]
            caches = contained.caches(release)  # importing vLLM may write there
            mounts = [each._replace(is_writable=each.target in caches) for each in contained.mounts(release)]
            mounts += [Mount(home, home, is_writable=True)] * ("HOME" not in release.env)
            yield Rehearsal(changes.survey.store, runtime.sharing(*mounts), release, preview, timeout)
        return
    records = {**changes.survey.state["roots"], **changes.survey.adopted, **release.roots}
    imported: dict[str, str] = {}
    for path, record in records.items():
        found = runtime.find(record["top"])
        if record["owner"] == release.owner and (not found or found[0].path == path):
            imported.setdefault(record["top"], path)
    with _previewed(changes.survey.store, changes, imported, release.env) as preview:
        yield Rehearsal(changes.survey.store, runtime, release, preview, timeout)


def can_self_test(kernels: list[Planned], request: Request, release: Release, first_of_kind: bool) -> bool:
    """An untried kernel can hang a card, so it meets one GPU first. Others wait for their own stop."""
    if all(planned["toolchain"] == "host" or not planned["kernel"]["self_test"] for planned in kernels):
        return True
    gpus = offered_gpus(request.node, release.server.args if release.server else {}, release.env)
    if not (first_of_kind and gpus):
        return False
    return (gpus[0]["memory_total_mib"] or 0) - (gpus[0]["memory_used_mib"] or 0) >= SELF_TEST_MIB


def rehearse(store: Store, release_id: str, first_of_kind: bool, timeout: float) -> tuple[Rehearsed, list[str]]:
    """Also returns warnings."""
    with Slot.locked(store) as slot:
        cache = kernel_cache(store)
        for planned in staged.load(slot, release_id, Intent.DEPLOY).kernels:
            if planned["optional"] and cache.result(planned["key"]):
                Trials(cache, planned).note(release_id, None)
    while True:
        result = _rehearse(store, release_id, first_of_kind, timeout)
        if result:
            return result


def _rehearse(store: Store, release_id: str, first_of_kind: bool, timeout: float) -> tuple[Rehearsed, list[str]] | None:
    """None if one more optional kernel has to be left out."""
    request = given(staged.load(Slot(store), release_id, Intent.DEPLOY).request)
    with assemble(request, {}, read_only=False) as assembly:
        slot, release, changes = assembly.slot, assembly.release, assembly.changes
        entry = staged.load(slot, release_id, Intent.DEPLOY)
        if release.id != release_id:
            raise FleetError("The node has changed since this release was staged. Run the deploy again.")
        refuse("These kernels are not built. Run the deploy again:", (planned["name"] for planned in assembly.unbuilt))
        assembly.store_contents()
        refuse("The release failed its rehearsal, and nothing was changed:", patched.problems(release))
        if request.image and release.server and registry.serves(release.server):  # whose GPUs were only remembered
            fresh = images.observe(request.image, request.interpreter, request.env, afresh=True)
            request = replace(request, node={**request.node, **{name: fresh[name] for name in ("gpus", "gpu_error")}})
            refuse(
                "This node is not ready. Nothing was changed.",
                preflight.gpus(request.node, release.server.args, release.env),
            )
        self_test = can_self_test(entry.kernels, request, release, first_of_kind)
        with rehearsing(changes, request.python, release, timeout) as trial:
            if trial.leaves_out_one_of(entry.kernels):
                return None
            for planned in entry.kernels:
                if not planned["optional"] or (self_test and planned["kernel"]["self_test"]):
                    trial.try_kernel(planned, self_test)
            trial.try_python()
        entry = replace(
            entry, release=release, fingerprint=changes.fingerprint(), rehearsed=True, self_tested=self_test
        )
        staged.save(slot, entry)
    untested = [planned["name"] for planned in entry.kernels if planned["kernel"]["self_test"] and not self_test]
    return Rehearsed(assembly.left_out, untested), assembly.left_out + trial.warnings
