"""Whether the files have a step's result already. In doubt they have not: a step dropped wrongly is a lost fix."""

from __future__ import annotations

import difflib
import json
import re

from ...module_utils._base.errors import FleetError
from ...module_utils._files import diffs
from ...module_utils._files.hunks import Hunk
from ...module_utils._files.spec import Alternative, Step
from ...module_utils._files.tree import Tree

_TELLING = 40  # characters, which do not occur elsewhere in a file by chance


def has_result(step: Step, tree: Tree, fails: bool) -> bool:
    """If the step `fails`, it is enough that its result is there among other lines than it expects."""
    if step["kind"] == "copy":
        found = ((tree.get(file["path"]), file) for file in step["files"])
        return bool(step["files"]) and all(
            now and now.sha == file["sha"] and file["path"] not in tree.staged for now, file in found
        )
    if step["kind"] == "delete":
        return not tree.files(step["path"])
    if step["kind"] == "append":
        added = _text(tree.blobs.read(step["sha"])).strip("\n")
        content = f"\n{_text(tree.read(step['path']))}\n"
        return bool(added) and (
            f"\n{added}\n" in content if len(added) >= _TELLING else content.rstrip().endswith(f"\n{added}")
        )
    if step["kind"] == "edit":
        content = _text(tree.read(step["path"]))
        return any(_is_edited(content, each, step["alternatives"]) for each in step["alternatives"])
    if step["kind"] == "diff":
        return _is_patched(json.loads(tree.blobs.read(step["sha"])), tree, fails)
    return False


def _text(data: bytes | str | None) -> str:
    return (data.decode(errors="surrogateescape") if isinstance(data, bytes) else data or "").replace("\r\n", "\n")


def _is_edited(content: str, edit: Alternative, alternatives: list[Alternative]) -> bool:
    old, new = _text(edit["find"]), _text(edit["replace"])
    # `x = 2` is not in `max = 25`.
    whole = r"(?<!\w)" * bool(re.match(r"\w", new)) + re.escape(new) + r"(?!\w)" * bool(re.match(r"\w", new[-1:]))
    rest, count = re.subn(whole, "\0", content) if new.strip() else (content, 1)
    if count != 1 or any(_text(each["find"]) in rest for each in alternatives):
        return False
    if new in old:  # it only removes text, so its result is also there if that text has merely changed
        return bool(content) and not _resembles(old.replace(new, "", 1), content)
    return True


def _resembles(removed: str, content: str) -> bool:
    lines = {line.strip() for line in content.splitlines()}
    longest = max(map(str.strip, removed.splitlines()), key=len, default="")
    return bool(difflib.get_close_matches(longest, lines, n=1, cutoff=0.7)) or longest in content


def _is_patched(document: diffs.Document, tree: Tree, loosely: bool) -> bool:
    """Takes the diff back, from its last change to its first."""
    try:
        reading = diffs.choose(document, tree)
    except FleetError:  # it fits several places, which applying it will say
        return False
    files: dict[str, str | None] = {}

    def read(path: str) -> str | None:
        return files[path] if path in files else _text(tree.read(path)) if tree.exists(path) else None

    for change, __, old, new in reversed(reading.inside):
        action, content = change["action"], read(new)
        if action == "delete":
            if content is not None:
                return False
            files[old] = "".join(_text(hunk["old"]) for hunk in change["hunks"])
            continue
        if change["refusal"] or (action == "modify" and not change["hunks"]):  # a binary, or only a mode
            return False
        if action == "rename" and read(old) is not None:
            return False
        for hunk in reversed(change["hunks"]):
            content = None if content is None else _before(content, hunk, loosely)
        if content is None:
            return False
        files[new] = None
        if action in ("modify", "rename"):
            files[old] = content
    return bool(reading.inside) and not reading.outside


def _before(content: str, hunk: Hunk, loosely: bool) -> str | None:
    """The file without the hunk, if it has it."""
    old, new = (_text(hunk[side]).splitlines(keepends=True) for side in ("old", "new"))
    lead, trail = hunk["leading"], hunk["trailing"]
    *above, rest = content.split("\n", max(hunk["new_start"] - 1, 0))
    result, original = "".join(new), "".join(old)
    # At its own line it needs no further proof, even if a twin elsewhere still has the old text.
    if lead + trail and rest.startswith(result) and (len(result) > len(original) or not rest.startswith(original)):
        return "\n".join([*above, original + rest[len(result) :]])
    for context in (max(lead, trail), *((1, 0) if loosely else ())):
        start, cut = max(lead - context, 0), max(trail - context, 0)
        was, now = ("\n" + "".join(lines[start : len(lines) - cut]) for lines in (old, new))
        is_trimmed = bool(start or cut)
        if is_trimmed and (len(now.strip()) < _TELLING or f"\n{content}".count(now) != 1):
            continue
        head, found, tail = f"\n{content}".partition(now)
        # A hunk that removes lines at its edge leaves a text that was there before, too.
        remains = was.strip() and (was in f"{head}\n{tail}" or (now in was and was in f"\n{content}"))
        if found and not remains:
            return f"{head}{was}{tail}"[1:]
    return None
