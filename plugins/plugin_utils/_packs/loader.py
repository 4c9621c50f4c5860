"""From the user's list of packs to all that a node needs to stage them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._files.spec import Pack
from .._inputs.fields import Fields, describe, suggest
from . import copies, manifest, payloads
from .manifest import Manifest
from .sources import Blobs, Sources

SHIPPED = Path(__file__).resolve().parents[3] / "files" / "packs"
_FOR_SHELL = ("accept", "needs")


class Bundle(NamedTuple):
    packs: list[Pack]
    sources: dict[str, Path | bytes]  # of steps and kernels, by SHA-256
    folders: list[Path]  # each pack's folder
    warnings: list[str]
    listed: list[Pack]  # one for each entry, so without those that are only included


def load(
    entries: Sequence[str | Mapping[str, Any]],
    find: Callable[[str], str],
    render: Callable[[str], str],
) -> Bundle:
    """Read the packs, or raise a FleetError with every problem.

    `find` makes a user's relative path absolute, and `render` gives the text of the template at an absolute path.
    """
    if not isinstance(entries, (list, tuple)):
        raise FleetError(f"The packs must be a list, found {describe(entries)}. Write [] for none.")
    problems: list[str] = []
    warnings: list[str] = []
    manifests: list[Manifest] = []
    blobs = Blobs()
    of_packs: list[Sources] = []
    included: list[str] = []

    def add(entry: object, where: str) -> None:
        fields = _entry(entry, where, problems)
        with fields.guard():
            folder, payload = _folder(fields, find), _payload(fields, find)
            if folder and (payload or "payload" not in fields):
                sources = Sources(folder, payload, blobs)
                sources.for_shell = {key: fields.texts(key) for key in _FOR_SHELL if key in fields}
                read = manifest.read(sources, render, problems)
                for name in read.includes:
                    if name not in (*included, *(each.pack["name"] for each in manifests)):
                        included.append(name)
                        add({"name": name}, f"{folder / manifest.MANIFEST}, includes")
                manifests.append(read)
                if not (problems or any(step["kind"] == "shell" for step in read.pack["steps"])):
                    for key in sources.for_shell:
                        fields.problem(f"{key!r} is for shell steps, and this pack has none. Remove it.")
                read.pack["commit"] = payloads.commit(sources)
                warnings.extend(sources.warnings)
                of_packs.append(sources)

    expected, names = 0, []
    for number, entry in enumerate(entries, 1):
        if entry not in included:
            expected += 1
            add(entry, f"pack {number}")
        names.append(entry if entry in included or not manifests else manifests[-1].pack["name"])
    warnings.extend(copies.left_behind(of_packs))
    problems.extend(_order_problems(manifests, complete=len(manifests) == expected + len(included)))
    refuse("The packs cannot be used. Nothing was changed.", problems)
    packs = [each.pack for each in manifests]
    listed = [pack for name in names for pack in packs if pack["name"] == name]
    return Bundle(packs, blobs.by_sha, [each.folder for each in manifests], warnings, listed)


def _entry(entry: object, where: str, problems: list[str]) -> Fields:
    if isinstance(entry, str):
        entry = {"path" if "/" in entry or entry.startswith((".", "~")) else "name": entry}
    fields = Fields(entry, where, problems)
    fields.allow("name", "path", "payload", *_FOR_SHELL)
    return fields


def _existing(path: str, find: Callable[[str], str]) -> Path:
    if "\0" in path:
        raise FleetError(f"{path!r} is no path. Remove the NUL character.")
    expanded = os.path.expanduser(path)
    folder = Path(expanded if os.path.isabs(expanded) else find(expanded))
    if not os.path.isdir(folder):
        found = "is not a folder" if os.path.exists(folder) else "does not exist"
        raise FleetError(f"{folder} {found}. Give the path of a folder on the controller.")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise FleetError(f"Cannot read the folder {folder}. Check its permissions.")
    return folder


def _folder(fields: Fields, find: Callable[[str], str]) -> Path | None:
    key = fields.one_of("name", "path")
    value = fields.text(key, required=True) if key else ""
    if not value:
        return None
    if key == "path":
        return _existing(value, find)
    shipped = sorted(file.parent.name for file in SHIPPED.glob(f"*/{manifest.MANIFEST}"))
    if value not in shipped:
        raise FleetError(
            f"no pack called {value!r} ships with the collection. {suggest(value, shipped)} "
            f"For a folder of your own, write {'./' + value!r}."
        )
    return SHIPPED / value


def _payload(fields: Fields, find: Callable[[str], str]) -> Path | None:
    if "payload" not in fields:
        return None
    if not isinstance(fields.raw["payload"], Mapping):
        path = fields.text("payload", required=True)
        return _existing(path, find) if path else None
    payload = fields.child("payload")
    payload.allow("git", "ref")
    url, ref = payload.text("git", required=True), payload.text("ref", required=True)
    if not (url and ref):
        return None
    is_remote = ":" in url.split("/")[0]
    return payloads.fetch(url if is_remote else str(_existing(url, find)), ref)


def _order_problems(manifests: list[Manifest], complete: bool) -> list[str]:
    """`complete` is false if some pack could not be read: it may be the one that another requires."""
    names = [each.pack["name"] for each in manifests]
    problems = []
    for index, (name, each) in enumerate(zip(names, manifests)):
        if name and name in names[:index]:
            first = manifests[names.index(name)].folder
            where = f"as {first} and as {each.folder}" if first != each.folder else f"as {first}"
            problems.append(f"The pack {name} is listed twice, {where}. List it once, or rename one.")
        for required in each.requires:
            if required == name:
                problems.append(f"The pack {name} requires itself. Remove that from its requires.packs.")
            elif required in names[index:] and required not in names[:index]:
                problems.append(f"The pack {name} requires {required}, which comes after it. List {required} first.")
            elif required not in names and complete:
                problems.append(f"The pack {name} requires {required}, which is not listed. Add it before {name}.")
        for other in each.conflicts:
            if other in names and other != name:
                problems.append(f"The packs {' and '.join(sorted((name, other)))} conflict. Remove one of them.")
    return problems
