"""Attention over the paged cache, whose keys and values are each [blocks, KV heads, block size, head size]."""

from __future__ import annotations

import torch
from torch import Tensor

QUERIES_AT_ONCE = 512  # bounds the scores that are held in memory


def plan(*arguments: object) -> Tensor:
    """The compiled op shares work among threads. Here PyTorch does."""
    return torch.empty(0)


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *quantization: object) -> None:
    if not keys.is_floating_point() or keys.element_size() == 1:
        raise NotImplementedError("cpu_current has no 8-bit cache. Leave --kv-cache-dtype out.")
    tokens = (slots[: len(key)] >= 0).nonzero().flatten()
    blocks, offsets = slots[tokens] // keys.shape[2], slots[tokens] % keys.shape[2]
    keys[blocks, :, offsets] = key[tokens]
    values[blocks, :, offsets] = value[tokens]


def _context(cache: Tensor, table: Tensor, length: int) -> Tensor:
    """One request's part of the cache, as [KV heads, 1, length, head size]."""
    used = table[: -(-length // cache.shape[2])].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[:, None, :length].float()


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    slopes: Tensor | None,
    window: int,
    tables: Tensor,
    cap: float,
    planned: Tensor,
    sinks: Tensor | None,
    causal_by_request: Tensor | None,
    *quantization: object,
) -> None:
    if slopes is not None or sinks is not None or causal_by_request is not None:
        raise NotImplementedError("cpu_current has no ALiBi, attention sinks or mixed masks, and this model needs one.")
    bounds = starts.tolist()
    for table, length, begin, end in zip(tables, lengths.tolist(), bounds, bounds[1:]):
        key, value = _context(keys, table, length), _context(values, table, length)
        for first in range(begin, end, QUERIES_AT_ONCE):
            last = min(first + QUERIES_AT_ONCE, end)
            grouped = query[first:last].transpose(0, 1).unflatten(0, (len(key), -1)).float()
            scores = grouped @ key.transpose(2, 3) * scale
            if cap:
                scores = (scores / cap).tanh() * cap
            behind = torch.arange(first, last)[:, None] + (length - end) - torch.arange(length)
            if causal:
                scores.masked_fill_(behind < 0, -torch.inf)
            if window > 0:
                scores.masked_fill_(behind.abs() >= window, -torch.inf)
            mixed = (scores.softmax(-1) @ value).flatten(0, 1).transpose(0, 1)
            output[first:last] = mixed.reshape(output[first:last].shape)


OPS = {"get_scheduler_metadata": plan, "cpu_attn_reshape_and_cache": store, "cpu_attention_with_kv_cache": attend}
