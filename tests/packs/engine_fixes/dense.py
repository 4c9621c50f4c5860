"""The reference: attention with the whole score matrix in float64, and vLLM's cache layout, token by token."""

import torch


def dense_attention(query, key, value, scale, causal=True, window=None, alibi_slopes=None):
    """Each is [tokens, heads, head size]. The queries are the last tokens."""
    group = query.shape[1] // key.shape[1]
    key, value = (tensor.double().repeat_interleave(group, dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    age = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * age
    if causal:
        scores[:, age < 0] = -torch.inf
    if window is not None:
        scores[:, age >= window] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).to(query.dtype)


def write_cache(key, value, key_cache, value_cache, slots):
    _, kv_heads, groups, block_size, x = key_cache.shape
    key, value, slots = key[slots >= 0], value[slots >= 0], slots[slots >= 0]
    key_cache[slots // block_size, :, :, slots % block_size] = key.reshape(-1, kv_heads, groups, x)
    value_cache[slots // block_size, :, :, slots % block_size] = value


def slots_of(table, length, block_size):
    positions = torch.arange(length)
    return table[positions // block_size].long() * block_size + positions % block_size


def read_cache(key_cache, value_cache, table, length):
    block_size = value_cache.shape[3]
    slots = slots_of(table, length, block_size)
    blocks, offsets = slots // block_size, slots % block_size
    return key_cache[blocks, :, :, offsets].flatten(2), value_cache[blocks, :, :, offsets]


def paged(key, value, block_size=16):
    """Key cache, value cache and block table for one sequence: scattered blocks, NaN in every unused slot."""
    length, kv_heads, head_size = key.shape
    blocks, x = -(-length // block_size), 16 // key.element_size()
    unused = torch.nan if key.is_floating_point() else 255
    key_cache = key.new_full((blocks + 3, kv_heads, head_size // x, block_size, x), unused)
    value_cache = key.new_full((blocks + 3, kv_heads, head_size, block_size), unused)
    table = torch.randperm(blocks + 3, dtype=torch.int32)[:blocks]
    write_cache(key, value, key_cache, value_cache, slots_of(table, length, block_size))
    return key_cache, value_cache, table
