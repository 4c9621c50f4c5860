"""A diff file, or the mails of `git format-patch`, as the JSON document that a node applies."""

from __future__ import annotations

import email
import re
from pathlib import Path
from typing import Iterator, NamedTuple

from ...module_utils._base.errors import FleetError
from ...module_utils._files.diffs import Change, Document
from .._inputs import limits, text
from . import diff_sections
from .diff_lines import Lines

_HUNK_HEADER = re.compile(r"^(?:@@ -|diff --git )[^\n]*?(\r?)\n", re.MULTILINE)
_START = re.compile(r"^(?=From [0-9a-f]{40,64} Mon Sep 17 00:00:00 2001\n[\w-]+: )", re.MULTILINE)
_COVER_LETTER = re.compile(r"^Subject: \[[^\]\n]*\b0+/\d+\]", re.MULTILINE)
_ENCODED = re.compile(r"^Content-(Type: multipart/|Transfer-Encoding: (base64|quoted-printable))", re.M | re.I)
_DIFFSTAT = re.compile(
    r"^ [^\n]* \|[^\n]*\n (?P<files>\d{1,9}) files? changed"
    r"(?:, (?P<added>\d{1,9}) insertions?\(\+\))?(?:, (?P<removed>\d{1,9}) deletions?\(-\))?\n"
    r"(?: (?:create|delete|rename|copy|rewrite|mode) [^\n]*\n)*\n+(?=diff --git )",
    re.MULTILINE,
)
_GIT_SECTION = re.compile(r"^diff --git ", re.MULTILINE)
_SIGNATURE = re.compile(r"^-- ?\n[^-+ @\\\n]", re.MULTILINE)


def document(file: Path, exclude: list[str], strip: int | None, directory: str = "") -> Document:
    # It encodes back to the same bytes, whatever the encoding of the files in the diff.
    content = text.read_bytes(file, limits.DIFF_BYTES, limits.SMALLER_DIFF).decode("utf-8-sig", "surrogateescape")
    # git and diff end their own lines with LF, also for CRLF files. If those have a CR, an editor gave one to all.
    if set(_HUNK_HEADER.findall(content)) == {"\r"}:
        content = content.replace("\r\n", "\n")
    if "\r@@ -" in content and "\n@@ -" not in content:
        raise FleetError(f"{file} has bare CRs as line endings. Save it with LF.")
    commits = []
    for mail in _mails(Lines(str(file), content)):
        found = diff_sections.read(mail.lines)
        mail.check_complete([change for commit in found for change in commit])
        commits.extend(found)
    if not commits:
        raise FleetError(f"{file} holds no unified diff. {_advice(content)}")
    limits.check_count(str(file), sum(map(len, commits)))
    parsed: Document = {"commits": commits, "exclude": exclude, "strip": strip}
    return {**parsed, "directory": directory} if directory else parsed


def _advice(content: str) -> str:
    if not content.strip():
        return "It is empty. `git diff` leaves out staged and untracked files: try `git add -N .; git diff HEAD`."
    if "\x1b[" in content:
        return "It has colour codes: write it again with --no-color."
    if "\0" in content:
        return "It is packed, or UTF-16 from PowerShell's `>`. Unpack it, or write it with `git diff --output=FILE`."
    if re.search(r"^[ \t>]+@@ -", content, re.MULTILINE):
        return "Its lines are indented or quoted: remove that."
    return "Write it with `git diff`, `git format-patch` or `diff -u`."


class Mail(NamedTuple):
    lines: Lines  # from the diff on
    is_commit: bool = False
    files: int = 0  # what the diffstat announces, if no signature shows that the mail is whole
    changed_lines: int = 0

    def check_complete(self, changes: list[Change]) -> None:
        where = f"{self.lines.name}, line {self.lines.first}"
        if self.is_commit and not changes:
            raise FleetError(f"{where}: this commit has no diff. It is cut off, or empty and can be removed.")
        # An upper bound, as context between changes is included.
        at_most = sum(
            side.count("\n") + 1 - hunk["leading"] - hunk["trailing"] - (not side or side.endswith("\n"))
            for change in changes
            for hunk in change["hunks"]
            for side in (hunk["old"], hunk["new"])
        )
        if len(changes) < self.files or at_most < self.changed_lines:
            raise FleetError(
                f"{where}: the diffstat announces {self.changed_lines} changed lines in {self.files} files, and fewer "
                "follow. The diff is cut off: fetch it again. If you shortened it, delete the diffstat too."
            )


def _mails(whole: Lines) -> Iterator[Mail]:
    before, *mails = _START.split(whole.content)
    yield Mail(Lines(whole.name, before) if mails else whole)
    number = 1 + before.count("\n")
    for mail in mails:
        headers = mail.partition("\n\n")[0]
        if not _COVER_LETTER.search(headers):
            yield _without_message(whole.name, _decoded(mail) if _ENCODED.search(headers) else mail, number)
        number += mail.count("\n")


def _decoded(mail: str) -> str:
    parts = email.message_from_bytes(mail.encode(errors="surrogateescape")).walk()
    bodies = [part.get_payload(decode=True) for part in parts]
    return "\n".join(body.decode(errors="surrogateescape") for body in bodies if isinstance(body, bytes))


def _without_message(name: str, mail: str, number: int) -> Mail:
    """The message may quote a diff, so the real one is taken to start after the last diffstat."""
    stats = list(_DIFFSTAT.finditer(mail))
    first = _GIT_SECTION.search(mail)
    start = stats[-1].end() if stats else first.start() if first else 0
    lines = Lines(name, mail[start:], number + mail.count("\n", 0, start))
    if not stats or _SIGNATURE.search(lines.content):
        return Mail(lines, True)
    files, added, removed = (int(count or 0) for count in stats[-1].group("files", "added", "removed"))
    return Mail(lines, True, files, added + removed)
