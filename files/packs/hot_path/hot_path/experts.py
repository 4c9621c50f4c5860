"""A mixture of experts: choosing each token's experts, and applying them."""

from __future__ import annotations

import torch
from torch import Tensor

from . import blas_experts, library, plans, record
from .layouts import FLOATS, Argument, Layout, layout
from .library import entry, executor, failure

MAX_CHOSEN = 32
MAX_GROUPED_EXPERTS = 1024  # kMostExperts in csrc/hopper/grouped_experts.cu

route_kernel = entry("route_experts", 6)
direct_kernel = entry("direct_experts", 9)
_sum = entry("sum_experts", 6)


def route(logits: Tensor, k: int, shared: bool = False) -> tuple[Tensor, Tensor]:
    """Returns float32 weights and int32 ids, each [tokens, k]: the k largest logits, and the softmax of those.

    With `shared`, the last column of `logits` is the gate of a shared expert, which is stored as the last expert. Both
    results then get one more column, for that expert and the sigmoid of its gate. A CUDA graph can capture it.
    """
    weights = logits.new_empty((logits.shape[0], k + shared), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    route_experts(weights, ids, logits, shared)
    return weights, ids


def apply(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Returns, for each row of `x`, the weighted sum of its experts' down(silu(gate(x)) * up(x)).

        x        [tokens, hidden]
        gate_up  [experts, 2 * size, hidden], contiguous: an expert's gate rows, then its up rows
        down     [experts, hidden, size], contiguous

    A tensor-parallel rank passes its share of `size`, and the caller adds up the ranks' results. A CUDA graph can
    capture it.
    """
    out = x.new_empty(x.shape)
    routed_experts(out, x, gate_up, down, weights, ids)
    return out


@plans.cached
def route_plan(weights: Layout, ids: Layout, logits: Layout, shared: bool) -> plans.Plan:
    gates = Argument("route_experts", "logits", logits).leading(library.DEVICE).shaped(None, None).dense(-1)
    chosen = gates.beside("weights", weights, torch.float32).shaped(gates.shape[0], None).dense()
    gates.beside("ids", ids, torch.int32).shaped(*chosen.shape).dense()
    experts, k = gates.shape[1] - shared, chosen.shape[1] - shared
    chosen.need(0 < k <= min(experts, MAX_CHOSEN), f"between 1 and {min(experts, MAX_CHOSEN)} experts for each token")
    return plans.pack(gates.device, FLOATS.index(gates.dtype), gates.shape[0], experts, k, gates.strides[0])


def route_experts(weights: Tensor, ids: Tensor, logits: Tensor, shared: bool) -> None:
    """`route`, into tensors that exist."""
    record.note("route_experts")
    packed, device = route_plan(layout(weights), layout(ids), layout(logits), shared)
    if error := route_kernel(
        packed, weights.data_ptr(), ids.data_ptr(), logits.data_ptr(), int(shared), executor(device)
    ):
        raise failure("route_experts", error)


@plans.cached
def plan(out: Layout, x: Layout, gate_up: Layout, down: Layout, weights: Layout, ids: Layout) -> tuple[plans.Plan, str]:
    """Also returns the method: direct, hopper or blas."""
    rows = Argument("routed_experts", "x", x).leading(library.DEVICE).shaped(None, None).dense(-1)
    tokens, hidden = rows.shape
    rows.beside("out", out).shaped(tokens, hidden).dense()
    second = rows.beside("down", down).shaped(None, hidden, None).dense()
    experts, __, size = second.need(0 not in second.shape, "no empty dimension").shape
    rows.beside("gate_up", gate_up).shaped(experts, 2 * size, hidden).dense()
    second.need(hidden * size < 2**30, "fewer than 2^30 weights for each expert")
    chosen = rows.beside("ids", ids, torch.int32).shaped(tokens, None).dense()
    k = chosen.need(chosen.shape[1] > 0, "at least one expert for each token").shape[1]
    rows.beside("weights", weights, torch.float32).shaped(tokens, k).dense()
    planned = plans.pack(rows.device, FLOATS.index(rows.dtype), tokens, k, experts, hidden, size, rows.strides[0])

    # Grouping pays once enough pairs of a token and an expert share their expert.
    in_pieces = all(count % 8 == 0 for count in (hidden, size, rows.strides[0]))
    if in_pieces and experts <= MAX_GROUPED_EXPERTS and library.suits_hopper(rows.device, rows.dtype):
        return planned, "hopper" if 3 * tokens * k > 2 * experts else "direct"
    has_blas = library.IS_FOR_GPU or rows.dtype != torch.float16  # on a CPU that product is slow, or missing
    return planned, "blas" if has_blas and tokens * k > 2 * experts else "direct"


def routed_experts(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> None:
    """`apply`, into a tensor that exists."""
    record.note("routed_experts")
    (packed, device), method = plan(layout(out), layout(x), layout(gate_up), layout(down), layout(weights), layout(ids))
    stream, pairs, error = executor(device), ids.numel(), None
    inputs = x.data_ptr(), gate_up.data_ptr(), down.data_ptr()
    if method == "hopper":
        inner, results = x.new_empty((pairs, down.shape[2])), x.new_empty((pairs, x.shape[1]))
        work = ids.new_empty(4 * pairs + 1)
        grouped = library.hopper_entry("grouped_experts", 9)
        error = grouped(packed, results.data_ptr(), inner.data_ptr(), work.data_ptr(), *inputs, ids.data_ptr(), stream)
        error = error or _sum(packed, out.data_ptr(), results.data_ptr(), weights.data_ptr(), None, stream)
    elif method == "blas" and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):  # it waits for the GPU
        results, places = blas_experts.results_of_pairs(x, gate_up, down, ids)
        error = _sum(packed, out.data_ptr(), results.data_ptr(), weights.data_ptr(), places.data_ptr(), stream)
    else:
        inner = x.new_empty((pairs, down.shape[2]))
        error = direct_kernel(
            packed, out.data_ptr(), inner.data_ptr(), *inputs, weights.data_ptr(), ids.data_ptr(), stream
        )
    if error:
        raise failure("routed_experts", error)
