"""Puts a step's pictures into the batch on one rank: their embeddings, and their rotary angles."""

from __future__ import annotations

import torch
from torch import Tensor

from .steps import View
from .tower import Tower


class Sight:
    def __init__(self, tower: Tower, axes: list[int]) -> None:
        """`axes` is that of `Qwen35Config.rotary_axes`."""
        self._tower, self._axes = tower, axes
        self.views: list[View] = []  # of the current step
        self._held: dict[bytes, Tensor] = {}  # by digest; layout.Planner knows which

    def embed(self, embeddings: Tensor) -> None:
        known, self._held = self._held, {}
        for view in self.views:
            digest = view.picture.digest
            tokens = known[digest] if digest in known else self._tower(view.picture)
            embeddings[view.at : view.at + view.tokens] = tokens[view.first : view.first + view.tokens]
            if view.is_unfinished:
                self._held[digest] = tokens

    def angles(self, times: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """Positions and a table for the plain rotary op. The table has a row for each token, mixed from three."""
        positions = times[:, None].repeat(1, 3)
        for picture, at, first, tokens in self.views:
            cells = torch.arange(first, first + tokens, device=times.device)
            positions[at : at + tokens, 1] += cells // picture.columns
            positions[at : at + tokens, 2] += cells % picture.columns
        return torch.arange(len(times), device=times.device), table.gather(0, positions[:, self._axes * 2])
