"""First contact with roots that someone else has patched: the user supplies what the vendor shipped."""

from __future__ import annotations

import os
from typing import Mapping, Sequence

from .._base.errors import FleetError, refuse
from .._store import bytecode, entries
from .._store.blobs import Blobs
from .._store.records import Access, Entry, Managed, RootRecord
from .base import Base
from .spec import Pack
from .survey import InterpreterSurvey


def adopt(survey: InterpreterSurvey, originals: Mapping[str, tuple[str, int]], packs: Sequence[Pack]) -> list[str]:
    """Record, in `survey.adopted`, how each unmanaged root differs from `originals` (target path to hash and mode).

    Returns the hashes of the originals that the node needs. The pins are then checked against those, as ever.
    """
    by_top: dict[str, dict[str, tuple[str, int]]] = {}
    for path, (sha, mode) in originals.items():
        top, __, relative = path.partition("/")
        by_top.setdefault(top, {})[relative] = sha, mode
    if by_top:
        if not any(map(survey.named, by_top)):
            raise FleetError(
                f"The supplied originals are of {', '.join(by_top)}, which {survey.installs.python} does not find. "
                "Their folder must have the package's own name."
            )
        for top in _own_packages(survey, packs):
            by_top.setdefault(top, {})
    for top, files in by_top.items():
        for base in survey.named(top):
            if base.path not in survey.state["roots"]:
                survey.adopt(base, _as_found(base, files))
    found = (file for record in survey.adopted.values() for file in record["files"].values())
    return [file["original"]["sha"] for file in found if file["original"]]


def keep_found(survey: InterpreterSurvey, blobs: Blobs) -> list[str]:
    """Copy the adopted files as they are into the blobs. Returns their hashes."""
    shas = []
    for path, record in survey.adopted.items():
        for relative, file in record["files"].items():
            if file["current"]:
                blobs.add_file(entries.join(path, relative), file["current"]["sha"])
                shas.append(file["current"]["sha"])
    return shas


def _own_packages(survey: InterpreterSurvey, packs: Sequence[Pack]) -> set[str]:
    """Packages that the packs bring, and that are here already without any installer's record."""
    copied = (file for pack in packs for step in pack["steps"] if step["kind"] == "copy" for file in step["files"])
    pinned = {path.split("/")[0] for pack in packs for path in pack["pins"]}
    scripted = (top for pack in packs for step in pack["steps"] if step["kind"] == "shell" for top in step["packages"])
    tops = {*(file["path"].split("/")[0] for file in copied), *scripted} - pinned - {"vllm"}
    return {top for top in tops if not any(base.metadata for base in survey.named(top))}


def _as_found(base: Base, supplied: Mapping[str, tuple[str, int]]) -> RootRecord:
    files: dict[str, Managed] = {}
    foreign = []
    present = [relative for relative in base.originals() if not os.path.islink(base.absolute(relative))]
    for relative in sorted({*present, *supplied}):
        live, original = base.live(relative), None
        if relative in supplied:
            sha, mode = supplied[relative]
            uid, gid = base.owner_for_new()
            original = Entry(sha=sha, mode=mode, uid=uid, gid=gid) if live is None else {**live, "sha": sha}
        if live != original:
            files[relative] = {"original": original, "current": live}
            if live and base.installed.get(relative) == live["sha"]:
                foreign.append(base.absolute(relative))
    refuse(
        f"The supplied originals are not those of {base.path}, version {base.base_version}: these files are as the "
        "installer left them, and the originals lack them or differ. Supply the whole package from this node's image.",
        foreign[:20],
    )
    had = {parent for relative in supplied for parent in entries.parents(relative)}
    made = {parent for relative in files for parent in entries.parents(relative)} - had
    folders: dict[str, Access | None] = dict.fromkeys(sorted(_with_empty_ones(base, made)))
    return {**base.record, "files": files, "folders": folders}


def _with_empty_ones(base: Base, made: set[str]) -> set[str]:
    """An empty folder inside one that a script made, such as that of a failed build, would keep it importable."""
    outermost = (folder for folder in made if not made.intersection(entries.parents(folder)))
    inside = (path for folder in outermost for path, __, __ in os.walk(base.absolute(folder)))
    found = (path[len(base.path) + 1 :] for path in inside)
    return made.union(folder for folder in found if bytecode.CACHE not in folder.split("/"))
