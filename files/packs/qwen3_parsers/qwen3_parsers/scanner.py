"""Finds tags in text that arrives in chunks."""

from __future__ import annotations

import re


class Scanner:
    """Cuts a stream into whole tags and the text between them. Holds back less than one tag.

    Each tag has one "<", at its start.
    """

    def __init__(self, *tags: str) -> None:
        self._tags = tags
        self._pattern = re.compile("(" + "|".join(map(re.escape, tags)) + ")")
        self._held = ""

    def feed(self, text: str) -> list[str]:
        """Non-empty pieces in order. A piece that equals a tag is that tag."""
        pieces = self._pattern.split(self._held + text)
        before, bracket, after = pieces[-1].rpartition("<")
        self._held = ""
        if bracket and any(tag.startswith(bracket + after) for tag in self._tags):
            pieces[-1], self._held = before, bracket + after
        return [piece for piece in pieces if piece]

    def flush(self) -> str:
        """The start of a tag that the stream ended in, if any."""
        held, self._held = self._held, ""
        return held
