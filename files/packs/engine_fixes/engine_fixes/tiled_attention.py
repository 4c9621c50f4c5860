"""Attention for one sequence in plain PyTorch, a tile at a time.

Working memory depends on the number and size of the heads, never on a length. Only matrix products and elementwise
ops are used: on some GPUs `scaled_dot_product_attention` ends in the very kernel that this module replaces.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch

KEY_TILE = 2048
SCORES_PER_TILE = 1 << 24  # 64 MiB of float32

_FP8_TYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


class Keys(Protocol):
    """A run of consecutive keys and their values."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Float32 keys and values, each [KV heads, stop - start, head size]."""


@dataclass(frozen=True)
class FreshKeys:
    """What this step computed, each [tokens, KV heads, head size]."""

    key: torch.Tensor
    value: torch.Tensor

    def __len__(self) -> int:
        return len(self.key)

    def read(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.key[start:stop].transpose(0, 1).float(), self.value[start:stop].transpose(0, 1).float()


@dataclass(frozen=True)
class CachedKeys:
    """The first `length` tokens of a sequence in vLLM's paged cache."""

    key_cache: torch.Tensor  # [blocks, KV heads, head size / x, block size, x]
    value_cache: torch.Tensor  # [blocks, KV heads, head size, block size]
    block_table: torch.Tensor
    length: int
    cache_dtype: str = "auto"
    k_scale: float = 1.0
    v_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.cache_dtype != "auto" and self.cache_dtype not in _FP8_TYPES:
            raise ValueError(f"The KV cache type is {self.cache_dtype!r}; expected auto, {', '.join(_FP8_TYPES)}.")
        covered = len(self.block_table) * self.value_cache.shape[3]
        if covered < self.length:
            raise ValueError(f"The block table covers {covered} tokens, but the cached context has {self.length}.")

    def __len__(self) -> int:
        return self.length

    def read(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        __, kv_heads, head_size, block_size = self.value_cache.shape
        blocks = self.block_table[start // block_size : -(-stop // block_size)].long()
        key = self.key_cache[blocks].permute(1, 0, 3, 2, 4).reshape(kv_heads, -1, head_size)
        value = self.value_cache[blocks].permute(1, 0, 3, 2).reshape(kv_heads, -1, head_size)
        # Unused slots are cut off and not masked: they may hold NaN, which a weight of zero does not remove.
        wanted = slice(start % block_size, start % block_size + stop - start)
        return self._decode(key[:, wanted], self.k_scale), self._decode(value[:, wanted], self.v_scale)

    def _decode(self, stored: torch.Tensor, scale: float) -> torch.Tensor:
        if self.cache_dtype == "auto":
            return stored.float()
        return stored.view(getattr(torch, _FP8_TYPES[self.cache_dtype])).float().mul_(scale)


@dataclass(frozen=True)
class Scoring:
    """How a query weighs a key. With `causal`, the queries are the last tokens of the sequence."""

    scale: float
    causal: bool = True
    window: int | None = None  # a query sees this many keys, its own included
    alibi_slopes: torch.Tensor | None = None


def attend(query: torch.Tensor, runs: list[Keys], scoring: Scoring, out: torch.Tensor) -> None:
    """Writes to `out` the attention of `query`, both [tokens, heads, head size], over the runs laid end to end."""
    tokens, heads, __ = query.shape
    total = sum(map(len, runs))
    query_tile = max(1, min(KEY_TILE, SCORES_PER_TILE // (heads * KEY_TILE)))
    for row in range(0, tokens, query_tile):
        tile = query[row : row + query_tile]
        position = total - tokens + row
        first = 0 if scoring.window is None else max(0, position - scoring.window + 1)
        last = position + len(tile) if scoring.causal else total
        softmax = _RunningSoftmax(tile, position, scoring)
        offset = 0
        for run in runs:
            stop = min(len(run), last - offset)
            for start in range(max(0, first - offset), stop, KEY_TILE):
                softmax.add(*run.read(start, min(start + KEY_TILE, stop)), offset + start)
            offset += len(run)
        out[row : row + query_tile] = softmax.result()


class _RunningSoftmax:
    """The softmax-weighted sum of values for one tile of queries, rescaled whenever a larger score turns up."""

    def __init__(self, query: torch.Tensor, position: int, scoring: Scoring) -> None:
        self._query = (query.transpose(0, 1).float() * scoring.scale).contiguous()  # [heads, rows, head size]
        self._position = position
        self._scoring = scoring
        self._sum = torch.zeros_like(self._query)
        self._weight = torch.zeros_like(self._query[..., :1])
        # Finite, so that a row whose keys in a tile are all masked gets exp(-inf) and not exp(-inf + inf).
        self._peak = torch.full_like(self._weight, torch.finfo(torch.float32).min)

    def add(self, key: torch.Tensor, value: torch.Tensor, key_position: int) -> None:
        heads, rows, head_size = self._query.shape
        kv_heads, columns, __ = key.shape
        # Query heads that share a KV head become rows of one product, so keys and values are never repeated.
        scores = torch.bmm(self._query.view(kv_heads, -1, head_size), key.transpose(1, 2)).view(heads, rows, columns)
        self._bias(scores, self._position - key_position)
        peak = torch.maximum(self._peak, scores.amax(dim=-1, keepdim=True))
        weights = scores.sub_(peak).exp_()
        decay = (self._peak - peak).exp_()
        self._weight.mul_(decay).add_(weights.sum(dim=-1, keepdim=True))
        self._sum.mul_(decay).add_(torch.bmm(weights.view(kv_heads, -1, columns), value).view_as(self._sum))
        self._peak = peak

    def result(self) -> torch.Tensor:
        return (self._sum / self._weight).transpose(0, 1)

    def _bias(self, scores: torch.Tensor, lead: int) -> None:
        """Applies masks and ALiBi in place. The tile's first query is `lead` tokens after its first key."""
        __, rows, columns = scores.shape
        window, slopes = self._scoring.window, self._scoring.alibi_slopes
        has_future = self._scoring.causal and lead < columns - 1
        has_expired = window is not None and lead + rows > window
        if not has_future and not has_expired and slopes is None:
            return
        queries = torch.arange(lead, lead + rows, dtype=torch.int32, device=scores.device)
        distance = queries[:, None] - torch.arange(columns, dtype=torch.int32, device=scores.device)
        if slopes is not None:
            scores.addcmul_(slopes.to(scores)[:, None, None], distance.float(), value=-1)
        if has_future:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window is not None and has_expired:
            scores.masked_fill_(distance >= window, -torch.inf)
