"""A delta-rule layer of Qwen3.6-35B-A3B between its projections, against the PyTorch path of transformers 5."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_timing import Candidates, cold_microseconds, eager_microseconds, random, row

KEY_HEADS, HEADS, SIZE, WIDTH = 16, 32, 128, 4
WIDTHS = [KEY_HEADS * SIZE, KEY_HEADS * SIZE, HEADS * SIZE]


def candidates(kernels: Any, model: Any, tokens: int) -> Candidates:
    """Also checks that both sides compute the same."""
    channels, call = sum(WIDTHS), functools.partial
    qkv, z, b, a = (random(tokens, width) for width in (channels, HEADS * SIZE, HEADS, HEADS))
    norm = model.Qwen3_5MoeRMSNormGated(SIZE).cuda().half().requires_grad_(False)
    a_log, dt_bias = torch.linspace(-4, 2, HEADS, device="cuda"), random(HEADS).float()
    weights = kernels.delta_rule.Weights(random(channels, WIDTH) / 2, a_log, dt_bias, norm.weight, 1e-6)
    history, state = qkv.new_zeros((1, channels, WIDTH)), random(1, HEADS, SIZE, SIZE).float()
    pool = kernels.delta_rule.Pool(state.new_zeros((1, WIDTH - 1, channels)), state.clone())
    rule = model.torch_recurrent_gated_delta_rule if tokens == 1 else model.torch_chunk_gated_delta_rule

    def prepare() -> Any:
        convolve = call(model.causal_conv1d_update, conv_state=history) if tokens == 1 else model.causal_conv1d_fn
        mixed = convolve(qkv.T[None], weight=weights.conv, activation="silu").transpose(1, 2)
        q, k, v = (part.unflatten(2, (-1, SIZE)) for part in mixed.split(WIDTHS, 2))
        q, k = (part.repeat_interleave(HEADS // KEY_HEADS, 2) for part in (q, k))
        g = -a_log.exp() * torch.nn.functional.softplus(a.float() + dt_bias)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return call(rule, q, k, v, g=g[None], beta=b.sigmoid()[None], **options)

    def theirs() -> Tensor:
        return norm(prepare()()[0].reshape(-1, SIZE), z.view(-1, SIZE)).view(z.shape)

    out = torch.empty_like(z)
    if tokens == 1:
        ours = call(kernels.delta_rule.decode, out, qkv, z, b, a, weights, pool, z.new_zeros(1, dtype=torch.int32))
    else:
        spans = kernels.spans.Spans([(0, tokens, 0, 0)], "cuda")
        ours = call(kernels.delta_rule.prefill, out, qkv, z, b, a, weights, pool, spans)
    ours()
    torch.testing.assert_close(out, theirs(), rtol=0.03, atol=0.03)
    return {"ours": ours, "theirs": theirs, "rule": prepare()}


def report(kernels: Any, rounds: int) -> None:
    try:
        model = importlib.import_module("transformers.models.qwen3_5_moe.modeling_qwen3_5_moe")
    except ImportError as error:
        sys.exit(f"The delta rule's baseline needs transformers 5: {error}. Install it, or choose others with --only.")
    print("\nThe delta rule. Ours and transformers' include the convolution and the gated norm.\n")
    row("tokens", "clock", "ours", "transformers", "ratio", "their rule alone", "ratio")
    for tokens in 1, 512, 8192:
        calls = candidates(kernels, model, tokens)
        clocks = {"wall": eager_microseconds(calls, rounds // 20 + 1, calls=50 if tokens == 1 else 3)}
        if tokens == 1:
            clocks["GPU"] = cold_microseconds(calls, rounds // 4 + 1)
        for clock, times in clocks.items():
            ours, theirs, rule = times.values()
            row(tokens, clock, ours, theirs, theirs / ours, rule, rule / ours)
