"""Parts of a layer for the few tokens that `projection.takes`, with as little Python for each token as can be.

Without CUDA graphs that time decides. So a part keeps its weights, makes the ops' checks once for each layout of its
input, [tokens, hidden], and keeps the tensors between its kernels. Call a part on one stream at a time. A CUDA graph
can capture it.
"""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor

from . import delta_rule, experts, ops, plans, projection, record
from .layouts import Argument, Layout, layout
from .library import DEVICE, executor, failure


def _prepare_projection(out: Tensor, x: Tensor, weight: Tensor) -> plans.Plan:
    record.note("project")
    return projection.plan(layout(out), layout(x), layout(weight))


class _InPlace:
    """A part that puts its result in the memory of its input, and returns that."""

    op: str

    def __init__(self, *tensors: Tensor) -> None:
        self._held = [tensor.detach() for tensor in tensors]  # nobody else can give these another layout or address
        self._prepared: dict[Layout, Callable[[int], bytes | None]] = {}

    def _prepare(self, x: Tensor) -> Callable[[int], bytes | None]:
        """Returns what launches the kernels for the address of such an input, and returns their error."""
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        rows = layout(x)
        if (run := self._prepared.get(rows)) is None:
            record.note(self.op)
            Argument(self.op, "x", rows).leading(DEVICE).shaped(None, None)
            run = self._prepared[rows] = self._prepare(x)
        if error := run(x.data_ptr()):
            raise failure(self.op, error)
        return x


class DeltaRule(_InPlace):
    """`delta_rule.decode` between its two projections. The rows of `project_in` start with those of qkv, z, b and a.

    Row n of the input has the slot `slots[n]`.
    """

    op = "delta_rule_decode"

    def __init__(
        self, project_in: Tensor, project_out: Tensor, weights: delta_rule.Weights, pool: delta_rule.Pool, slots: Tensor
    ) -> None:
        super().__init__(project_in, project_out, slots, *weights[:4], *pool)
        self._epsilon = weights.epsilon

    def _prepare(self, x: Tensor) -> Callable[[int], bytes | None]:
        project_in, project_out, slots, conv, a_log, dt_bias, norm, *pool = self._held
        widths = [len(conv), len(a_log) * len(norm), len(a_log), len(a_log)]
        Argument(self.op, "project_in", layout(project_in)).need(len(project_in) >= sum(widths), f"{sum(widths)} rows")
        projected, mixed, out = scratch = [x.new_empty((len(x), width)) for width in (len(project_in), *widths[:2])]
        tensors = out, *projected[:, : sum(widths)].split(widths, 1), conv, a_log, dt_bias, norm, *pool
        first, device = _prepare_projection(projected, x, project_in)
        rule, __ = delta_rule.plan(self.op, tuple(map(layout, tensors)), layout(slots[: len(x)]), None, self._epsilon)
        last, __ = _prepare_projection(x, out, project_out)
        addresses = delta_rule.pack_addresses(*map(Tensor.data_ptr, tensors), slots.data_ptr(), 0, mixed.data_ptr(), 0)
        at_projected, at_out, at_first, at_last = map(Tensor.data_ptr, (projected, out, project_in, project_out))

        def run(hidden: int, _kept: object = scratch) -> bytes | None:
            stream = executor(device)
            return (
                projection.kernel(first, at_projected, hidden, at_first, stream)
                or delta_rule.kernel(rule, addresses, stream)
                or projection.kernel(last, hidden, at_out, at_last, stream)
            )

        return run


class Mixture(_InPlace):
    """The router's projection, `experts.route` and `experts.apply`. `router` starts with a row for each expert."""

    op = "routed_experts"

    def __init__(self, router: Tensor, gate_up: Tensor, down: Tensor, k: int, shared: bool) -> None:
        super().__init__(router, gate_up, down)
        self._k, self._shared = k, shared

    def _prepare(self, x: Tensor) -> Callable[[int], bytes | None]:
        record.note("route_experts")
        router, gate_up, down = self._held
        Argument(self.op, "router", layout(router)).need(len(router) >= len(down), f"{len(down)} rows")
        logits, shared = x.new_empty((len(x), len(router))), int(self._shared)
        weights, ids = (x.new_empty((len(x), self._k + shared), dtype=dtype) for dtype in (torch.float32, torch.int32))
        first, device = _prepare_projection(logits, x, router)
        route, __ = experts.route_plan(layout(weights), layout(ids), layout(logits[:, : len(down)]), self._shared)
        apply = experts.plan(*map(layout, (x, x, gate_up, down, weights, ids)))[0].packed
        scratch = logits, weights, ids, x.new_empty((ids.numel(), down.shape[2]))
        at_logits, at_weights, at_ids, inner, at_router, *matrices = map(Tensor.data_ptr, (*scratch, *self._held))

        def run(hidden: int, _kept: object = scratch) -> bytes | None:
            stream = executor(device)
            return (
                projection.kernel(first, at_logits, hidden, at_router, stream)
                or experts.route_kernel(route, at_weights, at_ids, at_logits, shared, stream)
                or experts.direct_kernel(apply, hidden, inner, hidden, *matrices, at_weights, at_ids, stream)
            )

        return run


class AttentionInputs:
    """Projects to query, gate, key and value, and normalises and rotates (NeoX) each head of query and key.

    `widths` are those of the four results, which last until the next call.
    """

    def __init__(
        self, weight: Tensor, widths: Sequence[int], query_norm: Tensor, key_norm: Tensor, epsilon: float
    ) -> None:
        self._held = [tensor.detach() for tensor in (weight, query_norm, key_norm)]
        self._widths, self._epsilon = list(widths), epsilon
        self._prepared: dict[tuple[Layout, ...], Callable[[int, int, int], tuple[Tensor, ...]]] = {}

    @staticmethod
    def takes(x: Tensor) -> bool:
        return projection.takes(x) and record.has("rms_norm") and record.has("rotary_embedding")

    def _prepare(self, x: Tensor, positions: Layout, table: Layout) -> Callable[[int, int, int], tuple[Tensor, ...]]:
        record.note("rms_norm")
        record.note("rotary_embedding")
        weight, *scales = self._held
        projected, size = x.new_empty((len(x), len(weight))), len(scales[0])
        query, __, key, __ = results = tuple(projected.split(self._widths, 1))
        first, device = _prepare_projection(projected, x, weight)
        norms = []
        for rows, scale in zip((query, key), scales):
            heads = layout(rows.unflatten(1, (-1, size)))
            packed, __ = plans.norm("rms_norm", heads, heads, layout(scale), self._epsilon)
            norms.append((packed, rows.data_ptr(), rows.data_ptr(), scale.data_ptr()))
        rotary, __ = plans.rotary_embedding(positions, layout(query), layout(key), size, table, True)
        at_query, at_key, at_weight = map(Tensor.data_ptr, (query, key, weight))

        def run(hidden: int, at_positions: int, at_table: int) -> tuple[Tensor, ...]:
            stream = executor(device)
            if error := (
                projection.kernel(first, at_query, hidden, at_weight, stream)
                or ops.norm_kernel(*norms[0], stream)
                or ops.norm_kernel(*norms[1], stream)
                or ops.rotary_kernel(rotary, at_positions, at_query, at_key, at_table, stream)
            ):
                raise failure("project", error)
            return results

        return run

    def __call__(self, x: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor, ...]:
        """`table` is the `cos_sin_cache` of `rotary_embedding`."""
        layouts = layout(x), layout(positions), layout(table)
        if (run := self._prepared.get(layouts)) is None:
            run = self._prepared[layouts] = self._prepare(x, *layouts[1:])
        return run(x.data_ptr(), positions.data_ptr(), table.data_ptr())
