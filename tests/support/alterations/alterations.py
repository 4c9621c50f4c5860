"""Runs inside vLLM 0.6.3, and changes its numbers in the way that $ALTERATION names. Every answer stays fluent.

If that is a path, the name is read from the file at each step, so that one server can show them all.
"""

import functools
import os
from pathlib import Path

import torch
from vllm.entrypoints.openai import serving_chat
from vllm.model_executor.layers import sampler
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models import llama

if torch.cuda.is_available():
    from vllm.attention.backends.xformers import PagedAttention
    from vllm.attention.backends.xformers import XFormersImpl as Backend
else:
    from vllm.attention.backends.torch_sdpa import PagedAttention
    from vllm.attention.backends.torch_sdpa import TorchSDPABackendImpl as Backend

now = {}


def read():
    given = os.environ.get("ALTERATION", "")
    now["name"], _, size = (Path(given).read_text() if given.startswith("/") else given).partition("=")
    now["size"] = float(size or 0)


def on(name):
    return now["name"] == name


def around(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return install


def rounded(values, bits):
    mantissa, exponent = torch.frexp(values.float())
    return torch.ldexp(torch.round(mantissa * 2**bits) / 2**bits, exponent).to(values.dtype)


@around(llama.LlamaModel, "forward")
def _model(forward, model, tokens, positions, caches, metadata, *args, **kwargs):
    read()
    now["layer"] = 0
    if on("decode_position") and not metadata.num_prefill_tokens:
        positions = positions + 1
    return forward(model, tokens, positions, caches, metadata, *args, **kwargs)


@around(llama.LlamaMLP, "forward")
def _mlp(forward, mlp, hidden):
    now["layer"] += 1
    if on("half_activations"):
        return rounded(forward(mlp, rounded(hidden, 11)), 11)
    return forward(mlp, hidden) * 0 if on("zeroed_mlp") and now["layer"] == 16 else forward(mlp, hidden)


@around(SiluAndMul, "forward")
def _activation(forward, layer, hidden):
    if on("gelu_for_silu") and now["layer"] % 8 == 0:
        gate, up = hidden.chunk(2, -1)
        return torch.nn.functional.gelu(gate) * up
    return layer.forward_native(hidden) if on("reference_ops") else forward(layer, hidden)


@around(RMSNorm, "forward")
def _norm(forward, layer, *args):
    layer.variance_epsilon = 1e-3 if on("norm_epsilon") else 1e-5
    if on("double_norm") and len(args) == 2:
        total = args[0].double() + args[1]
        normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-5) * layer.weight
        return normed.to(args[0].dtype), total.to(args[0].dtype)
    return layer.forward_native(*args) if on("reference_ops") else forward(layer, *args)


@around(RotaryEmbedding, "forward")
def _rotary(forward, layer, *args):
    base = 10_000 if on("rotary_base") else 100_000
    if layer.base != base:
        layer.base = base
        layer.cos_sin_cache = layer._compute_cos_sin_cache().to(layer.cos_sin_cache)
    return layer.forward_native(*args) if on("reference_ops") else forward(layer, *args)


@around(Backend, "forward")
def _attention(forward, backend, query, key, value, *args, **kwargs):
    backend.scale = backend.head_size**-0.5 * (now["size"] or 0.85 if on("attention_scale") else 1)
    if bits := {"coarse_cache": 3, "half_cache": 11}.get(now["name"]):
        key, value = rounded(key, bits), rounded(value, bits)
    return forward(backend, query, key, value, *args, **kwargs)


@around(PagedAttention, "forward_decode")
def _decode(forward, query, keys, values, tables, lengths, longest, *args):
    block = values.shape[-1]
    if on("lost_middle") and longest > 1024:
        stretch = int(now["size"]) or max(1, longest // 1500)  # about a third of the context, however long that is
        first, count = 384 * stretch // block, 512 * stretch // block
        tables = torch.cat([tables[:, :first], tables[:, first + count :]], 1)
        lengths, longest = lengths - count * block, longest - count * block
    if on("lost_newest"):
        lengths = lengths - 1
    if on("crossed_caches") and len(tables) > 1:
        tables = tables.clone()
        tables[-1, 0] = tables[0, 0]
    return forward(query, keys, values, tables, lengths, longest, *args)


@around(LogitsProcessor, "forward")
def _logits(forward, *args, **kwargs):
    logits = forward(*args, **kwargs)
    return logits * 1.15 if on("logit_scale") else logits


@around(sampler, "_apply_top_k_top_p")
def _nucleus(apply, logits, top_p, top_k):
    if on("top_k_ignored"):
        top_k = torch.full_like(top_k, logits.shape[-1])
    kept = apply(logits, top_p, top_k)
    if on("top_p_drops_best"):
        rows = torch.nonzero((top_p < 1) & (kept.isfinite().sum(-1) > 1))[:, 0]
        kept[rows, kept[rows].argmax(-1)] = -torch.inf
    return kept


@around(sampler.Sampler, "_init_sampling_tensors")
def _temperature(initialise, layer, *args):
    initialise(layer, *args)
    if on("temperature_ignored"):
        layer._sampling_tensors.temperatures.fill_(1)


@around(serving_chat, "apply_hf_chat_template")
def _template(apply, *args, **kwargs):
    read()
    text = apply(*args, **kwargs)
    return text.replace("<|im_end|>", "") if on("template_without_ends") else text
