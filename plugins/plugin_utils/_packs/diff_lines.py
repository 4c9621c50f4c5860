"""A position in a diff's lines, and the hunks there.

The diff libraries miss renames, copies and quoted names, and would be left with only the counting of a hunk's lines.
"""

from __future__ import annotations

import re

from ...module_utils._base.errors import FleetError
from ...module_utils._files.hunks import Hunk
from .._inputs import limits

_HEADER = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
AGAIN = "It is cut off or was edited: write the diff again."


class Lines:
    """Only LF ends a line: a form feed or a lone CR is content."""

    def __init__(self, name: str, content: str, first: int = 1) -> None:
        limits.check_number(name, content.count("\n"), "lines", limits.DIFF_LINES, limits.SMALLER_DIFF)
        self.name = name
        self.content = content
        self.first = first
        self._lines = re.findall(r"[^\n]*\n|[^\n]+", content)
        self._next = 0

    def peek(self, ahead: int = 0) -> str:
        """The next line, or "" at the end."""
        return self._lines[self._next + ahead] if self._next + ahead < len(self._lines) else ""

    def take(self) -> str:
        line = self.peek()
        self._next += 1
        return line

    @property
    def number(self) -> int:
        """Of the next line."""
        return self.first + self._next

    def error(self, message: str, number: int | None = None) -> FleetError:
        return FleetError(f"{self.name}, line {number or self.number}: {message}")


def _body(lines: Lines, old: int, new: int) -> list[tuple[str, str]] | None:
    """Each line's sign and text, up to the counts of old and new lines. None if the lines do not add up to them."""
    body = []
    while True:
        line = lines.take()
        if line.startswith(("\r", "\n")):  # an empty line of context, whose space an editor trimmed
            line = " " + line[: 1 + line.startswith(("\r", "\n"), 1)]
        if not line.startswith((" ", "-", "+", "\\")):
            return None
        body.append((line[0], line[1:]))
        old, new = old - (line[0] in " -"), new - (line[0] in " +")
        if old < 0 or new < 0:
            return None
        if old == new == 0:
            return body


def _hunk(lines: Lines, name: str) -> Hunk:
    number = lines.number
    header = _HEADER.match(lines.peek())
    if not header:
        raise lines.error(f"{lines.peek().strip()[:80]!r} is no hunk header like '@@ -1,3 +1,4 @@'. {AGAIN}")
    lines.take()
    old_start, old_count, new_start, new_count = map(int, header.groups("1"))
    body = _body(lines, old_count, new_count)
    if body is None:
        raise lines.error(f"this hunk of {name} lacks the lines that its header counts. {AGAIN}", number)
    if lines.peek().startswith("\\"):  # "\ No newline at end of file", in any language
        body.append(("\\", lines.take()))
    kind, last = body[-1]
    if kind in " -" and not last.endswith("\n"):  # an editor dropped it; a cut line would not match the file
        body[-1] = (kind, last + "\n")
    elif kind == "+" and not last.endswith("\n"):
        raise lines.error(f"the diff ends inside an added line of {name}. If that is whole, add a final newline.")
    old: list[str] = []
    new: list[str] = []
    for (kind, value), (following, __) in zip(body, [*body[1:], ("", "")]):
        for side, kinds in ((old, " -"), (new, " +")):
            if kind in kinds:
                if side and not side[-1].endswith("\n"):
                    raise lines.error(f"this hunk of {name} goes on after the end of the file. {AGAIN}", number)
                side.append(value[:-1] if following == "\\" else value)
    changed = [kind != " " for kind, __ in body if kind != "\\"]
    if not any(changed):
        raise lines.error(f"this hunk of {name} changes nothing. Write the diff again, without --word-diff.", number)
    return {
        "old_start": old_start,
        "new_start": new_start,
        "old": "".join(old),
        "new": "".join(new),
        "leading": changed.index(True),
        "trailing": changed[::-1].index(True),
    }


def hunks(lines: Lines, name: str) -> list[Hunk]:
    found = []
    while lines.peek().startswith("@@"):
        found.append(_hunk(lines, name))
    if found:
        _refuse_leftover(lines, name)
    return found


def starts_plain_section(lines: Lines, ahead: int = 0) -> bool:
    return lines.peek(ahead).startswith("--- ") and lines.peek(ahead + 1).startswith("+++ ")


def _refuse_leftover(lines: Lines, name: str) -> None:
    """git silently drops lines that were added to a last hunk without correcting its header."""
    ahead = 0
    while lines.peek(ahead).isspace():
        ahead += 1
    line = lines.peek(ahead)
    is_signature = line.rstrip("\r\n") == "-- " or (line.strip() == "--" and lines.peek(ahead + 1)[:1].isalnum())
    if line.startswith(("+", "-", " ")) and not is_signature and not starts_plain_section(lines, ahead):
        raise lines.error(
            f"the last hunk of {name} has more lines than its header counts. {AGAIN}", lines.number + ahead
        )
