"""Where the pictures lie in a sequence, and what follows from that for the prefix cache and for each step.

A token has three rotary positions: time, row and column. For text they are equal. All tokens of a picture have the
time of its first, and count rows and columns from there. The text after it goes on from the largest of those.
"""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Sequence

from .steps import Picture, Sights, View

KEY = "qwen3_5_pictures"  # in a request's multi_modal_data


class Placed(NamedTuple):
    start: int
    picture: Picture

    @property
    def stop(self) -> int:
        return self.start + self.picture.tokens

    @property
    def saved(self) -> int:
        """How many fewer positions than tokens it takes."""
        return self.picture.tokens - max(self.picture.rows, self.picture.columns)


class Run(NamedTuple):
    """The tokens of one sequence that a step computes."""

    pictures: Sequence[Placed]
    start: int
    stop: int


def pictures_of(seq: Any) -> Sequence[Placed]:
    """Of a sequence, or of a group of them."""
    pictures: Sequence[Placed] = seq.multi_modal_data.get(KEY, ())
    return pictures


class CachedAs(NamedTuple):
    """A sequence as the block manager is shown it. A block's hash covers its tokens and all before them."""

    seq: Any

    def get_token_ids(self) -> list[Any]:
        """All pictures have the same token, so the first of each is replaced by the digest of its pixels."""
        tokens = list(self.seq.get_token_ids())
        for start, picture in pictures_of(self.seq):
            tokens[start] = picture.digest
        return tokens


class Planner:
    def __init__(self) -> None:
        self._held: set[bytes] = set()  # the pictures whose tokens the ranks have kept for the next chunk

    def plan(self, runs: Iterable[Run]) -> Sights:
        """For a batch of these runs, in order."""
        shifts: list[int] = []
        views: list[View] = []
        for pictures, start, stop in runs:
            shift, at = 0, start
            for placed in pictures:
                first, last = max(start, placed.start), min(stop, placed.stop)
                if first < last:
                    shifts += [shift] * (first - at)
                    views.append(self._view(placed.picture, len(shifts), first - placed.start, last - first))
                    shifts += [shift + placed.start - index for index in range(first, last)]
                    at = last
                if placed.stop <= at:
                    shift -= placed.saved
            shifts += [shift] * (stop - at)
        if views:
            self._held = {view.picture.digest for view in views if view.is_unfinished}
        return Sights(shifts, views)

    def _view(self, picture: Picture, at: int, first: int, tokens: int) -> View:
        return View(picture._replace(pixels=b"") if picture.digest in self._held else picture, at, first, tokens)
