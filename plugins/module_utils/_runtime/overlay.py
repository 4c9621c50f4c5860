"""A folder that shows a release's packages, for processes that must see them before they are committed."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import contextmanager
from typing import Iterator, NamedTuple

from .._base import durable, paths
from .._patch.changes import Changes
from .._store import bytecode
from .._store.blobs import Blobs
from .._store.records import Entry
from .._store.store import Store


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
        changed: list[str] = []
        for top, root in imported.items():
            inside = (operation for operation in changes.files if paths.is_within(operation["path"], root))
            files = {operation["path"][len(root) + 1 :]: operation["after"] for operation in inside}
            changed += _mirror(root, os.path.join(site, top), files, changes.blobs)
        removed = [top for top in imported if not os.path.exists(os.path.join(site, top))]
        search = os.pathsep.join(filter(None, (site, env.get("PYTHONPATH"))))
        yield Overlay({"HOME": home, **env, "PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1"}, changed, removed)


def _mirror(live: str, target: str, files: dict[str, Entry | None], blobs: Blobs) -> list[str]:
    """Make `target` show `live` with `files` changed. "" stands for `live` itself."""
    entry = files.get("")
    if entry:
        with open(target, "wb") as stream:
            blobs.copy_into(entry["sha"], stream)
        durable.set_owner(target, entry["uid"], entry["gid"])
        os.chmod(target, entry["mode"])
        return [target]
    if not files:
        os.symlink(live, target)
        return []
    below: dict[str, dict[str, Entry | None]] = {}
    for name in set(os.listdir(live) if os.path.isdir(live) else []) - {bytecode.CACHE}:
        if not name.startswith(paths.RESERVED_PREFIX):
            below[name] = {}
    for path, after in files.items():
        if path:
            name, __, rest = path.partition("/")
            below.setdefault(name, {})[rest] = after
    os.mkdir(target)
    os.chmod(target, 0o755)
    written = [
        file
        for name, part in below.items()
        for file in _mirror(os.path.join(live, name), os.path.join(target, name), part, blobs)
    ]
    if not os.listdir(target):
        os.rmdir(target)
    return written
