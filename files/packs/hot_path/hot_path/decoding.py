"""A model's step for the few tokens that `projection.takes`, with as little Python for each token as can be.

Without CUDA graphs that time decides. So the ops' checks are made once, and what is left is a list of launches,
which the library goes through.
"""

from __future__ import annotations

import ctypes
import struct
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from . import delta_rule, experts, ops, plans, projection, record
from .layouts import Argument, layout
from .library import DEVICE, Entry, entry, executor, failure

_OPS = ("project", "rms_norm", "fused_add_rms_norm", "rotary_embedding")

_LAUNCH = struct.Struct("10P")  # as in csrc/abi.h
_launch_all = entry("launch_all", 4)


class _Launches:
    """Consecutive kernels, which Python starts with one call."""

    def __init__(self) -> None:
        self._ops: list[str] = []
        self._packed, self._at = b"", (ctypes.c_size_t * 1)()
        self._held: list[int | bytes] = []

    def add(self, op: str, kernel: Any, arguments: list[Any]) -> None:
        self._ops.append(op)
        self._held += arguments
        address, *words = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (kernel, *arguments))
        self._packed += _LAUNCH.pack(address, len(words), *words, *[0] * (8 - len(words)))

    def __call__(self, stream: int) -> None:
        if error := _launch_all(self._packed, len(self._ops), self._at, stream):
            raise failure(self._ops[self._at[0]], error)


class Program:
    """Each method adds a part, which works on `x`, [tokens, hidden], when the program is called.

    Call it on one stream at a time. A CUDA graph can capture it.
    """

    def __init__(self, x: Tensor) -> None:
        Argument("project", "x", layout(x)).leading(DEVICE).shaped(None, None)
        self.x = x
        self._parts: list[Callable[[int], object]] = []
        self._held: list[Tensor] = []

    @staticmethod
    def takes(tokens: int) -> bool:
        """Whether these are few enough, and FLEETOPS_HOT_PATH_OPS has the kernels."""
        return tokens <= projection.MAX_TOKENS and all(map(record.has, _OPS))

    def __call__(self) -> None:
        stream = executor(self.x.device.index or 0)
        for part in self._parts:
            part(stream)

    def call(self, function: Callable[[], object]) -> None:
        """For what changes from step to step, or has no kernel."""
        self._parts.append(lambda _stream: function())

    def project(self, out: Tensor, rows: Tensor, weight: Tensor) -> None:
        plan = projection.plan(layout(out), layout(rows), layout(weight))
        self._add("project", projection.kernel, plan.packed, out, rows, weight)

    def add_and_normalise(self, residual: Tensor, scale: Tensor, epsilon: float) -> None:
        """As `fused_add_rms_norm`."""
        plan = plans.norm("fused_add_rms_norm", layout(self.x), layout(residual), layout(scale), epsilon)
        self._add("fused_add_rms_norm", ops.added_norm_kernel, plan.packed, self.x, residual, scale)

    def delta_rule(
        self, project_in: Tensor, project_out: Tensor, weights: delta_rule.Weights, pool: delta_rule.Pool, slots: Tensor
    ) -> None:
        """`delta_rule.decode` between its projections. The rows of `project_in` start with those of qkv, z, b and a.

        Row n of `x` has the slot `slots[n]`.
        """
        op, heads = "delta_rule_decode", len(weights.a_log)
        widths = [len(weights.conv), heads * len(weights.norm), heads, heads]
        Argument(op, "project_in", layout(project_in)).need(len(project_in) >= sum(widths), f"{sum(widths)} rows")
        projected, mixed, out = map(self._rows, (len(project_in), *widths[:2]))
        tensors = out, *projected[:, : sum(widths)].split(widths, 1), *weights[:4], *pool
        plan, __ = delta_rule.plan(op, tuple(map(layout, tensors)), layout(slots[: len(self.x)]), None, weights.epsilon)
        addresses = delta_rule.pack_addresses(*map(self._hold, tensors), self._hold(slots), 0, self._hold(mixed), 0)
        self.project(projected, self.x, project_in)
        self._add(op, delta_rule.kernel, plan, addresses)
        self.project(self.x, out, project_out)

    def mixture(self, router: Tensor, gate_up: Tensor, down: Tensor, k: int, shared: bool) -> None:
        """The router's projection, `experts.route` and `experts.apply`. `router` starts with a row for each expert."""
        x = self.x
        Argument("routed_experts", "router", layout(router)).need(len(router) >= len(down), f"{len(down)} rows")
        logits = self._rows(len(router))
        weights, ids = self._rows(k + shared, torch.float32), self._rows(k + shared, torch.int32)
        route = experts.route_plan(layout(weights), layout(ids), layout(logits[:, : len(down)]), shared)
        apply, __ = experts.plan(*map(layout, (x, x, gate_up, down, weights, ids)))
        inner = x.new_empty((ids.numel(), down.shape[2]))
        self.project(logits, x, router)
        self._add("route_experts", experts.route_kernel, route.packed, weights, ids, logits, int(shared))
        self._add("routed_experts", experts.direct_kernel, apply.packed, x, inner, x, gate_up, down, weights, ids)

    def attention_inputs(
        self,
        weight: Tensor,
        widths: Sequence[int],
        scales: Sequence[Tensor],
        epsilon: float,
        positions: Tensor,
        table: Tensor,
    ) -> Sequence[Tensor]:
        """Returns the tensors that will hold query, gate, key and value, which have these `widths`.

        Each head of query and key is normalised with its one of `scales`, and rotated as by `rotary_embedding` (NeoX).
        """
        projected, size = self._rows(len(weight)), len(scales[0])
        query, __, key, __ = results = projected.split(list(widths), 1)
        self.project(projected, self.x, weight)
        for rows, scale in zip((query, key), scales):
            heads = layout(rows.unflatten(1, (-1, size)))
            plan = plans.norm("rms_norm", heads, heads, layout(scale), epsilon)
            self._add("rms_norm", ops.norm_kernel, plan.packed, rows, rows, scale)
        plan = plans.rotary_embedding(layout(positions), layout(query), layout(key), size, layout(table), True)
        self._add("rotary_embedding", ops.rotary_kernel, plan.packed, positions, query, key, table)
        return results  # type: ignore[no-any-return]

    def _rows(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.x.new_empty((len(self.x), width), dtype=dtype)

    def _hold(self, tensor: Tensor) -> int:
        self._held.append(tensor.detach())  # nobody else can give this another layout or address
        return tensor.data_ptr()

    def _add(self, op: str, kernel: Entry, *arguments: Any) -> None:
        record.note(op)
        launches = self._parts[-1] if self._parts else None
        if not isinstance(launches, _Launches):
            self._parts.append(launches := _Launches())
        launches.add(op, kernel, [self._hold(each) if isinstance(each, Tensor) else each for each in arguments])
