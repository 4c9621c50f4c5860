"""The vision tower, in ordinary tensor ops: a vendor's fused attention may lack its head size.

The ranks share the heads and the feed-forward width, evenly or not. Patches are worked on in slabs, so that memory
grows only by a few rows for each. Their running sum is in float32, since it can outgrow float16.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

from .steps import Picture
from .vision_config import Vision
from .weights import Place, parameter, under, whole

SLAB = 4096  # patches
SCORES = 2**26  # attention scores in memory at once

_tanh_gelu = functools.partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{"gelu_pytorch_tanh": _tanh_gelu, "gelu_new": _tanh_gelu, "gelu": functional.gelu},
    **{"silu": functional.silu, "swish": functional.silu, "relu": functional.relu},
}


def _own(count: int) -> slice:
    rank, ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
    return slice(count * rank // ranks, count * (rank + 1) // ranks)


def _slabs(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


class Linear(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(outputs, inputs), parameter(outputs)

    def places(self, pick: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> dict[str, Place]:
        return {"weight": Place(self.weight, pick), "bias": Place(self.bias, pick)}

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows.to(self.weight.dtype), self.weight, self.bias)


class Summed(torch.nn.Module):
    """A linear layer of whose inputs each rank has some."""

    def __init__(self, inputs: slice, outputs: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.weight, self.bias = parameter(outputs, inputs.stop - inputs.start), parameter(outputs)

    def places(self) -> dict[str, Place]:
        return {"weight": Place(self.weight, lambda tensor: tensor[:, self.inputs]), "bias": whole(self.bias)}

    def forward(self, rows: Tensor) -> Any:
        return all_reduce(functional.linear(rows, self.weight)) + self.bias


class LayerNorm(torch.nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(size, dtype=torch.float32), parameter(size, dtype=torch.float32)

    def places(self) -> dict[str, Place]:
        return {"weight": whole(self.weight), "bias": whole(self.bias)}

    def forward(self, rows: Tensor) -> Tensor:
        return functional.layer_norm(rows, self.weight.shape, self.weight, self.bias, 1e-6)


class Block(torch.nn.Module):
    def __init__(self, vision: Vision) -> None:
        super().__init__()
        hidden, size = vision.hidden_size, vision.hidden_size // vision.heads
        heads, self.inner = _own(vision.heads), _own(vision.intermediate_size)
        self.heads, self.head_size = heads.stop - heads.start, size
        self.attention_norm, self.network_norm = LayerNorm(hidden), LayerNorm(hidden)
        self.project_in = Linear(hidden, 3 * self.heads * size)
        self.project_out = Summed(slice(heads.start * size, heads.stop * size), hidden)
        self.up, self.down = Linear(hidden, self.inner.stop - self.inner.start), Summed(self.inner, hidden)
        self.activation = _ACTIVATIONS[vision.activation]

    def places(self) -> dict[str, Place]:
        def own_heads(tensor: Tensor) -> Tensor:
            return tensor.reshape(3, len(tensor) // 3, -1)[:, self.project_out.inputs]

        return {
            **under("norm1", self.attention_norm.places()),
            **under("attn.qkv", self.project_in.places(own_heads)),
            **under("attn.proj", self.project_out.places()),
            **under("norm2", self.network_norm.places()),
            **under("mlp.linear_fc1", self.up.places(lambda tensor: tensor[self.inner])),
            **under("mlp.linear_fc2", self.down.places()),
        }

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Adds to `hidden` in place."""
        attended = self._attend(*self._project(hidden, cos, sin))
        for slab in _slabs(len(hidden), SLAB):
            rows = hidden[slab]
            rows += self.project_out(attended[:, slab].transpose(0, 1).flatten(1))
            rows += self.down(self.activation(self.up(self.network_norm(rows))))

    def _project(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Queries, keys and values, each by head and patch."""
        projected = self.project_in.weight.new_empty((3, self.heads, len(hidden), self.head_size))
        for slab in _slabs(len(hidden), SLAB):
            rows = self.project_in(self.attention_norm(hidden[slab]))
            rows = rows.view(len(rows), 3, self.heads, self.head_size).permute(1, 2, 0, 3)
            x, y = rows[:2].float().chunk(2, dim=-1)
            query, key = torch.cat((x * cos[slab] - y * sin[slab], y * cos[slab] + x * sin[slab]), dim=-1)
            projected[0, :, slab] = query * self.head_size**-0.5
            projected[1, :, slab] = key
            projected[2, :, slab] = rows[2]
        return projected

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each patch sees all others. The result takes the memory of the queries."""
        patches = queries.shape[1]
        for heads in _slabs(self.heads, max(1, SCORES // patches**2)):
            for tile in _slabs(patches, max(1, SCORES // patches)):
                weights = (queries[heads, tile] @ keys[heads].transpose(1, 2)).softmax(-1)
                queries[heads, tile] = weights @ values[heads]
        return queries


class Tower(torch.nn.Module):
    def __init__(self, vision: Vision, out_size: int) -> None:
        super().__init__()
        self.vision = vision
        hidden, merged = vision.hidden_size, vision.hidden_size * vision.merge**2
        self.embedding = Linear(3 * vision.patch**2, hidden)
        self.learned = parameter(vision.learned_side**2, hidden, dtype=torch.float32)
        self.blocks = torch.nn.ModuleList(Block(vision) for __ in range(vision.depth))
        self.norm, self.up, self.down = LayerNorm(hidden), Linear(merged, merged), Linear(merged, out_size)

    def places(self) -> dict[str, Place]:
        places = {
            # All frames of a still picture are the same, so their weights are added up once.
            "patch_embed.proj.weight": Place(self.embedding.weight, lambda tensor: tensor.float().sum(2)),
            "patch_embed.proj.bias": whole(self.embedding.bias),
            "pos_embed.weight": whole(self.learned),
            **under("merger.norm", self.norm.places()),
            **under("merger.linear_fc1", self.up.places()),
            **under("merger.linear_fc2", self.down.places()),
        }
        block: Any
        for index, block in enumerate(self.blocks):
            places.update(under(f"blocks.{index}", block.places()))
        return places

    def forward(self, picture: Picture, depth: int | None = None) -> Tensor:
        """An embedding for each of the picture's tokens, row by row."""
        merge = self.vision.merge
        cells = self._cells(picture)
        hidden = self._embed(picture, cells)
        quarter = self.vision.hidden_size // self.vision.heads // 4
        frequencies = self.vision.rope_theta ** -(torch.arange(quarter, device=cells.device).float() / quarter)
        angles = (cells[:, :, None] * frequencies).flatten(1)
        cos, sin = angles.cos(), angles.sin()
        for block in list(self.blocks)[:depth]:
            block(hidden, cos, sin)
        tokens = hidden.unflatten(0, (-1, merge**2)).split(SLAB // merge**2)
        return torch.cat([self.down(functional.gelu(self.up(self.norm(slab).flatten(1)))) for slab in tokens])

    def rehearse(self, tokens: int) -> None:
        """Takes as much memory as a picture of so many tokens. Each block takes the same."""
        self(Picture(1, tokens, b"", bytes(3 * tokens * self.vision.token_side**2)), depth=1)

    def _cells(self, picture: Picture) -> Tensor:
        """The row and column of each patch. The patches of a token come together."""
        merge = self.vision.merge
        rows, columns = (torch.arange(count * merge) for count in (picture.rows, picture.columns))
        cells = torch.cartesian_prod(rows, columns).view(picture.rows, merge, picture.columns, merge, 2)
        return cells.transpose(1, 2).reshape(-1, 2).to(self.learned)

    def _embed(self, picture: Picture, cells: Tensor) -> Tensor:
        vision, merge, patch = self.vision, self.vision.merge, self.vision.patch
        pixels = torch.frombuffer(bytearray(picture.pixels), dtype=torch.uint8)
        pixels = pixels.view(picture.rows, merge, patch, picture.columns, merge, patch, 3)
        patches = pixels.to(cells.device).permute(0, 3, 1, 4, 6, 2, 5).reshape(len(cells), 3, patch**2)
        gains, offsets = (cells.new_tensor(values)[:, None] for values in (vision.gains, vision.offsets))
        # The learned square is stretched from corner to corner, and a patch lies between four of its points.
        spans = cells.new_tensor([max(1, count * merge - 1) for count in (picture.rows, picture.columns)])
        stretched = cells * (vision.learned_side - 1) / spans
        points = torch.arange(vision.learned_side, device=cells.device)
        hidden = cells.new_empty((len(cells), vision.hidden_size))
        for slab in _slabs(len(cells), SLAB):
            nearness = (1 - (stretched[slab, :, None] - points).abs()).clamp(min=0)
            hidden[slab] = (nearness[:, 0, :, None] * nearness[:, 1, None, :]).flatten(1) @ self.learned
            hidden[slab] += self.embedding((patches[slab] * gains + offsets).flatten(1))
        return hidden
