"""File names and times in a diff's headers."""

from __future__ import annotations

import codecs
import re
from datetime import datetime
from itertools import takewhile

from .._inputs import limits

_QUOTED = r'"(?:[^"\\]|\\[abfnrtv"\\]|\\[0-3][0-7][0-7])*"'
_TIME = re.compile(r"[ \t](?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(?P<fraction>\.\d+)?(?: (?P<zone>[-+]\d\d:?\d\d))?$")


def unquoted(name: str) -> str:
    """A name that git or GNU diff may have written as a C string."""
    limits.check_number("A file name in the diff", len(name), "characters", limits.DIFF_NAME, "Write the diff again.")
    if not re.fullmatch(_QUOTED, name):
        return name
    escaped = name[1:-1].encode(errors="surrogateescape")
    return codecs.decode(escaped, "unicode_escape").encode("latin-1").decode(errors="surrogateescape")


def of_marker(line: str) -> tuple[str, bool]:
    """The name on a `---` or `+++` line, and whether that side has no file: /dev/null, or the time that -N gives."""
    rest = line[4:].rstrip("\r\n")
    time = _TIME.search(rest)
    name = unquoted((rest[: time.start()] if time else rest).partition("\t")[0].rstrip(" "))
    is_epoch = False
    if time and time["zone"] and time["time"].startswith(("1970-01-01", "1969-12-31")):
        try:
            seconds = datetime.strptime(time["time"] + time["zone"], "%Y-%m-%d %H:%M:%S%z").timestamp()
            is_epoch = seconds == 0 and not (time["fraction"] or "").strip(".0")
        except ValueError:  # no real time, so not that one
            is_epoch = False
    return name, name == "/dev/null" or is_epoch


def of_pair(pair: str, separator: str = " ", endings: tuple[str, str] = ("", "")) -> tuple[str, str] | None:
    """Two names that may hold the separator: of the splits with these endings, the one whose sides end most alike."""
    splits = [
        (unquoted(pair[: found.start()]), unquoted(pair[found.end() :]))
        for found in re.finditer(re.escape(separator), pair[: limits.DIFF_NAME])
    ]
    fitting = [(old, new) for old, new in splits if old.endswith(endings[0]) and new.endswith(endings[1])]
    return max(fitting, key=_shared_ending, default=None)


def _shared_ending(names: tuple[str, str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(names[0]), reversed(names[1]))))
