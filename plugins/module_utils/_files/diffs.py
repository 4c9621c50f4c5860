"""A parsed diff applied to the staged files, with the result that `git apply` or `git am` gives."""

from __future__ import annotations

import json
import re
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict

from .._base import paths
from .._base.errors import FleetError, refuse
from . import hunks

if TYPE_CHECKING:
    from .tree import Tree

# "fill" is a plain diff from nothing: its file may be empty or missing.
Action = Literal["modify", "fill", "create", "delete", "rename", "copy"]

# Folders in which repositories and interpreters keep packages.
_LAYOUTS = ("src", "lib", "python", "site-packages", "dist-packages")
# Careless wheels install these folders of their repository, which have nothing to do with the diff's.
_STRAYS = ("test", "tests", "docs", "examples", "benchmarks", "scripts", "tools", "csrc")
_HEADLINE = "The diff does not apply."


class Change(TypedDict):
    """One file's section."""

    action: Action
    old: str  # as the diff spells it, before any stripping; never /dev/null
    new: str
    hunks: list[hunks.Hunk]
    executable: bool | None  # None keeps the mode
    refusal: str | None  # why it cannot be applied; an error unless it is excluded


class _Rare(TypedDict, total=False):
    directory: str  # the folder that the diff's paths start in


class Document(_Rare):
    commits: list[list[Change]]
    exclude: list[str]
    strip: int | None


class _Placed(NamedTuple):
    change: Change
    commit: int
    old: str  # target paths
    new: str


class _Reading(NamedTuple):
    """What the diff means at one strip level."""

    level: int
    inside: list[_Placed]
    outside: list[Change]
    found: int  # files that it expects, and that are there
    missing: int

    @property
    def fits(self) -> bool:
        return not self.outside and not self.missing


def apply(document: Document, tree: Tree) -> None:
    reading = choose(document, tree)
    problems = _outside(reading.outside)
    if not reading.inside and not problems:
        problems.append(
            f"exclude {json.dumps(document['exclude'])} leaves nothing of it. Narrow that, or drop the step."
        )
    commits: dict[int, list[_Placed]] = {}
    for placed in reading.inside:
        commits.setdefault(placed.commit, []).append(placed)
    failed: set[str] = set()
    for commit in commits.values():
        problems.extend(_apply_commit(commit, tree, failed))
    refuse(_HEADLINE, problems)


def _parts(name: str) -> list[str]:
    return re.split("/+", name)


def _stripped(change: Change, level: int, directory: str = "") -> tuple[str, str]:
    old, new = ("/".join(_parts(name)[level:]) for name in (change["old"], change["new"]))
    if directory:
        old, new = (name and f"{directory}/{name}" for name in (old, new))
    if change["action"] in ("rename", "copy"):
        return old, new
    # As git has it: the new name, unless that is the old one with a suffix such as ".new".
    name = old if not new or (old and new.startswith(old)) else new
    return name, name


def _is_excluded(change: Change, level: int, patterns: list[str], directory: str = "") -> bool:
    """Patterns may leave out any of the stripped folders, but nothing of the target path."""
    names = {_stripped(change, each)[1] for each in range(level + 1)} if patterns else set()
    names.add(_stripped(change, level, directory)[1])
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, pattern.rstrip("/") + "/*")
        for pattern in patterns
        for name in names
    )


def _is_installed(path: str, tree: Tree) -> bool:
    if path.startswith(paths.MODEL):
        return True
    top, __, rest = path.partition("/")
    module = top if rest else top[: -len(".py")] * top.endswith(".py")
    return module.isidentifier() and tree.has_package(top) and (top not in _STRAYS or tree.exists(path))


def _is_clean(path: str) -> bool:
    try:
        paths.target(path)
    except FleetError:
        return False
    return True


def _last_stripped(change: Change, level: int) -> str:
    return "".join(_parts(change["new"])[level - 1 : level]) if level else ""


def _read_at(level: int, document: Document, tree: Tree) -> _Reading:
    inside, outside, directory = [], [], document.get("directory", "")
    for number, commit in enumerate(document["commits"]):
        for change in commit:
            if not _is_excluded(change, level, document["exclude"], directory):
                old, new = _stripped(change, level, directory)
                if all(_is_clean(path) and _is_installed(path, tree) for path in (old, new)) and not _climbs(change):
                    inside.append(_Placed(change, number, paths.target(old), paths.target(new)))
                else:
                    outside.append(change)
    # Beside src/pkg/, a docs/pkg/ is no part of the package.
    if level > 1 and any(_last_stripped(placed.change, level) in _LAYOUTS for placed in inside):
        outside += [placed.change for placed in inside if _last_stripped(placed.change, level) not in _LAYOUTS]
        inside = [placed for placed in inside if _last_stripped(placed.change, level) in _LAYOUTS]
    made = {placed.new for placed in inside if placed.change["action"] not in ("modify", "delete")}
    expected = {placed.old for placed in inside if placed.change["action"] not in ("create", "fill")} - made
    found = sum(_is_clean(path) and tree.exists(path) for path in expected)
    return _Reading(level, inside, outside, found, len(expected) - found)


def _climbs(change: Change) -> bool:
    """Whether a name has `..` after a folder. At its start that only says where diff was run."""
    return any(".." in _parts(re.sub(r"^(\.\.?/+)*", "", name)) for name in (change["old"], change["new"]))


def _changes(document: Document) -> list[Change]:
    return [change for commit in document["commits"] for change in commit]


def choose(document: Document, tree: Tree) -> _Reading:
    reading = _choose_level(document, tree)
    if reading.fits or reading.found or "directory" in document:
        return reading
    return _choose_directory(document, tree) or reading


def _choose_directory(document: Document, tree: Tree) -> _Reading | None:
    """A diff that was made inside a package belongs to the one folder that has all its files."""
    level = _usual_level(document)
    tops = sorted(set(filter(tree.has_package, tree.beside)))
    changes = [change for change in _changes(document) if not _is_excluded(change, level, document["exclude"])]
    names = [_stripped(change, level)[0] for change in changes if change["action"] not in ("create", "fill")]
    # One that names its package is for another version of it, and not for another folder.
    if not names or not _is_clean(names[0]) or any(part in tops for each in changes for part in _parts(each["new"])):
        return None
    ending = "/" + paths.target(names[0])
    folders = [path[: -len(ending)] for top in tops for path in tree.files(top) if path.endswith(ending)]
    readings = {folder: _read_at(level, {**document, "directory": folder}, tree) for folder in folders}
    fitting = [folder for folder, reading in readings.items() if reading.fits]
    if len(fitting) > 1:
        refuse(
            "The diff fits more than one folder. Choose one with `directory`.",
            (f"directory: {folder} changes {readings[folder].inside[0].new}" for folder in fitting[:10]),
        )
    return readings[fitting[0]] if fitting else None


def _usual_level(document: Document) -> int:
    if document["strip"] is not None:
        return document["strip"]
    return int(any(map(_has_prefix, _changes(document))))


def _choose_level(document: Document, tree: Tree) -> _Reading:
    if document["strip"] is not None or "directory" in document:
        return _read_at(_usual_level(document), document, tree)
    depth = max(len(_parts(name)) for change in _changes(document) for name in (change["old"], change["new"]))
    readings = [_read_at(level, document, tree) for level in range(min(max(depth, 2), 32))]
    # With no existing file as evidence, only the usual levels count: b/tests/vllm/new.py is not for vllm/.
    plausible = [
        reading
        for reading in readings
        if reading.found
        or any(reading.level <= 1 or _last_stripped(each.change, reading.level) in _LAYOUTS for each in reading.inside)
    ]
    fitting = [reading for reading in plausible if reading.fits]
    if len(fitting) > 1:
        refuse(
            "The diff fits at more than one strip level. Choose one with `strip`.",
            (f"strip: {reading.level} changes {reading.inside[0].new}" for reading in fitting),
        )
    # If none fits, the nearest one explains why.
    return max(fitting or plausible or readings[1:2], key=lambda reading: (reading.found, len(reading.inside)))


def _has_prefix(change: Change) -> bool:
    """Whether git or diff has put a folder of its own before the name."""
    old, new = _parts(change["old"]), _parts(change["new"])
    return len(new) > 1 and (old[0] != new[0] or new[0] in ("a", "b"))


def _shown(change: Change) -> str:
    return "/".join(_parts(change["new"])[_has_prefix(change) :])


def _outside(changes: list[Change]) -> list[str]:
    problems = []
    names = []
    for change in changes:
        if _climbs(change):
            problems.append(
                f"{change['old']} to {change['new']} leaves its root through '..'. Remove it from the diff."
            )
        elif change["refusal"]:
            problems.append(f"{_shown(change)} {change['refusal']}")
        elif change["action"] in ("rename", "copy"):
            problems.append(
                f"{_shown(change)} is a {change['action']} of {change['old']}, and one of them is in no installed "
                "package. Exclude it, or write the diff with --no-renames."
            )
        else:
            names.append(_shown(change))
    if names:
        patterns = sorted({name.partition("/")[0] + "/*" * ("/" in name) for name in names})
        problems.append(
            "These paths are in no installed package:\n"
            + "".join(f"  {name}\n" for name in dict.fromkeys(names))
            + f"Leave them out with `exclude: {json.dumps(patterns, ensure_ascii=False)}`. "
            "If the diff was made inside a package, name that folder, as in `directory: vllm`. If its paths have "
            "folders before the package's name, take those off with `strip`."
        )
    return problems


def _apply_commit(commit: list[_Placed], tree: Tree, failed: set[str]) -> list[str]:
    """Renames and copies read the files as they were before the commit, so two files can swap names."""
    problems = []
    written: dict[str, tuple[bytes, int | None]] = {}
    removed: set[str] = set()
    leaving = {placed.old for placed in commit if placed.change["action"] in ("delete", "rename")}
    for placed in commit:
        action = placed.change["action"]
        if placed.old in failed:  # what follows from an earlier failure would only hide it
            failed.add(placed.new)
            continue
        try:
            if placed.change["refusal"]:
                raise FleetError(f"{placed.new} {placed.change['refusal']}")
            before = _before(placed, tree, written, removed)
            is_taken = placed.new in written or (placed.new not in leaving and tree.exists(placed.new))
            if action in ("create", "rename", "copy") and is_taken:
                raise FleetError(
                    f"{placed.new} already exists, and the diff creates it. "
                    "Exclude it if this version has the change, or delete it in an earlier step."
                )
            data, mode = _after(placed, *before)
        except FleetError as error:
            problems.extend(error.problems)
            failed.add(placed.new)
            continue
        if action in ("delete", "rename"):
            removed.add(placed.old)
        if action == "delete":
            written.pop(placed.old, None)
        else:
            written[placed.new] = (data, mode)
    try:
        for path in sorted(removed - set(written)):
            if tree.exists(path):
                tree.delete(path)
        for path, (data, mode) in written.items():
            tree.write(path, data, mode)
    except FleetError as error:
        problems.extend(error.problems)
    return problems


def _before(
    placed: _Placed, tree: Tree, written: dict[str, tuple[bytes, int | None]], removed: set[str]
) -> tuple[bytes, int | None]:
    action = placed.change["action"]
    if action == "create":
        return b"", 0o644
    is_move = action in ("rename", "copy")
    if placed.old in written and not is_move:
        return written[placed.old]
    data = tree.read(placed.old) if is_move or placed.old not in removed else None
    if data is not None:
        return data, tree.mode(placed.old)
    if action == "fill":
        return b"", 0o644
    raise FleetError(f"{placed.old} does not exist, and the diff needs it. Write the diff against this version.")


def _after(placed: _Placed, data: bytes, mode: int | None) -> tuple[bytes, int | None]:
    result = hunks.apply(data, placed.change["hunks"], placed.old)
    if placed.change["action"] == "delete" and result:
        raise FleetError(f"{placed.old} has more than the diff deletes with it. Write the diff against this version.")
    executable = placed.change["executable"]
    if executable is None or mode is None:
        return result, mode
    return result, mode | (mode & 0o444) >> 2 if executable else mode & ~0o111
