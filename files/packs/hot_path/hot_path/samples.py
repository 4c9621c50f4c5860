"""Seeded arguments for each op, as awkward as a server's: slices of wider tensors, padding, NaN in unused slots."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from .delta_rule import Pool, Weights
from .spans import Spans


class Samples:
    """A method named after an op returns that op's arguments. Equal seeds give equal values on every device."""

    def __init__(self, device: str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def random(self, *shape: int, margin: int = 0, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """With a margin, the result is the middle of a tensor whose rows are that much longer at each end."""
        whole = torch.randn(*shape[:-1], shape[-1] + 2 * margin, generator=self.generator)
        return (whole * std).to(self.device, dtype or self.dtype)[..., margin : margin + shape[-1]]

    def blank(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype).to(self.device)

    def distinct(self, count: int, below: int) -> Tensor:
        return torch.randperm(below, generator=self.generator)[:count].clone()

    def rms_norm(self, shape: Sequence[int] = (5, 576), margin: int = 8) -> list[Any]:
        return [self.blank(*shape), self.random(*shape, margin=margin), self.random(shape[-1]), 1e-5]

    def fused_add_rms_norm(self, shape: Sequence[int] = (5, 576), margin: int = 8, vendor: bool = False) -> list[Any]:
        arguments = [self.random(*shape, margin=margin), self.random(*shape), self.random(shape[-1]), 1e-5]
        return [*arguments, 1.0] if vendor else arguments

    def silu_and_mul(self, shape: Sequence[int] = (5, 1536), margin: int = 8) -> list[Any]:
        return [self.blank(*shape), self.random(*shape[:-1], 2 * shape[-1], margin=margin)]

    def rotary_embedding(
        self,
        tokens: Sequence[int] = (7,),
        heads: int = 4,
        kv_heads: int = 2,
        head_size: int = 64,
        rotary_dim: int = 64,
        neox: bool = True,
        margin: int = 8,
    ) -> list[Any]:
        positions = torch.randint(100, tuple(tokens), generator=self.generator).to(self.device)
        fused = self.random(*tokens, (heads + kv_heads) * head_size, margin=margin)
        query, key = fused.split([heads * head_size, kv_heads * head_size], -1)
        return [positions, query, key, head_size, self.random(100, rotary_dim), neox]

    def caches(self, blocks: int, kv_heads: int, head_size: int, block_size: int) -> tuple[Tensor, Tensor]:
        both = self.random(2, blocks, kv_heads, head_size, block_size)
        x = 16 // both.element_size()
        return both[0].view(blocks, kv_heads, head_size // x, block_size, x), both[1]

    def reshape_and_cache(
        self, tokens: int = 21, kv_heads: int = 3, head_size: int = 64, block_size: int = 16, margin: int = 8
    ) -> list[Any]:
        blocks = tokens // block_size + 3
        fused = self.random(tokens, 2 * kv_heads * head_size, margin=margin).unflatten(1, (2, kv_heads, head_size))
        slots = self.distinct(tokens, blocks * block_size)
        slots[2::5] = -1
        caches = self.caches(blocks, kv_heads, head_size, block_size)
        return [fused[:, 0], fused[:, 1], *caches, slots.to(self.device), "auto", 1.0, 1.0]

    def topk_softmax(self, tokens: int = 5, experts: int = 256, k: int = 8, margin: int = 8) -> list[Any]:
        outputs = [self.blank(tokens, k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)]
        return [*outputs, self.random(tokens, experts, margin=margin)]

    def paged_attention_v1(
        self,
        lengths: Sequence[int] = (1, 530, 77),
        heads: int = 4,
        kv_heads: int = 2,
        head_size: int = 64,
        block_size: int = 16,
        alibi: bool = False,
        vendor: bool = False,
        sharpness: float = 3.0,
    ) -> list[Any]:
        counts = [-(-length // block_size) for length in lengths]
        key_cache, value_cache = self.caches(sum(counts) + 1, kv_heads, head_size, block_size)
        tables = torch.full((len(lengths), max(counts, default=0) + 1), 2**30, dtype=torch.int32)
        for seq, blocks in enumerate(self.distinct(sum(counts), sum(counts) + 1).split(counts or [0])[: len(lengths)]):
            tables[seq, : len(blocks)] = blocks
            if used := lengths[seq] % block_size:
                key_cache[int(blocks[-1]), :, :, used:] = value_cache[int(blocks[-1]), :, :, used:] = math.nan
        query = self.random(len(lengths), heads * head_size, margin=8).unflatten(1, (heads, head_size))
        mapping = (torch.arange(heads, dtype=torch.int32) // (heads // kv_heads)).to(self.device)
        return [
            self.blank(*query.shape),
            query,
            key_cache,
            value_cache,
            mapping if vendor else kv_heads,
            sharpness / math.sqrt(head_size),
            tables.to(self.device),
            torch.tensor(lengths, dtype=torch.int32).to(self.device),
            block_size,
            max(lengths, default=1),
            (0.5 ** torch.linspace(2, 10, heads)).to(self.device) if alibi else None,
            *(() if vendor else ("auto", 1.0, 1.0, 0, 0, 0, 64, 0)),
        ]

    def paged_attention_v2(self, **options: Any) -> list[Any]:
        out, *rest = self.paged_attention_v1(**options)
        shape = *out.shape[:2], max(1, -(-rest[8] // 512))
        sums, maxima = (self.blank(*shape, dtype=torch.float32) for __ in range(2))
        tail = ("auto", 1.0, 1.0) if options.get("vendor") else ()
        return [out, sums, maxima, self.blank(*shape, out.shape[2]), *rest, *tail]

    def copy_blocks(self, layers: int = 2, pairs: int = 3) -> list[Any]:
        caches = [self.random(2, 2 * pairs + 2, 1024) for __ in range(layers)]
        mapping = self.distinct(2 * pairs, 2 * pairs + 2).view(pairs, 2).clone()
        mapping[:, 0][1::2] = mapping[:, 0][0::2][: pairs // 2]  # one source, several targets
        return [[cache[0] for cache in caches], [cache[1] for cache in caches], mapping.to(self.device)]

    def swap_blocks(self, direction: str = "out", pinned: bool = True, pairs: int = 5, size: int = 1024) -> list[Any]:
        sides = [self.random(pairs + 2, size), self.random(pairs + 4, size)]
        if direction != "within" and self.device != "cpu":
            host = ("in", "out").index(direction)
            sides[host] = sides[host].cpu().pin_memory() if pinned else sides[host].cpu()
        scattered = torch.stack([self.distinct(pairs - 3, pairs + 2), self.distinct(pairs - 3, pairs + 1) + 3], 1)
        return [*sides, torch.cat([torch.tensor([[1, 0], [2, 1], [3, 2]]), scattered])]

    def prefill_attention(
        self, tokens: int = 70, cached: int = 0, window: int | None = None, margin: int = 8, **options: Any
    ) -> list[Any]:
        """Takes the options of `paged_attention_v1` too."""
        __, one, key_cache, value_cache, __, scale, tables, *rest = self.paged_attention_v1((cached,), **options)
        (heads, size), kv_heads = one.shape[1:], value_cache.shape[1]
        fused = self.random(tokens, (heads + 2 * kv_heads) * size, margin=margin).unflatten(1, (-1, size))
        prefix = (key_cache, value_cache, tables[0], cached) if cached else None
        return [
            self.blank(tokens, heads, size),
            *fused.split([heads, kv_heads, kv_heads], 1),
            scale,
            prefix,
            window,
            rest[3],
        ]

    def project(self, tokens: int = 2, width: int = 21, depth: int = 136, margin: int = 8) -> list[Any]:
        out, x = (self.random(tokens, size, margin=margin) for size in (width, depth))
        return [out, x, self.random(width, depth, std=depth**-0.5)]

    def route_experts(self, tokens: int = 5, experts: int = 256, k: int = 8, shared: bool = True) -> list[Any]:
        weights, ids, __, logits = self.topk_softmax(tokens, experts + shared, k + shared)
        return [weights, ids, logits, shared]

    def routed_experts(
        self,
        tokens: int = 1,
        experts: int = 12,
        k: int = 3,
        hidden: int = 136,
        size: int = 40,
        margin: int = 8,
        crowd: int = 0,
    ) -> list[Any]:
        """Every token chooses the first `crowd` experts."""
        preference = torch.rand(tokens, experts, generator=self.generator) + (torch.arange(experts) < crowd)
        ids = preference.topk(k).indices.to(self.device, torch.int32)
        gate_up = self.random(experts, 2 * size, hidden, std=hidden**-0.5)
        down = self.random(experts, hidden, size, std=size**-0.5)
        weights = self.random(tokens, k, dtype=torch.float32)
        return [self.blank(tokens, hidden), self.random(tokens, hidden, margin=margin), gate_up, down, weights, ids]

    def _delta_rule(
        self,
        rows: int,
        slots: int,
        key_heads: int = 2,
        heads: int = 4,
        key_size: int = 16,
        value_size: int = 24,
        width: int = 4,
        std: float = 1.0,
    ) -> list[Any]:
        channels = 2 * key_heads * key_size + heads * value_size
        inputs = self.random(rows, channels + heads * (value_size + 2), margin=3, std=std)
        a_log = torch.linspace(-5, 2.5, heads).to(self.device).clone()  # from a long memory to none
        dt_bias = self.random(heads, dtype=torch.float32)
        weights = Weights(self.random(channels, width, std=0.5), a_log, dt_bias, self.random(value_size), 1e-6)
        conv = self.random(slots, (width - 1) * channels, margin=4, dtype=torch.float32)
        recurrent = self.random(slots, heads * key_size * value_size, margin=4, dtype=torch.float32)
        pool = Pool(conv.unflatten(1, (width - 1, channels)), recurrent.unflatten(1, (heads, key_size, value_size)))
        out = self.random(rows, heads * value_size, margin=1)
        return [out, *inputs.split([channels, heads * value_size, heads, heads], 1), weights, pool]

    def delta_rule_decode(self, slots: Sequence[int] = (3, -1, 0), **options: Any) -> list[Any]:
        index = torch.tensor(slots, dtype=torch.int32).to(self.device)
        return [*self._delta_rule(len(slots), max(slots, default=0) + 2, **options), index]

    def delta_rule_prefill(
        self,
        spans: Sequence[tuple[int, int, int, int]] = ((0, 37, 1, 1), (38, 2, 0, 2), (40, 16, -1, 3)),
        **options: Any,
    ) -> list[Any]:
        table = Spans(spans, self.device)
        return [*self._delta_rule(table.rows + 1, table.slots, **options), table]
