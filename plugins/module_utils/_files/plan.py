"""Computes the files of a release from the vendor's originals and the ordered packs. Writes to no root."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from typing import Collection, Iterable, Sequence

from .._base.errors import FleetError, refuse
from .._records.needs import Lacking
from .._store.blobs import Blobs
from .._store.records import Entry, Managed, RootRecord
from . import pins, steps, versions
from .base import Base
from .scripts import Scripts
from .sharing import Sharing
from .spec import Pack
from .survey import InterpreterSurvey
from .tree import Staged, Tree


class Plan:
    """After construction, `trees` hold the packs' results. `pinned` has, by pack, the originals that each one met."""

    def __init__(
        self,
        survey: InterpreterSurvey,
        blobs: Blobs,
        packs: Sequence[Pack],
        check_pins: bool = True,
        trust_modified: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        self.survey = survey
        self.packs = packs
        self.check_pins = check_pins
        self.trust_modified = trust_modified
        self.sharing = sharing or Sharing(blobs)
        self.imports: list[str] = []
        self.warnings: list[str] = []
        self.trees: list[Tree] = []
        self.pinned: dict[str, dict[str, set[str]]] = {pack["name"]: {} for pack in packs}
        self._problems: list[str] = []
        beside = ["vllm", *(top for pack in packs for top in packages_of(pack))]
        while not self.trees or len(self.trees) < self._most_roots():
            self.trees.append(Tree(survey, blobs, len(self.trees), beside))
            self._run(self.trees[-1])
        self._refuse()
        self.sharing.hand_over()

    def add(self, path: str, sha: str, mode: int) -> None:
        """Put a built kernel into every root. It may replace a file of the vendor's only if some pack pins that."""
        accepted = [sha for pack in self.packs for sha in pack["pins"].get(path, [])]
        for tree in self.trees:
            original = tree.original(path)
            if original and path not in tree.staged and original.sha not in accepted:
                self._problems += pins.problems(tree, [pins.Failure("A kernel", path, original.sha, accepted)])
            tree.put(path, sha, mode)
        self._refuse()

    def roots(self, always: Sequence[Base] = ()) -> dict[str, RootRecord]:
        """The record of each root that differs from the vendor's, and of those in `always`."""
        records: dict[str, RootRecord] = {}
        for tree in self.trees:
            files: dict[str, dict[str, Managed]] = {}
            for path, staged in _with_orphaned_bytecode(tree).items():
                base, relative = tree.locate(path)
                if staged != tree.original(path):
                    managed: Managed = {"original": base.original(relative), "current": _entry(base, relative, staged)}
                    files.setdefault(base.top, {})[relative] = managed
            for top, managed_files in files.items():
                base = tree.base(top)
                records.setdefault(base.path, self._record(base, managed_files, tree.versions.get(top)))
        payloads = {view: record for tree in self.trees for view, record in tree.carried.items()}
        for record in payloads.values():
            path = os.path.join(record["site"], record["top"])
            while path in records:  # of another step, or for another install
                path += "+"
            records[path] = record
        for base in always:
            records.setdefault(base.path, self._record(base, {}, None))
        return records

    def kept(self) -> list[str]:
        """What the store must keep, beyond the files, so that the next run sends and computes nothing."""
        sources = {sha for pack in self.packs for sha in pack["blobs"]}
        return sorted(sources.union(*(tree.kept for tree in self.trees)))

    def _record(self, base: Base, files: dict[str, Managed], wheel: tuple[str, str] | None) -> RootRecord:
        record: RootRecord = {**base.record, "owner": self.survey.owner, "files": files, "folders": {}}
        record["base_version"] = record["version"] = base.base_version
        if wheel:
            record["distribution"], record["version"] = wheel
            record["metadata_site"] = record["site"]
        return record

    def _most_roots(self) -> int:
        return max((len(self.survey.named(top)) for tree in self.trees for top in tree.bases), default=1)

    def _refuse(self) -> None:
        met = {path for files in self.pinned.values() for path in files}
        touched = {tree.locate(path)[0].path for tree in self.trees for path in met.union(tree.staged)}
        touched.update(tree.bases[top].path for tree in self.trees for top in tree.bases if top == "vllm")
        # A root that is not ours explains every other problem.
        refuse("Nothing was changed:", filter(None, map(self.survey.objection, sorted(touched))))
        refuse("The packs do not apply, and nothing was changed:", self._problems)

    def _run(self, tree: Tree) -> None:
        scripts = Scripts(tree, self.sharing)
        failures: list[pins.Failure] = []
        problems = []
        for pack in self.packs:
            self._check_versions(pack, tree)
            tree.on_touch = check = pins.PinCheck(tree, pack)
            before = dict(tree.staged)
            for step in pack["steps"]:
                check.step = f"Pack {pack['name']}, {step['label']}"
                try:
                    if steps.is_due(step, tree):
                        steps.apply(step, pack, tree, scripts)
                except Lacking:  # no problem of the step's: it ends the call
                    raise
                except FleetError as error:
                    why = f"\nWhy this step exists: {step['why']}" if step["why"] else ""
                    problems += [f"{check.step}: {problem}{why}" for problem in error.problems]
            if not (problems or tree.index):
                written = [path for path, now in tree.staged.items() - before.items() if now]
                named = imported_files(pack["imports"], written)
                modules = [path for path in named if not _is_plain_library(path, tree)]
                problems += self._note_imports(pack, modules)
            failures += check.failed() if self.check_pins else []
            for path, (sha, __) in check.met.items():
                self.pinned[pack["name"]].setdefault(path, set()).add(sha)
        self.warnings += [each for each in scripts.warnings if each not in self.warnings]
        self._problems += problems if self.trust_modified else pins.explain(tree, self.packs, failures, problems)

    def _note_imports(self, pack: Pack, written: list[str]) -> list[str]:
        """Only here is it known what a shell script writes. Returns problems."""
        names, unmatched = expand_imports(pack["imports"], written)
        self.imports += [name for name in names if name not in self.imports]
        return [f"Pack {pack['name']}: {entry!r} in 'imports' matches no module that it writes." for entry in unmatched]

    def _check_versions(self, pack: Pack, tree: Tree) -> None:
        for top, specifier in pack["packages"].items():
            needs = f"Pack {pack['name']} requires {top}{specifier}"
            if not tree.has_package(top):
                self._problems.append(
                    f"{needs}, which {self.survey.installs.python} does not find. Check the interpreter and PYTHONPATH."
                )
                continue
            version = tree.version(top)
            if specifier and not (version and versions.satisfies(version, specifier)):
                self._problems.append(
                    f"{needs}, and {tree.base(top).path} is {version or 'of no known version'}. "
                    "Install that version, or use a pack written for this one."
                )


def packages_of(pack: Pack) -> list[str]:
    """The top-level names that a pack is known to be about."""
    targets = list(pack["pins"])
    for step in pack["steps"]:
        if step["kind"] == "copy":
            targets += [file["path"] for file in step["files"]]
    return list(dict.fromkeys([*pack["packages"], *(path.split("/")[0] for path in targets)]))


def _is_plain_library(path: str, tree: Tree) -> bool:
    """One that modules are linked with, and that is none itself."""
    return path.endswith(".so") and b"PyInit_" not in (tree.read(path) or b"")


def _with_orphaned_bytecode(tree: Tree) -> dict[str, Staged | None]:
    """A `.pyc` that lies beside a deleted source would be imported in its place, so it goes too."""
    deleted = [path + "c" for path, staged in tree.staged.items() if staged is None and path.endswith(".py")]
    return {**dict.fromkeys(filter(tree.exists, deleted)), **tree.staged}


def _entry(base: Base, relative: str, staged: Staged | None) -> Entry | None:
    if staged is None:
        return None
    original = base.original(relative)
    uid, gid = (original["uid"], original["gid"]) if original else base.owner_for_new()
    return {"sha": staged.sha, "mode": staged.mode, "uid": uid, "gid": gid}


_MODULE = re.compile(r"([\w/]+?)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so)")


def imported_files(entries: Iterable[str], written: Collection[str]) -> list[str]:
    """Of a pack's `imports`, which are module names and globs over what it writes: the files that a glob matches."""
    globs = [entry.lstrip("!?") for entry in entries if "/" in entry]
    found = (
        path for glob in globs for path in written if path.count("/") == glob.count("/") and fnmatchcase(path, glob)
    )
    return sorted(set(found))


def _modules_of(entry: str, written: Collection[str]) -> list[str]:
    """The modules that one entry stands for."""
    if "/" not in entry:
        return [entry]
    return [match[1].replace("/", ".") for match in map(_MODULE.fullmatch, imported_files([entry], written)) if match]


def expand_imports(entries: list[str], written: list[str]) -> tuple[list[str], list[str]]:
    """The modules to import, and the globs that match none. `!` leaves out, and a glob with `?` may match none."""
    wanted = {entry: _modules_of(entry, written) for entry in entries if not entry.startswith("!")}
    left_out = {name for entry in entries if entry.startswith("!") for name in _modules_of(entry[1:], written)}
    names = (name for found in wanted.values() for name in found if name not in left_out)
    return list(dict.fromkeys(names)), [entry for entry, found in wanted.items() if not found and entry[0] != "?"]
