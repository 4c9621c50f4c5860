"""Roots that are only read, and their changed views in the state folder: the model, and packages `beside`.

A view is named by its content, so releases share one, and the next is built while the old server runs.

    views/NAME/model/FOLDER   the model, with links to its unchanged files
    views/NAME/packages/TOP   a package, among links to its neighbours, which a binary may look for at $ORIGIN/..
    views/NAME/path/TOP       a link to that. This folder leads PYTHONPATH.
    views/NAME/hooks/         views_helper, where it is needed
    views/NAME/files.json     the listing of packages/, once the view is whole

Until a release has served from it, a view of packages follows the vendor's files. From then on it stays as it is.
"""

from __future__ import annotations

import inspect
import os
import shutil
from typing import Any, Dict, Iterable, Iterator, List, Mapping, Union, cast

from .._base import digests, durable, paths
from .._base.errors import Damaged
from .._store import entries, releases
from .._store.blobs import Blobs
from .._store.records import Entry, RootRecord, State, ViewedRecord, view_of
from .._store.releases import ID_LENGTH
from .._store.store import Store
from . import views_helper
from .base import Base, Drift, untouched, walk
from .mirror import Mirror, NoRoom, Repair, SolidMirror

FOLDER = "views"
PAYLOAD = "payload-"  # begins the name of a root that holds a script's payload, and has its view from the start
Roots = Mapping[str, RootRecord]


def assign(store: Store, roots: Roots, model: str | None, beside: bool) -> dict[str, RootRecord]:
    """`roots`, with a view for the model, and with `beside` for every package."""
    assigned = dict(roots)
    roots = {path: record for path, record in roots.items() if not view_of(record)}
    for is_model in (True, False) if beside else (True,):
        group = {path: record for path, record in roots.items() if (record["top"] == paths.MODEL) == is_model}
        folder = store.path(FOLDER, digests.of_value(group)[:ID_LENGTH], "model" if is_model else "packages")
        for path, record in group.items():
            # vLLM and transformers read meaning into the name of a model's folder.
            name = os.path.basename(os.path.normpath(model or path)) if is_model else record["top"]
            assigned[path] = cast(ViewedRecord, {**record, "view": os.path.join(folder, name)})
    return assigned


def among(roots: Roots) -> dict[str, ViewedRecord]:
    return {path: cast(ViewedRecord, record) for path, record in roots.items() if view_of(record)}


def committed(state: State) -> dict[str, ViewedRecord]:
    return among(cast("Mapping[str, Roots]", state).get("views", {}))


def note_committed(state: State, roots: Roots) -> None:
    """A node without views has no such key."""
    record = cast("dict[str, object]", state)
    record.pop("views", None)
    record.update({"views": roots} if roots else {})


def folder_of(record: ViewedRecord) -> str:
    return os.path.dirname(os.path.dirname(record["view"]))


def search_path(roots: Roots) -> list[str]:
    """What must lead PYTHONPATH."""
    folders = {folder_of(record) for record in among(roots).values() if record["top"] != paths.MODEL}
    wanted = (os.path.join(folder, name) for folder in folders for name in ("hooks", "path"))
    return [path for path in wanted if os.path.isdir(path)]


def changed_files(record: RootRecord) -> dict[str, Entry | None]:
    return {relative: file["current"] for relative, file in record["files"].items()}


def drift(state: State) -> Iterator[Drift]:
    for path, record in sorted(committed(state).items()):
        if record["top"] != paths.MODEL and Base(path, untouched(record)).replaced:
            yield Drift(path, "upgraded")
        lacks_view = not record["files"] and not os.path.exists(record["view"])
        if lacks_view:
            yield Drift(record["view"], "deleted")
        for relative, wanted in sorted(changed_files(record).items()):
            if _is_servers_to_write(record, relative):
                continue
            file = entries.join(record["view"], relative)
            found = entries.observe(file)
            if entries.sha(found) != entries.sha(wanted):
                yield Drift(file, "edited" if found else "deleted")
    packages = [record for record in committed(state).values() if record["top"] != paths.MODEL]
    for folder in sorted({os.path.dirname(record["view"]) for record in packages}):
        for file in _damaged(folder, packages):
            yield Drift(file, "edited" if os.path.isfile(file) else "deleted")


def _is_servers_to_write(record: ViewedRecord, relative: str) -> bool:
    """A server may build, log and cache in a payload. Only its code must stay, and each switch resets the rest."""
    is_built_there = os.path.join(os.path.dirname(relative), "build.ninja") in record["files"]
    is_code = relative.endswith(".py") or (relative.endswith(".so") and not is_built_there)
    return record["top"].startswith(PAYLOAD) and not is_code


def build(store: Store, state: State, sources: Iterable[tuple[Base, ViewedRecord]], blobs: Blobs) -> None:
    """Make these views, or put them right. No server may be running from one."""
    by_folder: dict[str, list[tuple[Base, ViewedRecord]]] = {}
    for base, record in sources:
        by_folder.setdefault(os.path.dirname(record["view"]), []).append((base, record))
    for folder, group in by_folder.items():
        records = [record for __, record in group]
        if records[0]["top"] == paths.MODEL:
            _follow(Mirror(blobs), folder, group)
        elif folder_of(records[0]) in _served(store, state) and _is_whole(folder, records):
            _mend_packages(folder, group, blobs)
        else:
            _build_packages(folder, group, blobs)


def detach(store: Store, blobs: Blobs) -> None:
    """A view without a listing may have hard links to the vendor's files. Give it files of its own."""
    for name in paths.names(store.path(FOLDER)):
        packages = store.path(FOLDER, name, "packages")
        if os.path.isdir(packages) and not _has_listing(packages):
            mirror = SolidMirror(blobs, packages, _other_packages(packages))
            for path in [os.path.join(folder, file) for folder, __, files in os.walk(packages) for file in files]:
                if os.path.isfile(path) and not os.path.islink(path) and os.stat(path).st_nlink > 1:
                    mirror.detach(path)
            mirror.flush()
            if os.path.isdir(store.path(FOLDER, name, "path")):
                _write_listing(packages)


def collect(store: Store, kept: Iterable[Roots]) -> None:
    needed = {os.path.basename(folder_of(record)) for roots in kept for record in among(roots).values()}
    for name in set(paths.names(store.path(FOLDER))) - needed:
        shutil.rmtree(store.path(FOLDER, name))


def _other_packages(folder: str) -> list[str]:
    views = os.path.dirname(os.path.dirname(folder))
    others = (os.path.join(views, name, "packages") for name in paths.names(views))
    return [other for other in others if other != folder and _has_listing(other)]


def _served(store: Store, state: State) -> set[str]:
    """The folders of the views from which a kept release has served."""
    service: Any = state["service"] or {}
    ids = {service.get("last_good"), *(deploy["release"] for deploy in service.get("history", ()))}
    kept = (release for release in releases.newest_first(store) if release.id in ids)
    return {folder_of(record) for release in kept for record in among(release.roots).values()}


def _is_whole(packages: str, records: list[ViewedRecord]) -> bool:
    """path/ is made last."""
    has_roots = all(os.path.lexists(record["view"]) for record in records if not record["files"])
    return has_roots and os.path.isdir(packages) and os.path.isdir(os.path.join(os.path.dirname(packages), "path"))


def _damaged(packages: str, records: list[ViewedRecord]) -> list[str]:
    """Among the files that no pack has changed."""
    changed = {entries.join(record["view"], path) for record in records for path in record["files"]}
    return [file for path in _unlike_listing(packages) if (file := os.path.join(packages, path)) not in changed]


def _mend_packages(packages: str, group: list[tuple[Base, ViewedRecord]], blobs: Blobs) -> None:
    """Only a damaged file comes from the vendor's again."""
    records = [record for __, record in group]
    mirror, repair = SolidMirror(blobs, packages, _other_packages(packages)), Repair(blobs)
    damaged = _damaged(packages, records)
    for base, record in group:
        in_store = _originals_in_store(base)
        for file in (file for file in damaged if paths.is_within(file, record["view"])):
            path = file[len(record["view"]) + 1 :]
            durable.make_folder(os.path.dirname(file))
            mirror.update(base.absolute(path), file, {"": in_store[path]} if path in in_store else {})
        repair.update(record["view"], record["view"], changed_files(record))
    repair.flush()
    _make_importable(mirror, packages, records)
    if _has_listing(packages):
        _write_listing(packages)


def _follow(mirror: Mirror, folder: str, group: list[tuple[Base, ViewedRecord]]) -> None:
    durable.make_folder(folder)
    for base, record in group:
        mirror.update(base.path, record["view"], {**_originals_in_store(base), **changed_files(record)})
    mirror.flush()


def _build_packages(packages: str, group: list[tuple[Base, ViewedRecord]], blobs: Blobs) -> None:
    mirror, is_new = SolidMirror(blobs, packages, _other_packages(packages)), not os.path.isdir(packages)
    needs_listing = is_new or _has_listing(packages)  # otherwise `detach` has yet to see it
    try:
        _follow(mirror, packages, group)
    except NoRoom:
        if is_new:
            shutil.rmtree(os.path.dirname(packages))
        raise
    _make_importable(mirror, packages, [record for __, record in group])
    if needs_listing:
        _write_listing(packages)


def _originals_in_store(base: Base) -> dict[str, Entry | None]:
    """For a root that the old release has changed in place."""
    return {path: base.original(path) for path in base.record["files"] if base.original(path) != base.live(path)}


def _make_importable(mirror: Mirror, packages: str, records: list[ViewedRecord]) -> None:
    tops = {record["top"] for record in records}
    present = {top for top in tops if os.path.lexists(os.path.join(packages, top))}
    neighbours = {name: site for site in sorted({record["site"] for record in records}) for name in paths.names(site)}
    for name in set(neighbours) - tops:
        mirror.point(os.path.join(packages, name), os.path.join(neighbours[name], name))

    path, hooks = (os.path.join(os.path.dirname(packages), name) for name in ("path", "hooks"))
    mirror.keep_only(path, present)
    for top in present:
        mirror.point(os.path.join(path, top), os.path.join("..", "packages", top))

    hidden = sorted(_modules(tops) - _modules(present))
    if hidden or any(top.endswith(".pth") for top in present):
        durable.make_folder(hooks)
        for name, text in (("hidden", "\n".join(hidden)), ("sitecustomize.py", inspect.getsource(views_helper))):
            file = os.path.join(hooks, name)
            if entries.sha(entries.observe(file)) != digests.of_bytes(text.encode()):
                durable.write(file, text.encode())
    mirror.flush()


def _modules(tops: Iterable[str]) -> set[str]:
    return {top.split(".")[0] for top in tops if top.isidentifier() or top.endswith((".py", ".so"))}


Listing = Dict[str, List[Union[int, str]]]  # size, time and hash, by path


def _has_listing(packages: str) -> bool:
    return os.path.exists(_listing_file(packages))


def _write_listing(packages: str) -> None:
    known = _read_listing(packages)
    found = ((path, _describe(os.path.join(packages, path), known.get(path))) for path in walk(packages))
    listing = {path: entry for path, entry in found if entry}
    if listing != known or not listing:
        durable.write_json(_listing_file(packages), listing)


def _unlike_listing(packages: str) -> list[str]:
    """The listed paths that have another content now, or none."""
    now = (
        (path, entry, _describe(os.path.join(packages, path), entry)) for path, entry in _read_listing(packages).items()
    )
    return sorted(path for path, entry, found in now if not found or found[-1] != entry[-1])


def _listing_file(packages: str) -> str:
    return os.path.join(os.path.dirname(packages), "files.json")


def _read_listing(packages: str) -> Listing:
    try:
        return durable.read_json(_listing_file(packages)) or {}
    except Damaged:  # the next switch to the view writes it again
        return {}


def _describe(path: str, known: list[int | str] | None) -> list[int | str] | None:
    """A file is read only if its size or time is not the known one. An image keeps only whole seconds."""
    found = entries.regular(path)
    if found is None:
        return None
    summary = [found.st_size, int(found.st_mtime)]
    return known if known and known[:2] == summary else [*summary, digests.of_file(path)]
