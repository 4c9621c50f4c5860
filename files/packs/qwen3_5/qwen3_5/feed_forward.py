"""The second half of a layer: one gated network in the dense model, and a mixture of them in the other."""

from __future__ import annotations

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.hot_path import experts, projection

from .config import Qwen35Config
from .few import Few
from .weights import Place, aligned, parameter, per_rank, split, under, whole


def _network_places(gate_up: Tensor, down: Tensor) -> dict[str, Place]:
    gate, up = gate_up.chunk(2)
    return {"gate_proj.weight": split(gate), "up_proj.weight": split(up), "down_proj.weight": split(down, dim=1)}


class Dense(torch.nn.Module):
    def __init__(self, hidden_size: int, size: int) -> None:
        super().__init__()
        self.gate_up = parameter(2 * per_rank(size), hidden_size)
        self.down = parameter(hidden_size, per_rank(size))

    def places(self) -> dict[str, Place]:
        return _network_places(self.gate_up, self.down)

    def forward(self, hidden: Tensor) -> Tensor:
        active = hidden.new_empty((len(hidden), self.down.shape[1]))
        ops.silu_and_mul(active, projection.linear(hidden, self.gate_up))
        return projection.linear(active, self.down)  # type: ignore[no-any-return]

    def add_to(self, few: Few) -> None:
        active, both = (few.x.new_empty((len(few.x), width)) for width in (self.down.shape[1], len(self.gate_up)))
        few.project(both, few.x, self.gate_up)
        few.call(lambda: ops.silu_and_mul(active, both))
        few.project(few.x, active, self.down)


class Mixture(torch.nn.Module):
    """A shared expert of the routed ones' size is stored after them, and runs in the same kernels."""

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__()
        self.count, self.chosen = config.num_experts, config.num_experts_per_tok
        size, shared_size = config.moe_intermediate_size, config.shared_expert_intermediate_size
        self.shared = None if shared_size == size else Dense(config.hidden_size, shared_size)
        stored = self.count + (self.shared is None)
        self.gate_up = parameter(stored, 2 * per_rank(size), config.hidden_size)
        self.down = parameter(stored, config.hidden_size, per_rank(size))
        self.router = parameter(aligned(self.count + 1), config.hidden_size)  # then the shared expert's gate

    def places(self) -> dict[str, Place]:
        shared = _network_places(self.gate_up[-1], self.down[-1]) if self.shared is None else self.shared.places()
        places = {
            "gate.weight": whole(self.router[: self.count]),
            "shared_expert_gate.weight": whole(self.router[self.count : self.count + 1]),
            **under("shared_expert", shared),
        }
        for number in range(self.count):
            places.update(under(f"experts.{number}", _network_places(self.gate_up[number], self.down[number])))
        return places

    def forward(self, hidden: Tensor) -> Tensor:
        logits = projection.linear(hidden, self.router)
        weights, ids = experts.route(logits[:, : len(self.down)], self.chosen, shared=self.shared is None)
        out: Tensor = experts.apply(hidden, self.gate_up, self.down, weights, ids)
        if self.shared is not None:
            out.addcmul_(self.shared(hidden), logits[:, self.count, None].sigmoid())
        return out

    def add_to(self, few: Few) -> None:
        if self.shared is None:
            few.mixture(self.router, self.gate_up, self.down, self.chosen, shared=True)
        else:
            few.call(lambda: few.x.copy_(self.forward(few.x)))
