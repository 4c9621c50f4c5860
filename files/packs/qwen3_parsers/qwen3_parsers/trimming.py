"""`str.strip` for text that arrives in chunks."""

from __future__ import annotations


class Trimmer:
    """Holds back trailing `blanks` until other text follows. With `strip_start`, drops the leading ones."""

    def __init__(self, blanks: str, strip_start: bool) -> None:
        self._blanks = blanks
        self._at_start = strip_start
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip(self._blanks)
            self._at_start = not text
        body = text.rstrip(self._blanks)
        released = self.flush() + body if body else ""
        self._held.append(text[len(body) :])
        return released

    def flush(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held
