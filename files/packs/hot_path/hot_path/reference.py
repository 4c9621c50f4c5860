"""What each op computes, in plain PyTorch. The self-test, the tests and the benchmarks use it; serving never does."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor


def rms_norm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    x = input.float()
    out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight.float())


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, epsilon: float, *__: Any) -> None:
    residual.add_(input)
    rms_norm(input, residual, weight, epsilon)


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> None:
    width = cos_sin_cache.shape[1]
    cos, sin = cos_sin_cache[positions].float().unsqueeze(-2).chunk(2, -1)
    first, second = (
        (slice(width // 2), slice(width // 2, width)) if is_neox else (slice(0, width, 2), slice(1, width, 2))
    )
    for tensor in query, key:
        heads = tensor.unflatten(-1, (-1, head_size)) if tensor.dim() == positions.dim() + 1 else tensor
        x, y = heads[..., first].float(), heads[..., second].float()
        heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, *__: Any
) -> None:
    live, block_size = slot_mapping >= 0, value_cache.shape[3]
    blocks, offsets = slot_mapping[live] // block_size, slot_mapping[live] % block_size
    key_cache[blocks, :, :, offsets] = key[live].unflatten(-1, (-1, key_cache.shape[4]))
    value_cache[blocks, :, :, offsets] = value[live]


def topk_softmax(topk_weights: Tensor, topk_ids: Tensor, token_expert_indicies: Tensor, gating_output: Tensor) -> None:
    tokens, k = topk_ids.shape
    ids = gating_output.float().sort(dim=-1, descending=True, stable=True).indices[:, :k]
    topk_ids.copy_(ids)
    topk_weights.copy_(gating_output.float().softmax(-1).gather(-1, ids))
    token_expert_indicies.copy_(torch.arange(k * tokens, device=ids.device).view(k, tokens).T)


def _read_cache(key_cache: Tensor, value_cache: Tensor, table: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """A sequence's keys and values, each [KV heads, length, head size]."""
    blocks = table[: -(-length // value_cache.shape[3])].long()
    keys = key_cache[blocks].permute(1, 0, 3, 2, 4).flatten(3).flatten(1, 2)[:, :length].float()
    return keys, value_cache[blocks].permute(1, 0, 3, 2).flatten(1, 2)[:, :length].float()


def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int | Tensor,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    *__: Any,
) -> None:
    kv_heads = value_cache.shape[1]
    for seq, length in enumerate(seq_lens.tolist()):
        keys, values = _read_cache(key_cache, value_cache, block_tables[seq], length)
        logits = scale * query[seq].float().unflatten(0, (kv_heads, -1)) @ keys.transpose(1, 2)
        if alibi_slopes is not None:
            logits += alibi_slopes.view(kv_heads, -1, 1) * torch.arange(1 - length, 1, device=out.device)
        out[seq] = (logits.softmax(-1) @ values).flatten(0, 1)


def paged_attention_v2(out: Tensor, exp_sum: Tensor, max_logits: Tensor, tmp_out: Tensor, *args: Any) -> None:
    paged_attention_v1(out, *args)


def copy_blocks(key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor) -> None:
    for cache in (*key_caches, *value_caches):
        cache[block_mapping[:, 1]] = cache[block_mapping[:, 0]]


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    for source, target in block_mapping.tolist():
        dst[target].copy_(src[source])


def prefill_attention(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    prefix: tuple[Tensor, Tensor, Tensor, int] | None,
    window: int | None,
    alibi_slopes: Tensor | None,
) -> None:
    keys, values = key.transpose(0, 1).float(), value.transpose(0, 1).float()
    if prefix:
        earlier = _read_cache(*prefix)
        keys, values = torch.cat([earlier[0], keys], 1), torch.cat([earlier[1], values], 1)
    places = torch.arange(keys.shape[1], device=out.device)
    age = places[len(places) - len(query) :, None] - places
    hidden = (age < 0) | (age >= (window or len(places)))
    for head in range(query.shape[1]):
        kv_head = head * len(keys) // query.shape[1]
        logits = scale * query[:, head].float() @ keys[kv_head].T
        if alibi_slopes is not None:
            logits -= alibi_slopes[head] * age
        out[:, head] = logits.masked_fill_(hidden, -torch.inf).softmax(-1) @ values[kv_head]


def project(out: Tensor, x: Tensor, weight: Tensor) -> None:
    out.copy_(x.float() @ weight.float().T)


def route_experts(weights: Tensor, ids: Tensor, logits: Tensor, shared: bool) -> None:
    k, experts = ids.shape[1] - shared, logits.shape[1] - shared
    best, chosen = logits[:, :experts].float().sort(dim=-1, descending=True, stable=True)
    weights[:, :k], ids[:, :k] = best[:, :k].softmax(-1), chosen[:, :k]
    if shared:
        weights[:, k], ids[:, k] = logits[:, experts].float().sigmoid(), experts


def routed_experts(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> None:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(ids.flatten().tolist()):
        tokens, ranks = torch.where(ids == expert)
        gate, up = (x[tokens].float() @ gate_up[expert].float().T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].float().T
        total.index_add_(0, tokens, result * weights[tokens, ranks, None])
    out.copy_(total)


def _advance(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: Any, history: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence through a delta-rule layer, token by token. Returns the output, the history and the state."""
    functional, tokens, (heads, key_size, value_size) = torch.nn.functional, len(qkv), state.shape
    rows = torch.cat([history, qkv.float()])
    mixed = functional.silu((rows.unfold(0, len(history) + 1, 1) * weights.conv.float()).sum(-1)).to(qkv.dtype).float()
    both = mixed[:, : -heads * value_size].unflatten(1, (2, -1, key_size))
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)
    query, key = both.repeat_interleave(heads // both.shape[2], 2).unbind(1)
    value = mixed[:, -heads * value_size :].unflatten(1, (heads, value_size))
    decay = torch.exp(-weights.a_log.exp() * functional.softplus(a.float() + weights.dt_bias))
    beta, read = b.float().sigmoid(), torch.empty_like(value)
    for t in range(tokens):
        state = state * decay[t, :, None, None]
        change = (value[t, :, None] - key[t, :, None] @ state) * beta[t, :, None, None]
        state = state + key[t, :, :, None] * change
        read[t] = (query[t, :, None] @ state)[:, 0] * key_size**-0.5
    rms_norm(read, read, weights.norm, weights.epsilon)
    return read.flatten(1) * functional.silu(z.float()), rows[tokens:], state


def _advance_span(out: Tensor, inputs: Sequence[Tensor], weights: Any, pool: Any, span: Sequence[int]) -> None:
    start, length, source, target = span
    rows = slice(start, start + length)
    history, state = (part[source] if source >= 0 else part.new_zeros(part.shape[1:]) for part in pool)
    qkv, z, b, a = (tensor[rows] for tensor in inputs)
    out[rows], history, state = _advance(qkv, z, b, a, weights, history, state)
    if target >= 0:
        pool.conv[target], pool.recurrent[target] = history, state


def delta_rule_decode(
    out: Tensor, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: Any, pool: Any, slots: Tensor
) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            out[row] = 0
        else:
            _advance_span(out, (qkv, z, b, a), weights, pool, (row, 1, slot, slot))


def delta_rule_prefill(
    out: Tensor, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: Any, pool: Any, spans: Any
) -> None:
    for span in spans.spans:
        _advance_span(out, (qkv, z, b, a), weights, pool, span)
