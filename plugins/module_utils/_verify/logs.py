"""What a server's log must have, and must not."""

from __future__ import annotations

from typing import Iterable, Iterator

from .._base.blanking import Blanker
from .._engine import traits
from .._records.release import Release

LONGEST_LINE = 4 << 20


def problems(pieces: Iterable[bytes], release: Release, blank: Blanker) -> Iterator[str]:
    """Searches whole blocks, and decodes only the lines that match."""
    forbidden = [text for text in release.forbid_log if text not in release.allow_log]
    missing = [] if release.server and release.server.is_headless else list(release.require_log)
    for block in _blocks(pieces):
        missing = [text for text in missing if not any(_own_lines(text, block))]
        for text in list(forbidden):
            lines = (line for line in _own_lines(text, block) if not any(each in line for each in release.allow_log))
            line = next(lines, None)
            if line is not None:
                forbidden.remove(text)
                yield (
                    f"The log has the forbidden text {text!r}: {blank(line).strip()[:300]}\n"
                    "If that line is harmless, put a part of it in vllm_allow_log."
                )
    for text in missing:
        yield f"The log lacks the text {text!r}, which vllm_require_log or a pack's require_log demands."


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each ends with a line."""
    rest = b""
    for piece in pieces:
        block, __, rest = (rest + piece).rpartition(b"\n")
        if len(rest) > LONGEST_LINE:
            block, rest = block + b"\n" + rest, b""
        yield block
    yield rest


def _own_lines(text: str, block: bytes) -> Iterator[str]:
    """The lines in which the server itself says `text`."""
    wanted = text.encode()
    found = block.find(wanted)
    while found >= 0:
        end = block.find(b"\n", found)
        end = len(block) if end < 0 else end
        line = block[block.rfind(b"\n", 0, found) + 1 : end].decode(errors="replace")
        if not traits.quotes_a_client(line):
            yield line
        found = block.find(wanted, end + 1)
