"""A folder that shows a release's packages, for processes that must see them before they are committed."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import contextmanager
from typing import Iterator, NamedTuple

from .._base import durable, paths
from .._store import entries
from .._store.store import Store
from . import views
from .changes import Changes
from .mirror import Files, Mirror


class Overlay(NamedTuple):
    env: dict[str, str]
    changed: list[str]  # the files in it that differ from the live ones
    removed: list[str]  # top-level names that the release lacks


@contextmanager
def shown(store: Store, changes: Changes, imported: dict[str, str], env: dict[str, str]) -> Iterator[Overlay]:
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
        yield Overlay({"HOME": home, **env, "PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1"}, changed, removed)


def _sources(changes: Changes, imported: dict[str, str]) -> dict[str, tuple[str, Files]]:
    """By top-level name: a folder, and how the commit will change it. A view that is in use may await a repair."""
    sources: dict[str, tuple[str, Files]] = {}
    for top, root in imported.items():
        inside = (operation for operation in changes.files if paths.is_within(operation["path"], root))
        sources[top] = root, {operation["path"][len(root) + 1 :]: operation["after"] for operation in inside}
    sources.update((record["top"], (record["view"], views.changed_files(record))) for record in changes.views.values())
    return {top: source for top, source in sources.items() if not top.startswith((paths.MODEL, views.PAYLOAD))}
