"""A diff file as the JSON document that a node applies."""

from __future__ import annotations

import re
from pathlib import Path

from ...module_utils._base.errors import FleetError
from ...module_utils._files.diffs import Document
from .._inputs import limits, text
from . import diff_mail, diff_sections
from .diff_lines import Lines

_HUNK_HEADER = re.compile(r"^(?:@@ -|diff --git )[^\n]*?(\r?)\n", re.MULTILINE)


def document(file: Path, exclude: list[str], strip: int | None, directory: str = "") -> Document:
    # It encodes back to the same bytes, whatever the encoding of the files in the diff.
    content = text.read_bytes(file, limits.DIFF_BYTES, limits.SMALLER_DIFF).decode("utf-8-sig", "surrogateescape")
    # git and diff end their own lines with LF, also for CRLF files. If those have a CR, an editor gave one to all.
    if set(_HUNK_HEADER.findall(content)) == {"\r"}:
        content = content.replace("\r\n", "\n")
    if "\r@@ -" in content and "\n@@ -" not in content:
        raise FleetError(f"{file} has bare CRs as line endings. Save it with LF.")
    commits = []
    for mail in diff_mail.split(Lines(str(file), content)):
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
