"""A release's runtime with the release's files in it, for programs that must see those before they are committed."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from typing import Callable, ContextManager, Iterable, Iterator, NamedTuple, Sequence

from .._base import children, durable, paths
from .._base.children import Account
from .._base.errors import given
from .._files import views
from .._files.changes import Changes
from .._files.mirror import Files, Mirror
from .._launcher import contained
from .._model import named
from .._records.release import Release
from .._runtime import runtime as runtimes
from .._runtime.runtime import Runtime
from .._store import entries
from .._store.store import Store
from .._supervisor import registry
from .._supervisor.containers import Mount

_ON_THE_HUB = re.compile(r"[\w.-]+(/[\w.-]+)?")
_COMPILED = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class Preview(NamedTuple):
    runtime: Runtime
    env: dict[str, str]
    changed: list[str]  # the files in it that differ from the live ones
    removed: Sequence[str] = ()  # top-level names that the release lacks
    prefix: str = ""  # of its paths, which messages leave out
    named: Sequence[tuple[str, str]] = ()  # flags with their files, for which only a program in it can look
    problems: Callable[[Account | None], Iterable[str]] = lambda account: ()  # that no program in it would meet


def of(release: Release, python: str, changes: Changes) -> ContextManager[Preview]:
    runtime = runtimes.of_release(release, python)
    if release.image:
        return _mounted(release, runtime, changes.survey.store, release.image.folder)
    return _linked(release, runtime, changes)


@contextmanager
def _linked(release: Release, runtime: Runtime, changes: Changes) -> Iterator[Preview]:
    """On the node, a mirror of the packages leads the search path. Unchanged files are only linked."""
    overlays = changes.survey.store.path("overlays")  # not in /tmp, which may forbid loading a library
    if os.path.isdir(overlays):  # what a killed run left. The caller holds the store's lock.
        shutil.rmtree(overlays)
    durable.make_folder(overlays)
    with tempfile.TemporaryDirectory(dir=overlays) as site, tempfile.TemporaryDirectory() as home:
        os.chmod(site, 0o755)
        mirror = Mirror(changes.blobs)
        changed: list[str] = []
        sources = _sources(changes, _imported(release, runtime, changes))
        for top, (source, files) in sources.items():
            mirror.update(source, os.path.join(site, top), files)
            changed += [entries.join(os.path.join(site, top), path) for path, entry in files.items() if entry]
        removed = [top for top in sources if not os.path.exists(os.path.join(site, top))]
        env = _environment(release, home, [site, *views.search_path(changes.views)])
        yield Preview(runtime, env, changed, removed, site + os.sep)


def _imported(release: Release, runtime: Runtime, changes: Changes) -> dict[str, str]:
    """By top-level name, the root that the service imports."""
    imported: dict[str, str] = {}
    for path, record in {**changes.survey.state["roots"], **changes.survey.adopted, **release.roots}.items():
        found = runtime.find(record["top"])
        if record["owner"] == release.owner and (not found or found[0].path == path):
            imported.setdefault(record["top"], path)
    return imported


def _sources(changes: Changes, imported: dict[str, str]) -> dict[str, tuple[str, Files]]:
    """By top-level name: a folder, and how the commit will change it. A view that is in use may await a repair."""
    sources: dict[str, tuple[str, Files]] = {}
    for top, root in imported.items():
        inside = (operation for operation in changes.files if paths.is_within(operation["path"], root))
        sources[top] = root, {operation["path"][len(root) + 1 :]: operation["after"] for operation in inside}
    sources.update((record["top"], (record["view"], views.changed_files(record))) for record in changes.views.values())
    return {top: source for top, source in sources.items() if not top.startswith((paths.MODEL, views.PAYLOAD))}


def _environment(release: Release, home: str, first: list[str]) -> dict[str, str]:
    search = os.pathsep.join(filter(None, (*first, release.env.get("PYTHONPATH"))))
    return {"HOME": home, **release.env, "PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1"}


@contextmanager
def _mounted(release: Release, runtime: Runtime, store: Store, below: str) -> Iterator[Preview]:
    """In a container, the release's views are where the server will have them."""
    server, caches = given(release.server), contained.caches(release)  # importing vLLM may write there
    changed = [
        entries.join(runtime.inside(path), name)
        for path, record in release.roots.items()
        if not record["top"].startswith((paths.MODEL, views.PAYLOAD))
        for name, file in record["files"].items()
        if file["current"]
    ]
    flagged = named.by(server.args) if registry.serves(server) else []

    def problems(account: Account | None) -> list[str]:
        return [*contained.hidden(release), *closed_caches(store, release, account)]

    with tempfile.TemporaryDirectory(dir=below) as home:
        mounts = [each._replace(is_writable=each.target in caches) for each in contained.mounts(release)]
        mounts += [Mount(home, home, is_writable=True)] * ("HOME" not in release.env)
        yield Preview(
            runtime.sharing(*mounts),
            {**contained.user_of(release), **_environment(release, home, contained.search_path(release))},
            changed,
            named=[(flag, path) for flag, path, role in flagged if role is not named.Role.OTHER],
            problems=problems,
        )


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
