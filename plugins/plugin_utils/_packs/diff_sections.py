"""A diff's sections, one for each file: git's extended headers, plain `diff -u` headers, and diff's remarks."""

from __future__ import annotations

import codecs
import re
from datetime import datetime
from itertools import takewhile

from ...module_utils._files.diffs import Action, Change
from ...module_utils._files.hunks import Hunk
from .._inputs import limits
from .diff_lines import AGAIN, Lines, hunks, starts_plain_section

_EXTENDED = re.compile(
    r"(old mode|new mode|deleted file mode|new file mode|(?:copy|rename) (?:from|to)|(?:dis)?similarity index|index) "
    r"([^\r\n]+)\r?\n"
)
_COMMIT = re.compile(r"commit [0-9a-f]{40}")  # git show, git log -p
_EMPTY_BLOBS = (
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813",
)

_BINARY = "is a binary file, which a diff step cannot change. Exclude it, and use a copy step."
_LINK = "is a symbolic link, which a pack cannot make or change. Exclude it."
_SUBMODULE = "is a submodule, which a diff step cannot change. Exclude it."
_COMBINED = "has a combined diff of a merge, which cannot be applied. Write the diff against one parent."
_SPECIAL_MODES = {"120000": _LINK, "160000": _SUBMODULE}
# Lines that stand for a change and do not hold it. git apply passes over them.
_REMARKS = [
    (re.compile(pattern), refusal)
    for pattern, refusal in (
        (r"Binary files (?P<pair>.+ and .+) differ", _BINARY),
        (r"Symbolic links (?P<pair>.+ and .+) differ", _LINK),
        (r"Files (?P<pair>.+ and .+) differ", "differs, and the diff does not say how. Write it with `diff -ruN`."),
        (r"Only in (?P<folder>.+?): (?P<name>.+)", "is on one side only, without its text. Use `diff -ruN`."),
        (r"File (?P<name>.+) is a .+ while file .+ is a .+", "changes its type. Exclude it, and use delete and copy."),
        (r"Submodule (?P<name>.+) [0-9a-f]{7,}\.\.\.?[0-9a-f]{7,}.*", _SUBMODULE),
        (r"\* Unmerged path (?P<name>.+)", "has an unresolved conflict. Resolve it, and write the diff again."),
        (r"diff --(?:cc|combined) (?P<name>.+)", _COMBINED),
    )
]
_QUOTED = r'"(?:[^"\\]|\\[abfnrtv"\\]|\\[0-3][0-7][0-7])*"'
_TIME = re.compile(r"[ \t](?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(?P<fraction>\.\d+)?(?: (?P<zone>[-+]\d\d:?\d\d))?$")


def read(lines: Lines) -> list[list[Change]]:
    """The changes of each commit. Other text, such as a description, is passed over."""
    commits: list[list[Change]] = [[]]
    while line := lines.peek():
        if line.startswith("diff --git "):
            commits[-1].append(_git_section(lines))
        elif starts_plain_section(lines):
            commits[-1].append(_plain_section(lines))
        elif line.startswith("@@ -"):
            raise lines.error(f"this hunk belongs to no file. {AGAIN}")
        elif line.startswith("*** ") and lines.peek(1).startswith("--- ") and lines.peek(2).startswith("****"):
            raise lines.error("this is a context diff. Write a unified one, with `diff -u`.")
        elif commits[-1] and _is_unfinished(lines):
            raise lines.error(f"{line.strip()[:80]!r} starts a file's unified diff, and none follows. {AGAIN}")
        elif _COMMIT.match(line):
            commits.append([])
            lines.take()
        else:
            commits[-1].extend(_remark(lines))
    return [commit for commit in commits if commit]


def _is_unfinished(lines: Lines) -> bool:
    line = lines.peek()
    if line.startswith("diff -") and not line.startswith(("diff --cc ", "diff --combined ")):
        return not starts_plain_section(lines, 1) and not lines.peek(1).startswith("Binary files ")
    return line.startswith("--- ") or (not line.endswith("\n") and "diff -".startswith(line))


def _change(
    action: Action,
    names: tuple[str, str],
    found: list[Hunk] | None = None,
    executable: bool | None = None,
    refusal: str | None = None,
) -> Change:
    old, new = names
    return {
        "action": action,
        "old": old,
        "new": new,
        "hunks": found or [],
        "executable": executable,
        "refusal": refusal,
    }


def _remark(lines: Lines) -> list[Change]:
    line = lines.take().rstrip("\r\n")
    for pattern, refusal in _REMARKS:
        if match := pattern.fullmatch(line[:10_000]):
            parts = match.groupdict()
            name = "/".join(_unquoted(parts[key]) for key in ("folder", "name") if key in parts)
            names = _two_names(parts["pair"], " and ") if "pair" in parts else None
            if refusal == _COMBINED:
                _skip_section(lines)
            return [_change("modify", names or (name, name), refusal=refusal)]
    return []


def _skip_section(lines: Lines) -> None:
    while lines.peek() and not lines.peek().startswith("diff --") and not _COMMIT.match(lines.peek()):
        lines.take()


def _plain_section(lines: Lines) -> Change:
    number = lines.number
    (old, is_new), (new, is_deleted) = _marked_name(lines.take()), _marked_name(lines.take())
    if not (old and new) or old == new == "/dev/null":
        raise lines.error("this header names no file. Write the diff with file names.", number)
    names = (new if old == "/dev/null" else old, old if new == "/dev/null" else new)
    found = hunks(lines, names[1])
    if not found:
        raise lines.error(f"{names[1]} has a header and no hunk. {AGAIN}", number)
    # Files from a reproducible build carry the time that -N gives to missing ones.
    is_new = is_new and (old == "/dev/null" or not any(hunk["old"] for hunk in found))
    is_deleted = is_deleted and (new == "/dev/null" or not any(hunk["new"] for hunk in found))
    if is_new or is_deleted:
        return _change("create" if is_new else "delete", names, found)
    return _change("modify" if any(hunk["old"] for hunk in found) else "fill", names, found)


def _git_section(lines: Lines) -> Change:
    number = lines.number
    pair = lines.take()[len("diff --git ") :].rstrip("\r\n")
    header: dict[str, str] = {}
    while match := _EXTENDED.fullmatch(lines.peek()):
        header[match[1]] = _unquoted(match[2])
        lines.take()
    action = _action(header)
    moved = (header.get(f"{action} from", ""), header.get(f"{action} to", ""))
    names = _two_names(pair, " ", moved)
    if names is None or (action in ("rename", "copy") and not all(moved)):
        raise lines.error(f"this header's file names are incomplete or disagree. {AGAIN}", number)
    found = []
    if starts_plain_section(lines):
        marked = [_marked_name(lines.take())[0] for __ in names]
        absent = [name == "/dev/null" for name in marked]
        if absent != [False, False] and action == "modify":
            action = "create" if absent[0] else "delete"
        if action == "modify" and marked != list(names) and all(name in pair for name in marked):
            names = (marked[0], marked[1])
        if any(name.rstrip(" ") != other.rstrip(" ") for name, other in zip(marked, names) if name != "/dev/null"):
            raise lines.error(f"the header names {names[1]}, and the lines below it another file. {AGAIN}", number)
        found = hunks(lines, names[1])
        if not found:
            raise lines.error(f"{names[1]} has a header and no hunk. {AGAIN}", number)
    modes = [value for key, value in header.items() if key.endswith("mode")] + header.get("index", "").split()[1:]
    refusal = next((_SPECIAL_MODES[mode] for mode in modes if mode in _SPECIAL_MODES), None)
    if not found and lines.peek().startswith(("Binary files ", "GIT binary patch")):
        refusal = _BINARY
        _skip_section(lines)
    if not refusal and not all(re.fullmatch(r"100[0-7]{3}", mode) for mode in modes):
        raise lines.error(f"{names[1]} has the modes {', '.join(modes)}; expected 100644 or 100755. {AGAIN}", number)
    if not (refusal or found or _is_whole(action, header)):
        raise lines.error(f"{names[1]} has a header and no hunk. {AGAIN}", number)
    mode = header.get("new mode") or header.get("new file mode")
    return _change(action, names, found, bool(int(mode, 8) & 0o100) if mode and not refusal else None, refusal)


def _action(header: dict[str, str]) -> Action:
    if "new file mode" in header:
        return "create"
    if "deleted file mode" in header:
        return "delete"
    if "rename from" in header or "rename to" in header:
        return "rename"
    return "copy" if "copy from" in header or "copy to" in header else "modify"


def _is_whole(action: Action, header: dict[str, str]) -> bool:
    """Whether a section without hunks says all that there is to say."""
    before, __, after = header.get("index", "").partition(" ")[0].partition("..")
    if action in ("create", "delete"):
        blob = after if action == "create" else before
        return bool(blob) and any(empty.startswith(blob) for empty in _EMPTY_BLOBS)
    if before != after or header.get("similarity index", "100%") != "100%":
        return False
    return action != "modify" or ("new mode" in header and "similarity index" not in header)


def _unquoted(name: str) -> str:
    """A name that git or GNU diff may have written as a C string."""
    limits.check_number("A file name in the diff", len(name), "characters", limits.DIFF_NAME, "Write the diff again.")
    if not re.fullmatch(_QUOTED, name):
        return name
    escaped = name[1:-1].encode(errors="surrogateescape")
    return codecs.decode(escaped, "unicode_escape").encode("latin-1").decode(errors="surrogateescape")


def _marked_name(line: str) -> tuple[str, bool]:
    """The name on a `---` or `+++` line, and whether that side has no file: /dev/null, or the time that -N gives."""
    rest = line[4:].rstrip("\r\n")
    time = _TIME.search(rest)
    name = _unquoted((rest[: time.start()] if time else rest).partition("\t")[0].rstrip(" "))
    is_epoch = False
    if time and time["zone"] and time["time"].startswith(("1970-01-01", "1969-12-31")):
        try:
            seconds = datetime.strptime(time["time"] + time["zone"], "%Y-%m-%d %H:%M:%S%z").timestamp()
            is_epoch = seconds == 0 and not (time["fraction"] or "").strip(".0")
        except ValueError:  # no real time, so not that one
            is_epoch = False
    return name, name == "/dev/null" or is_epoch


def _two_names(pair: str, separator: str = " ", endings: tuple[str, str] = ("", "")) -> tuple[str, str] | None:
    """Two names that may hold the separator: of the splits with these endings, the one whose sides end most alike."""
    splits = [
        (_unquoted(pair[: found.start()]), _unquoted(pair[found.end() :]))
        for found in re.finditer(re.escape(separator), pair[: limits.DIFF_NAME])
    ]
    fitting = [(old, new) for old, new in splits if old.endswith(endings[0]) and new.endswith(endings[1])]
    return max(fitting, key=_shared_ending, default=None)


def _shared_ending(names: tuple[str, str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(names[0]), reversed(names[1]))))
