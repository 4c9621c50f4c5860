"""The arguments of vLLM's `paged_attention_v2`, and the checks that the PyTorch and Triton backends share."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

PARTITION = 512
MAX_HEAD_SIZE = 256


def _need(condition: bool, found: str, expected: str) -> None:
    if not condition:
        raise ValueError(f"paged_attention_v2: {found}; expected {expected}. Remove the pack to serve this model.")


class Call(NamedTuple):
    out: Tensor
    exp_sum: Tensor
    max_logits: Tensor
    tmp_out: Tensor
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    num_kv_heads: int | Tensor  # the CoreX fork passes each query head's KV head
    scale: float
    block_tables: Tensor
    seq_lens: Tensor
    block_size: int
    max_seq_len: int
    alibi_slopes: Tensor | None
    kv_cache_dtype: str = "auto"
    k_scale: float = 1.0
    v_scale: float = 1.0
    tp_rank: int = 0
    blocksparse_local_blocks: int = 0
    blocksparse_vert_stride: int | None = 0
    blocksparse_block_size: int = 64
    blocksparse_head_sliding_step: int = 0

    def refuse_extensions(self) -> None:
        cache = self.kv_cache_dtype, self.k_scale, self.v_scale
        _need(cache == ("auto", 1.0, 1.0), f"kv_cache_dtype and its scales are {cache}", "'auto' with the scales 1.0")
        stride = self.blocksparse_vert_stride or 0
        _need(stride <= 1, f"blocksparse_vert_stride is {stride}", "dense attention")

    def validate(self) -> None:
        self.refuse_extensions()
        for name, rank in ("query", 3), ("value_cache", 4), ("exp_sum", 3), ("block_tables", 2):
            found = getattr(self, name).dim()
            _need(found == rank, f"{name} has {found} dimensions", str(rank))
        (seqs, heads, head_size), dtype = self.query.shape, self.query.dtype
        (blocks, kv_heads), partitions = self.value_cache.shape[:2], self.exp_sum.shape[2]
        x = 16 // self.query.element_size()
        _need(dtype in (torch.float32, torch.float16, torch.bfloat16), f"query is {dtype}", "a float of 16 or 32 bits")
        fits = head_size <= MAX_HEAD_SIZE and head_size % 8 == 0
        _need(fits, f"the head size is {head_size}", f"a multiple of 8 up to {MAX_HEAD_SIZE}")
        _need(kv_heads > 0 and heads % kv_heads == 0, f"query has {heads} heads", f"a multiple of {kv_heads}")
        fits = self.block_size > 0 and PARTITION % self.block_size == 0
        _need(fits, f"block_size is {self.block_size}", f"a divisor of {PARTITION}")
        fits = max(1, self.max_seq_len) <= partitions * PARTITION
        _need(fits, f"exp_sum has {partitions} partitions", f"one for every {PARTITION} of {self.max_seq_len} tokens")

        # Each tensor's shape and dtype, and the dimension from which on it is contiguous.
        expected = {
            "query": ((seqs, heads, head_size), dtype, 2),
            "out": ((seqs, heads, head_size), dtype, 2),
            "exp_sum": ((seqs, heads, partitions), torch.float32, 0),
            "max_logits": ((seqs, heads, partitions), torch.float32, 0),
            "tmp_out": ((seqs, heads, partitions, head_size), dtype, 0),
            "key_cache": ((blocks, kv_heads, head_size // x, self.block_size, x), dtype, 1),
            "value_cache": ((blocks, kv_heads, head_size, self.block_size), dtype, 1),
            "block_tables": ((seqs, self.block_tables.shape[1]), torch.int32, 1),
            "seq_lens": ((seqs,), torch.int32, 0),
            "alibi_slopes": ((heads,), torch.float32, 0),
        }
        for name, (shape, kind, dense) in expected.items():
            tensor = getattr(self, name)
            if tensor is not None and not _matches(tensor, shape, kind, self.query.device, dense):
                found = f"{name} is {tensor.dtype} {list(tensor.shape)}, strides {tensor.stride()}, on {tensor.device}"
                _need(False, found, f"{kind} {list(shape)} on {self.query.device}, contiguous from dimension {dense}")
        self._validate_heads(heads, kv_heads)

    def _validate_heads(self, heads: int, kv_heads: int) -> None:
        given = self.num_kv_heads
        if not isinstance(given, Tensor):
            _need(given == kv_heads, f"num_kv_heads is {given}", f"{kv_heads}, as in the cache")
        elif getattr(given, "_paged_attention_v2_heads", None) != (heads, kv_heads):
            found, grouped = given.tolist(), [head * kv_heads // heads for head in range(heads)]
            _need(found == grouped, f"the head mapping is {found}", str(grouped))
            vars(given)["_paged_attention_v2_heads"] = heads, kv_heads  # reading it waits for the GPU, so only once

    @property
    def capacity(self) -> int:
        """The longest sequence that the block tables and the scratch tensors hold."""
        return int(min(self.exp_sum.shape[2] * PARTITION, self.block_tables.shape[1] * self.block_size))


def _matches(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, dense: int) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        return False
    step = 1
    for size, stride in zip(reversed(shape[dense:]), reversed(tensor.stride())):
        if size > 1 and stride != step:
            return 0 in shape
        step *= size
    return True
