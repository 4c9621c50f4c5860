"""The whole model as one of hot_path's programs, for a step that only decodes a few sequences."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.hot_path.decoding import Program


class Few(Program):  # type: ignore[misc]
    """For one number of tokens. What changes from step to step is copied into its tensors, or kept in its fields."""

    def __init__(self, embeddings: Tensor, positions: Tensor) -> None:
        super().__init__(embeddings.clone())
        self.residual, self.positions = embeddings.clone(), positions.clone()
        self.metadata: Any = None

    def sum_ranks(self) -> None:
        if get_tensor_model_parallel_world_size() > 1:
            self.call(lambda: self.x.copy_(all_reduce(self.x)))  # which copies nothing if the sum was made in place

    def decode(self, embeddings: Tensor, positions: Tensor, metadata: Any) -> Tensor:
        """The result lasts until the next call."""
        self.x.zero_()
        self.residual.copy_(embeddings)
        self.positions.copy_(positions)
        self.metadata = metadata
        self()
        return self.x  # type: ignore[no-any-return]
