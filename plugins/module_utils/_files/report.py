"""Changes as Ansible shows them: a list for the result, and texts for --diff."""

from __future__ import annotations

import os
from typing import Any, Iterator, NamedTuple

from .._store import entries
from .._store.records import Entry
from .changes import Changes

MAX_FILE_BYTES = 256 << 10
MAX_TOTAL_BYTES = 8 << 20


class _Side(NamedTuple):
    entry: Entry
    file: str  # has its content


class _Change(NamedTuple):
    path: str
    before: _Side | None
    after: _Side | None


def summary(changes: Changes, with_diff: bool) -> dict[str, Any]:
    """Call it before the commit, while the old files are still there."""
    listed = [*_in_place(changes, with_diff), *_in_views(changes, with_diff)]
    result: dict[str, Any] = {
        "changes": [{"path": change.path, "action": _action(change)} for change in listed],
        "drift": [drift._asdict() for drift in changes.drift],
    }
    if with_diff:
        result["diff"] = _diffs(listed)
    return result


def _stored(changes: Changes, entry: Entry | None, with_diff: bool) -> _Side | None:
    return _Side(entry, changes.blobs.path(entry["sha"]) if with_diff else "") if entry else None


def _at(path: str) -> _Side | None:
    entry = entries.observe(os.path.realpath(path))
    return _Side(entry, path) if entry else None


def _in_place(changes: Changes, with_diff: bool) -> Iterator[_Change]:
    for operation in changes.files:
        path, before = operation["path"], operation["before"]
        yield _Change(path, _Side(before, path) if before else None, _stored(changes, operation["after"], with_diff))


def _in_views(changes: Changes, with_diff: bool) -> Iterator[_Change]:
    """How the files that will be served differ from those that are."""
    for root in sorted({*changes.old_views, *changes.views}.difference(changes.roots)):
        old, new = changes.old_views.get(root), changes.views.get(root)
        wanted = new["files"] if new else {}
        for relative in sorted({*wanted, *(old["files"] if old else ())}):
            before = _at(entries.join(old["view"] if old else root, relative))
            if relative in wanted:
                after = _stored(changes, wanted[relative]["current"], with_diff)
            else:
                after = _at(entries.join(root, relative))
            if _content(before) != _content(after):
                yield _Change(entries.join((new or changes.old_views[root])["view"], relative), before, after)


def _content(side: _Side | None) -> tuple[str, int] | None:
    return (side.entry["sha"], side.entry["mode"]) if side else None


def _action(change: _Change) -> str:
    return "delete" if not change.after else "replace" if change.before else "create"


def _diffs(listed: list[_Change]) -> list[dict[str, str]]:
    diffs, room = [], MAX_TOTAL_BYTES
    for path, before, after in listed:
        old, new = (_text(side.file, min(room, MAX_FILE_BYTES)) if side else "" for side in (before, after))
        if old is None or new is None or old == new:
            old, new = _describe(before), _describe(after)
        room -= len(old) + len(new)
        diffs.append(
            {
                "before_header": path if before else "/dev/null",
                "after_header": path if after else "/dev/null",
                "before": old,
                "after": new,
            }
        )
    return diffs


def _text(file: str, limit: int) -> str | None:
    """None for a binary or a large file."""
    if os.path.getsize(file) > limit:
        return None
    with open(file, "rb") as stream:
        data = stream.read()
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def _describe(side: _Side | None) -> str:
    if side is None:
        return ""
    entry, file = side
    owner = f"{entry['uid']}:{entry['gid']}"
    return f"{os.path.getsize(file)} bytes, sha256 {entry['sha']}, mode {entry['mode']:04o}, owner {owner}\n"
