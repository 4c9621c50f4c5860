"""Hunks applied to one file's bytes, at the lines where `git apply` puts them. There is no fuzz."""

from __future__ import annotations

import difflib
from typing import Callable, Iterator, TypedDict

from .._base.errors import refuse


class Hunk(TypedDict):
    old_start: int  # line numbers from the header
    new_start: int
    old: str  # with context; bytes that are not UTF-8 are escaped as surrogates
    new: str
    leading: int  # lines of context
    trailing: int


def _lines(data: bytes) -> list[bytes]:
    """Only LF ends a line."""
    *whole, last = data.split(b"\n")
    return [line + b"\n" for line in whole] + ([last] if last else [])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def apply(data: bytes, hunks: list[Hunk], path: str) -> bytes:
    """Raises with every hunk that does not match."""
    convert = _to_endings_of(data, hunks)
    lines = _lines(data)
    unpatched: list[bytes | None] = list(lines)  # no hunk may match what an earlier one wrote, context included
    problems: list[str] = []
    shift = 0  # lines that failed hunks would have added
    for number, hunk in enumerate(hunks, 1):
        old, new = (_lines(convert(_encoded(side))) for side in (hunk["old"], hunk["new"]))
        stated = max(hunk["new_start"] - bool(new) - shift, 0)
        at = next((at for at in _places(hunk, len(old), len(lines)) if _matches(unpatched, at, old)), None)
        has_context = hunk["leading"] or hunk["trailing"]
        if at is None or not (has_context or at == stated):  # git would put such a hunk at the end of the file
            cause = _explain(lines, old, new, stated, hunk) if len(problems) < 5 else ""
            problems.append(f"{path}: hunk {number} (line {hunk['old_start']}) does not match. {cause}".strip())
            shift += len(new) - len(old)
        else:
            lines[at : at + len(old)] = new
            unpatched[at : at + len(old)] = [None] * len(new)
    refuse(f"The diff does not apply to {path}.", problems)
    return b"".join(lines)


def _matches(lines: list[bytes | None], at: int, old: list[bytes]) -> bool:
    return not old or (lines[at] == old[0] and lines[at : at + len(old)] == old)


def _places(hunk: Hunk, length: int, total: int) -> Iterator[int]:
    """Where to try: outwards from the stated line, later before earlier. Missing context means the file's edge."""
    last = total - length
    if last < 0:
        return
    if hunk["old_start"] <= 1:
        if hunk["trailing"] or last == 0:
            yield 0
    elif not hunk["trailing"]:
        yield last
    else:
        start = min(hunk["new_start"] and hunk["new_start"] - 1, total)
        for distance in range(total + 1):
            yield from (at for at in (start + distance, start - distance) if 0 <= at <= last)


def _ending(data: bytes) -> bytes | None:
    """The line ending, if there is exactly one kind."""
    feeds, returns = data.count(b"\n"), data.count(b"\r\n")
    return None if not feeds or 0 < returns < feeds else b"\r\n" if returns else b"\n"


def _to_endings_of(data: bytes, hunks: list[Hunk]) -> Callable[[bytes], bytes]:
    """A diff that is all LF fits a file that is all CRLF, and the other way round. The file keeps its endings."""
    sides = [_encoded(side) for hunk in hunks for side in (hunk["old"], hunk["new"])]
    ours, theirs = _ending(b"\0".join(sides)), _ending(data)
    if ours and theirs and ours != theirs and any("\n" in hunk["old"] for hunk in hunks):
        return lambda side: side.replace(ours, theirs)
    return lambda side: side


def _shown(line: bytes) -> str:
    return repr(line.decode(errors="replace")[:200])


def _explain(lines: list[bytes], old: list[bytes], new: list[bytes], stated: int, hunk: Hunk) -> str:
    whole, wanted = b"\n" + b"".join(lines), b"\n" + b"".join(old)
    if not (hunk["leading"] or hunk["trailing"]) and (not old or wanted in whole):
        return "It has no context, so it fits only a whole file or its end. Write the diff without -U0."
    if new and b"\n" + b"".join(new) in whole and (wanted not in whole or len(new) > len(old)):
        return "The file already has its result. If this version includes the fix, remove it from the diff."
    if wanted in whole:
        edge = "start" if hunk["old_start"] <= 1 else "end"
        if hunk["old_start"] <= 1 or not hunk["trailing"] or not wanted.endswith(b"\n"):
            return f"Its lines are there, but the diff has them at the {edge} of the file. Write it against this file."
        return "Its lines overlap an earlier hunk. Write the diff again."
    if wanted.replace(b"\r\n", b"\n") in whole.replace(b"\r\n", b"\n"):
        return "Only the line endings differ, and they are mixed. Write the diff against this file, and keep its CRs."
    block = max(
        difflib.SequenceMatcher(None, lines, old[:500]).get_matching_blocks(),
        key=lambda block: (block.size, -abs(block.a - block.b - stated)),
    )
    start = max(block.a - block.b, 0) if block.size else min(stated, len(lines))
    for index, expected in enumerate(old, start):
        found = lines[index] if index < len(lines) else None
        if found and found != expected and found.split() == expected.split():
            return (
                f"Line {index + 1} is {_shown(found)} and the diff expects {_shown(expected)}: only white space "
                "differs. If an editor or a mail program changed the diff, fetch it again."
            )
        if found != expected:
            return (
                f"At the nearest place, line {index + 1} is {_shown(found) if found else 'past the end of the file'} "
                f"and the diff expects {_shown(expected)}. Write the diff against this version of the file."
            )
    return "Write the diff against this version of the file."
