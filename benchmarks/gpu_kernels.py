"""hot_path and paged_attention_v2 against PyTorch on this GPU, in float16: `python -m benchmarks.gpu_kernels`."""

from __future__ import annotations

import argparse
import functools
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import gpu_delta_rule, gpu_experts, gpu_prefill
from benchmarks.gpu_timing import Candidates, cold_microseconds, copy_bandwidth, eager_microseconds, random, row
from tests.support import kernel_builds

# The layers of an 8B Llama, and the router of Qwen3.6-35B-A3B.
HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD_SIZE, LAYERS, BLOCK, EXPERTS, CHOSEN = (
    4096,
    14336,
    32,
    8,
    128,
    32,
    16,
    256,
    8,
)
ATTENTION = [
    *((1, 4, 1, 256, length) for length in (2048, 8192, 32768, 131072, 262144)),
    *((batch, 32, 8, 128, length) for length in (2048, 8192, 32768) for batch in (1, 4, 32)),
]


# PyTorch's side. Where it may, it returns new tensors, which spares it a copy into `out`.
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def silu_and_mul(x: Tensor) -> Tensor:
    return functional.silu(x[:, :INTERMEDIATE]) * x[:, INTERMEDIATE:]


def rotary(positions: Tensor, query: Tensor, key: Tensor, table: Tensor) -> list[Tensor]:
    cos, sin = table[positions][:, None].chunk(2, -1)
    halves = [tensor.unflatten(1, (-1, HEAD_SIZE)).chunk(2, -1) for tensor in (query, key)]
    return [torch.cat([x * cos - y * sin, y * cos + x * sin], -1) for x, y in halves]


def store(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    blocks, offsets = slots // BLOCK, slots % BLOCK
    key_cache[blocks, :, :, offsets] = key.unflatten(-1, (-1, 8))
    value_cache[blocks, :, :, offsets] = value


def topk_softmax(logits: Tensor) -> Any:
    return logits.softmax(-1).topk(CHOSEN)


def copy_blocks(caches: Tensor, pairs: Tensor) -> None:
    caches[:, pairs[:, 1]] = caches[:, pairs[:, 0]]


def swap_blocks(src: Tensor, dst: Tensor, pairs: list[list[int]]) -> None:
    for source, target in pairs:
        dst[target].copy_(src[source], non_blocking=True)


def contest(ours: Callable[[], None], theirs: Callable[..., Any], *args: Any) -> Candidates:
    compiled = torch.compile(theirs, dynamic=False, fullgraph=True)
    return {"ours": ours, "eager": functools.partial(theirs, *args), "compile": functools.partial(compiled, *args)}


def layer_ops(ops: Any, tokens: int) -> Iterator[tuple[str, Candidates]]:
    call = functools.partial
    x, residual, out, weight = random(tokens, HIDDEN), random(tokens, HIDDEN), random(tokens, HIDDEN), random(HIDDEN)
    yield "rms_norm", contest(call(ops.rms_norm, out, x, weight, 1e-6), rms_norm, x, weight)
    ours = call(ops.fused_add_rms_norm, x, residual, weight, 1e-6)
    yield "fused_add_rms_norm", contest(ours, add_rms_norm, x, residual, weight)
    x = random(tokens, 2 * INTERMEDIATE)
    yield "silu_and_mul", contest(call(ops.silu_and_mul, random(tokens, INTERMEDIATE), x), silu_and_mul, x)

    widths = [HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE]
    query, key, value = random(tokens, sum(widths)).split(widths, 1)
    positions, angles = torch.arange(tokens, device="cuda"), random(8192, HEAD_SIZE // 2)
    table = torch.cat([angles.cos(), angles.sin()], 1)
    ours = call(ops.rotary_embedding, positions, query, key, HEAD_SIZE, table, True)
    yield "rotary_embedding", contest(ours, rotary, positions, query, key, table)

    blocks, order = -(-tokens // BLOCK), torch.randperm(512, device="cuda")
    caches = random(512, KV_HEADS, HEAD_SIZE // 8, BLOCK, 8), random(512, KV_HEADS, HEAD_SIZE, BLOCK)
    slots = order[positions // BLOCK] * BLOCK + positions % BLOCK
    args = key.unflatten(1, (KV_HEADS, -1)), value.unflatten(1, (KV_HEADS, -1)), *caches, slots
    yield "reshape_and_cache", contest(call(ops.reshape_and_cache, *args, "auto", 1.0, 1.0), store, *args)

    logits, ids = random(tokens, EXPERTS).float(), torch.empty(tokens, CHOSEN, dtype=torch.int32, device="cuda")
    yield "topk_softmax", contest(call(ops.topk_softmax, ids.float(), ids, ids.clone(), logits), topk_softmax, logits)

    # PyTorch gets all layers as one tensor, which vLLM does not have, and so needs no loop.
    layers, pairs = random(2 * LAYERS, 512, caches[0][0].numel()), order[: 2 * blocks].view(-1, 2)
    ours = call(ops.copy_blocks, list(layers[:LAYERS]), list(layers[LAYERS:]), pairs)
    yield "copy_blocks", contest(ours, copy_blocks, layers, pairs)
    sides = layers[0], layers[1].cpu().pin_memory()
    ours = call(ops.swap_blocks, *sides, pairs.cpu())
    yield "swap_blocks", {"ours": ours, "eager": call(swap_blocks, *sides, pairs.tolist())}


def attention(ops: Any, batch: int, heads: int, kv_heads: int, head_size: int, length: int) -> dict[str, Any]:
    blocks, partitions, scale = batch * length // BLOCK, length // 512, head_size**-0.5
    query = random(batch, heads, head_size)
    keys, values = random(blocks, kv_heads, head_size // 8, BLOCK, 8), random(blocks, kv_heads, head_size, BLOCK)
    tables = torch.randperm(blocks, device="cuda", dtype=torch.int32).view(batch, -1)
    lengths = torch.full((batch,), length, device="cuda", dtype=torch.int32)
    shared = query, keys, values, kv_heads, scale, tables, lengths, BLOCK, length, None
    sums = random(batch, heads, partitions).float()
    v2 = torch.empty_like(query), sums, sums.clone(), random(batch, heads, partitions, head_size), *shared
    flat = keys.view(batch, kv_heads, length, head_size), values.view(batch, kv_heads, length, head_size)
    sdpa, call, backends = functional.scaled_dot_product_attention, functools.partial, kernel_builds.load_v2().binding
    return {
        "v2": call(ops.paged_attention_v2, *v2),
        "v1": call(ops.paged_attention_v1, v2[0], *shared),
        "triton": call(backends.python_backend("triton"), *v2),
        "torch": call(backends.python_backend("torch"), *v2),
        "sdpa": call(sdpa, query[:, :, None], *flat, enable_gqa=True),
        "sdpa, heads as rows": call(sdpa, query.unflatten(1, (kv_heads, -1)), *flat),
    }


def report_attention(kernels: Any, rounds: int) -> None:
    bandwidth = copy_bandwidth(rounds)
    print(f"\nCopy bandwidth: {bandwidth / 1e3:.0f} GB/s. SDPA is the faster of two ways to call it.\n")
    row("batch", "heads", "context", "V2", "SDPA", "SDPA / V2", "V1 / V2", "of copy bandwidth", "Triton", "PyTorch")
    for batch, heads, kv_heads, head_size, length in ATTENTION:
        candidates = attention(kernels.ops, batch, heads, kv_heads, head_size, length)
        times = cold_microseconds({"torch": candidates.pop("torch")}, 3)  # many times slower than the others
        times.update(cold_microseconds(candidates, max(1, rounds // 4)))
        v2, sdpa = times["v2"], min(times["sdpa"], times["sdpa, heads as rows"])
        share = 4 * batch * kv_heads * head_size * length / v2 / bandwidth
        ratios = f"{sdpa / v2:.2f}", times["v1"] / v2, f"{share:.0%}"
        row(batch, f"{heads}/{kv_heads}x{head_size}", length, v2, sdpa, *ratios, times["triton"], times["torch"])


def report_layers(kernels: Any, rounds: int) -> None:
    print("\nThe ratios are PyTorch's best time over ours.\n")
    row("op", "tokens", "ours", "eager", "torch.compile", "ratio", "with Python", "ratio")
    for tokens in 1, 4096:
        for name, candidates in layer_ops(kernels.ops, tokens):
            cold, eager = cold_microseconds(candidates, rounds), eager_microseconds(candidates, max(1, rounds // 10))
            ours, wall = cold.pop("ours"), eager.pop("ours")
            ratios = f"{min(cold.values()) / ours:.2f}", wall, f"{min(eager.values()) / wall:.2f}"
            row(
                name,
                tokens,
                f"{ours:.2f}",
                *(f"{cold[k]:.2f}" if k in cold else "-" for k in ("eager", "compile")),
                *ratios,
            )


REPORTS = {
    "attention": report_attention,
    "prefill": gpu_prefill.report,
    "experts": gpu_experts.report,
    "delta-rule": gpu_delta_rule.report,
    "layers": report_layers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--variant", choices=["cuda", "cuda-portable"], default="cuda")
    parser.add_argument("--only", choices=REPORTS, nargs="+", default=list(REPORTS))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    kernels = kernel_builds.load(options.variant)
    floor = cold_microseconds({"nothing": lambda: None}, options.rounds)["nothing"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.variant}.")
    print(f"Microseconds from a cold L2 cache, each including the {floor:.1f} that two events take alone.")
    for name in options.only:
        REPORTS[name](kernels, options.rounds)


if __name__ == "__main__":
    main()
