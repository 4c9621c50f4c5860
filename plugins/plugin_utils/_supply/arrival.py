"""A model on its way to one place: what is still lacking there, and the progress lines."""

from __future__ import annotations

import time
from typing import Any, Callable, Mapping

from ...module_utils._base.errors import FleetError
from ...module_utils._model.listing import Listing

LARGEST_PIECE = 256 << 20
PIECE_SECONDS = 4  # under a limit, so that no burst is long
PROGRESS_SECONDS = 10
Send = Callable[[str, int, int], Mapping[str, Any]]  # takes a hash, an offset and a size


def amount(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


class Arrival:
    def __init__(self, model: Listing, lacking: Mapping[str, int], say: Callable[[str], None]) -> None:
        self.model, self.lacking, self.say = model, dict(lacking), say
        self._total, self._said = self.remaining, time.monotonic()

    @property
    def sizes(self) -> dict[str, int]:
        """Of the files that are lacking."""
        return {sha: size for sha, size in self.model.sizes.items() if sha in self.lacking}

    @property
    def remaining(self) -> int:
        return sum(size - self.lacking[sha] for sha, size in self.sizes.items())

    def note(self, asked: Mapping[str, int], answer: Mapping[str, Any]) -> None:
        self.lacking = {**{sha: at for sha, at in self.lacking.items() if sha not in asked}, **answer["lacking"]}
        if self.lacking and time.monotonic() - self._said >= PROGRESS_SECONDS:
            self._said = time.monotonic()
            self.say(f"model: {amount(max(self._total - self.remaining, 0))} of {amount(self._total)}")

    def in_pieces(self, send: Send, sender: str, bytes_a_second: float) -> None:
        """A file that arrives corrupt is sent once more, since its start may be from an earlier run."""
        most = min(int(bytes_a_second * PIECE_SECONDS) or LARGEST_PIECE, LARGEST_PIECE)
        for sha, size in self.sizes.items():
            failures = 0
            while sha in self.lacking:
                answer = send(sha, self.lacking[sha], min(size - self.lacking[sha], most))
                self.note({sha: size}, answer)
                failures += len(answer["corrupt"])
                if failures == 2:
                    raise FleetError(
                        f"{self.model.name_of(sha)} arrived corrupt from {sender}, twice. Nothing was stopped. "
                        "Check that nothing is writing to the model, and the disks at both ends. Then run again."
                    )
