"""Replacing an anchor that occurs exactly once, in a file with any line endings."""

from __future__ import annotations

import difflib
import re

from .._base.errors import FleetError
from .spec import Alternative


def apply(content: bytes, alternatives: list[Alternative], path: str) -> bytes:
    found = [(alternative, _spans(content, alternative["find"])) for alternative in alternatives]
    matching = [(alternative, spans) for alternative, spans in found if spans]
    if not matching:
        nearest = "\n".join(nearest_text(content, alternative["find"]) for alternative in alternatives)
        raise FleetError(f"the text to find does not occur in {path}. Update the step to the file.\n{nearest}")
    places = sorted(span for __, spans in matching for span in spans)
    if len(places) > 1:
        what = "the text to find occurs" if len(matching) == 1 else "the alternatives match"
        lines = "\n".join(_line_at(content, start) for start, __ in places[:10])
        raise FleetError(f"{what} {len(places)} times in {path}, and must once. Add context.\n{lines}")
    start, end = places[0]
    replacement = _unix(matching[0][0]["replace"]).replace(b"\n", _ending_at(content, start))
    return content[:start] + replacement + content[end:]


def nearest_text(content: bytes, wanted: str) -> str:
    """The passage of the file that is most like `wanted`, with its line number."""
    lines, wanted_lines = content.decode(errors="replace").splitlines(), wanted.splitlines() or [""]
    offset, key = max(enumerate(wanted_lines), key=lambda line: len(line[1].strip()))
    stripped = [line.strip()[:300] for line in lines]
    closest = difflib.get_close_matches(key.strip()[:300], set(stripped), n=1, cutoff=0)
    shown = ["Expected:", *("    " + line for line in wanted_lines[:12])]
    if closest:
        first = max(stripped.index(closest[0]) - offset, 0)
        passage = lines[first : first + min(len(wanted_lines), 12)]
        shown += [f"Nearest text, at line {first + 1}:", *("    " + line[:300] for line in passage)]
    return "\n".join(shown)


def _unix(text: str) -> bytes:
    return text.encode().replace(b"\r\n", b"\n")


def _spans(content: bytes, text: str) -> list[tuple[int, int]]:
    """Every occurrence, overlapping ones included. A line break matches either ending, and always all of it."""
    pattern = rb"(?:\r\n|(?<!\r)\n)".join(map(re.escape, _unix(text).split(b"\n")))
    return [match.span(1) for match in re.finditer(b"(?=(" + pattern + b"))", content)]


def _ending_at(content: bytes, offset: int) -> bytes:
    end = content.find(b"\n", offset)
    end = end if end >= 0 else content.rfind(b"\n")
    return b"\r\n" if end > 0 and content[end - 1 : end] == b"\r" else b"\n"


def _line_at(content: bytes, offset: int) -> str:
    index = content.count(b"\n", 0, offset)
    text = content.split(b"\n")[index].decode(errors="replace").strip()
    return f"    line {index + 1}: {text[:300]}"
