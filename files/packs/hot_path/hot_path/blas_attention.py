"""Prefill attention from the matrix products of the vendor's BLAS, a tile at a time, with a kernel for the softmax.

Working memory depends on the heads, never on a length. On a GPU the products keep a 16-bit type, which is what makes
them fast. Such a type would round a score of 30 by 1% of its weight. So the scores are computed twice: the second time,
one more element in each query and key subtracts the row's largest score before the product is rounded.

A few queries would leave a GPU waiting for Python. They take several tiles of the cache at once, each as further heads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import library, plans
from .layouts import FLOATS
from .library import entry, executor, failure

KEY_TILE = 4096  # kMaxColumns in csrc/abi.h
SCORE_BYTES = 2**26  # of a tile of queries against a tile of keys
BAND_ELEMENTS = 2**23  # of the queries that share one reading of the cache
SPLIT_ELEMENTS = 2**23  # of the keys in the tiles that are taken at once

_weigh = entry("weigh_scores", 6)
_shift = entry("shift_scores", 4) if library.IS_FOR_GPU else None


class Prefix(NamedTuple):
    key_cache: Tensor
    value_cache: Tensor
    table: Tensor
    length: int


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class _Tile:
    """Consecutive keys and values, from the cache and then from this step, as [KV heads * splits, tokens, head size].

    With several splits it holds that many whole tiles of the cache.
    """

    def __init__(self, key: Tensor, value: Tensor, prefix: Prefix | None, scale: float, splits: int = 1) -> None:
        self.key, self.value, self.prefix, self.scale, self.splits = key, value, prefix, scale, splits
        self.cached = prefix.length if prefix else 0
        tokens, kv_heads, size = key.shape
        dtype = key.dtype if library.IS_FOR_GPU else torch.float32
        self.shifter = _shift if dtype != torch.float32 else None
        self.columns = min(KEY_TILE, _round_up(self.cached + tokens, prefix.value_cache.shape[3] if prefix else 8))
        self.keys = key.new_zeros((kv_heads * splits, self.columns, size + (8 if self.shifter else 0)), dtype=dtype)
        self.values = key.new_empty((kv_heads * splits, self.columns, size), dtype=dtype)
        exact = 2.0 ** max(-8, min(8, round(-math.log2(scale))))  # near 1 / scale, and exact in every type
        self.keys[:, :, size : size + 1] = exact
        self.shift_unit = exact * scale
        self.start = self.stop = 0

    def read(self, start: int, stop: int) -> None:
        self.start, self.stop, (__, kv_heads, size) = start, stop, self.key.shape
        if self.prefix and start < self.cached:
            key_cache, value_cache, table, __ = self.prefix
            block_size = value_cache.shape[3]
            blocks = table[start // block_size : -(-min(stop, self.cached) // block_size)]
            keys, values = (
                t.view(kv_heads, -1, t.shape[2])[:, : len(blocks) * block_size, :size].unflatten(1, (-1, block_size))
                for t in (self.keys, self.values)
            )
            keys.unflatten(3, (-1, key_cache.shape[4])).copy_(key_cache.index_select(0, blocks).permute(1, 0, 3, 2, 4))
            values.copy_(value_cache.index_select(0, blocks).permute(1, 0, 3, 2))
        if stop > self.cached:
            first = max(start, self.cached)
            for tile, fresh in (self.keys, self.key), (self.values, self.value):
                rows = fresh[first - self.cached : stop - self.cached]
                tile[:, first - start : stop - start, :size] = rows.transpose(0, 1)
        if stop - start < self.columns:
            self.values[:, stop - start :] = 0  # a weight of zero would not remove a NaN


class _Band:
    """Queries as [KV heads * splits, tokens * group, head size], and their weighted means of the values so far."""

    def __init__(self, query: Tensor, position: int, tile: _Tile, window: int, slopes: Tensor | None) -> None:
        self.position, self.tile, self.window, self.slopes = position, tile, window, slopes
        (self.tokens, heads, size), kv_heads = query.shape, tile.key.shape[1]
        self.group = heads // kv_heads
        self.queries = tile.keys.new_zeros((len(tile.keys), self.tokens * self.group, tile.keys.shape[2]))
        self._tokens_first(self.queries[:, :, :size]).copy_(query.unflatten(1, (kv_heads, 1, -1)))
        self.means = query.new_zeros((*self.queries.shape[:2], size), dtype=torch.float32)
        self.state = self.means.new_zeros((*self.queries.shape[:2], 3))
        self.state[:, :, 0] = torch.finfo(torch.float32).min
        self.step = max(1, SCORE_BYTES // (heads * tile.columns * tile.keys.element_size()))

    def _tokens_first(self, rows: Tensor) -> Tensor:
        """As [tokens, KV heads, splits, group, head size]."""
        return rows.view(-1, self.tile.splits, self.tokens, self.group, rows.shape[2]).permute(2, 0, 1, 3, 4)

    def begin_with(self, other: _Band) -> None:
        """Merges the splits of a band with the same queries."""
        state, means = (t.view(len(self.means), -1, *t.shape[1:]) for t in (other.state, other.means))
        largest = state[..., 0].amax(1, keepdim=True)
        weights = (state[..., 0] - largest).exp_().mul_(state[..., 1])
        total = weights.sum(1, keepdim=True)
        self.state[:, :, 0], self.state[:, :, 1] = largest[:, 0], total[:, 0]
        torch.sum(means.mul_(weights.div_(total)[..., None]), 1, out=self.means)

    def add_tile(self) -> None:
        first = max(0, self.tile.start - self.position)
        last = min(self.tokens, self.tile.stop + self.window - 1 - self.position)
        for token in range(first, last, self.step):
            self._add(token, min(self.step, last - token))

    def _add(self, token: int, tokens: int) -> None:
        tile, rows = self.tile, slice(token * self.group, (token + tokens) * self.group)
        lead = self.position + token - tile.start
        columns = _round_up(min(tile.stop - tile.start, tile.columns, lead + tokens), 8)
        queries, state, keys = self.queries[:, rows], self.state[:, rows], tile.keys[:, :columns].transpose(1, 2)
        scores, size = queries.new_empty((*queries.shape[:2], columns)), self.means.shape[2]
        sizes = len(keys), tokens, self.group, columns, lead, self.window, *queries.stride()[:2], state.stride(0)
        plan, device = plans.pack(scores.device, FLOATS.index(scores.dtype), *sizes, real=tile.shift_unit)
        shifts = None
        if tile.shifter:
            shifts = queries.data_ptr() + size * queries.element_size()
            scores.baddbmm_(queries[:, :, :size], keys[:, :size], beta=0, alpha=tile.scale)
            if error := tile.shifter(plan, scores.data_ptr(), shifts, executor(device)):
                raise failure("prefill_attention", error)
        scores.baddbmm_(queries, keys, beta=0, alpha=tile.scale)
        slopes = None if self.slopes is None else self.slopes.data_ptr()
        if error := _weigh(plan, scores.data_ptr(), state.data_ptr(), shifts, slopes, executor(device)):
            raise failure("prefill_attention", error)
        self.means[:, rows].lerp_(torch.bmm(scores, tile.values[:, :columns]).float(), state[:, :, 2:])

    def write(self, out: Tensor) -> None:
        out.unflatten(1, (-1, 1, self.group)).copy_(self._tokens_first(self.means))


def _add_splits(band: _Band, query: Tensor) -> int:
    """Takes a new band through the first tiles of the cache, several at a time. Returns how many keys that was."""
    tile, (kv_heads, rows, size) = band.tile, band.means.shape
    tiles, score_bytes = tile.cached // KEY_TILE, kv_heads * rows * KEY_TILE * tile.keys.element_size()
    most = min(tiles, SCORE_BYTES // score_bytes, SPLIT_ELEMENTS // (kv_heads * KEY_TILE * size))
    if most < 2:
        return 0
    splits = min(range(most, 1, -1), key=lambda count: sum(divmod(tiles, count)))
    wide = _Band(query, band.position, _Tile(tile.key, tile.value, tile.prefix, tile.scale, splits), band.window, None)
    step = splits * KEY_TILE
    for start in range(0, tiles // splits * step, step):
        wide.tile.read(start, start + step)
        wide.add_tile()
    band.begin_with(wide)
    return wide.tile.stop


def attend(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    prefix: Prefix | None,
    window: int,
    slopes: Tensor | None,
) -> None:
    tokens, heads, size = query.shape
    tile, step = _Tile(key, value, prefix, scale), max(1, BAND_ELEMENTS // (heads * size))
    for first in range(0, tokens, step):
        band = _Band(query[first : first + step], tile.cached + first, tile, window, slopes)
        begin, end = max(0, band.position + 1 - window), band.position + band.tokens
        if library.IS_FOR_GPU and slopes is None and window >= end:  # then no cached key's place matters
            begin = _add_splits(band, query[first : first + step])
        for start in range(begin - begin % KEY_TILE, end, KEY_TILE):
            tile.read(start, min(start + KEY_TILE, end))
            band.add_tile()
        band.write(out[first : first + step])
