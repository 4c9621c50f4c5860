"""A position in a diff's lines, and the hunks there."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Iterator

from ...module_utils._base.errors import FleetError
from ...module_utils._patch.hunks import Hunk
from .. import libraries

_HEADER = re.compile(r"@@ -\d{1,9}(,\d{1,9})? \+\d{1,9}(,\d{1,9})? @@")
AGAIN = "It is cut off or was edited: write the diff again."


class Lines:
    """Only LF ends a line: a form feed or a lone CR is content."""

    def __init__(self, name: str, content: str, first: int = 1) -> None:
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


@lru_cache(maxsize=None)
def _hunk_parser() -> Any:
    libraries.require("unidiff")
    from unidiff import PatchSet

    class OneHunk(PatchSet):
        """Gives unidiff one hunk and no more. Its own reading of headers misses renames, copies and quoted names."""

        def __init__(self, lines: Lines) -> None:
            super().__init__(self._feed(lines))

        def _feed(self, lines: Lines) -> Iterator[str]:
            yield from ("--- a\n", "+++ b\n")
            while not self[0] and lines.peek():
                yield lines.take()

    return OneHunk


def _hunk(lines: Lines, name: str) -> Hunk:
    number = lines.number
    if not _HEADER.match(lines.peek()):
        raise lines.error(f"{lines.peek().strip()[:80]!r} is no hunk header like '@@ -1,3 +1,4 @@'. {AGAIN}")
    parser = _hunk_parser()
    from unidiff import UnidiffParseError

    try:
        parsed = parser(lines)[0][0]
    except UnidiffParseError as error:
        raise lines.error(f"this hunk of {name} lacks the lines that its header counts. {AGAIN}", number) from error
    body = [(line.line_type, line.value) for line in parsed]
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
        "old_start": parsed.source_start,
        "new_start": parsed.target_start,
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
