"""Prefill attention over a paged prefix, against SDPA over contiguous keys and against engine_fixes' PyTorch."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from benchmarks.gpu_timing import Candidates, eager_microseconds, random, row
from files.packs.engine_fixes.engine_fixes import tiled_attention

BLOCK = 16
HEADS = ((4, 1, 256), (16, 2, 256), (32, 8, 128))
LENGTHS = ((8192, 0), (8192, 8192), (8192, 122880), (256, 131072))  # new tokens, and cached ones


def candidates(kernels: Any, heads: int, kv_heads: int, size: int, tokens: int, cached: int) -> Candidates:
    query, key, value = random(tokens, heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], 1)
    blocks, out, scale, call = cached // BLOCK + 1, random(tokens, heads, size), size**-0.5, functools.partial
    caches = random(blocks, kv_heads, size // 8, BLOCK, 8), random(blocks, kv_heads, size, BLOCK)
    prefix = *caches, torch.randperm(blocks, device="cuda", dtype=torch.int32), cached
    runs = [tiled_attention.CachedKeys(*prefix), tiled_attention.FreshKeys(key, value)]

    flat = random(1, heads, tokens, size), *random(2, 1, kv_heads, cached + tokens, size)
    mask = {"attn_mask": causal_lower_right(tokens, cached + tokens)} if cached else {"is_causal": True}
    return {
        "ours": call(kernels.op["prefill_attention"], out, query, key, value, scale, prefix),
        "sdpa": call(functional.scaled_dot_product_attention, *flat, enable_gqa=True, **mask),
        "tiled": call(tiled_attention.attend, query, runs, tiled_attention.Scoring(scale), out),
    }


def report(kernels: Any, rounds: int) -> None:
    print("\nPrefill, in milliseconds of wall time. Memory is what our call takes for itself.\n")
    row("heads", "new", "cached", "ours", "SDPA", "ours / SDPA", "engine_fixes", "engine_fixes / ours", "MiB")
    for heads, kv_heads, size in HEADS:
        for tokens, cached in LENGTHS:
            calls = dict(candidates(kernels, heads, kv_heads, size, tokens, cached))
            times = eager_microseconds({"tiled": calls.pop("tiled")}, 1, calls=1 if cached else 3)
            times.update(eager_microseconds(calls, max(3, rounds // 30), calls=1 if tokens * cached > 2**26 else 5))
            torch.cuda.reset_peak_memory_stats()
            calls["ours"]()
            memory = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 2**20
            ours, sdpa, tiled = (times[name] / 1000 for name in ("ours", "sdpa", "tiled"))
            figures = (f"{figure:.2f}" for figure in (ours, sdpa, ours / sdpa))
            row(f"{heads}/{kv_heads}x{size}", tokens, cached, *figures, tiled, tiled / ours, memory)
