"""Lets a model have any head size that hot_path's kernels take, where they write and read the KV cache."""

from __future__ import annotations

from typing import Any

from vllm import _custom_ops

_CACHE_OPS = {"reshape_and_cache", "paged_attention_v1", "paged_attention_v2"}


def bind_head_sizes(paged_attention: Any) -> None:
    if _CACHE_OPS.issubset(getattr(_custom_ops, "HOT_PATH_RECORD", {}).get("ops", ())):
        from vllm.hot_path.plans import MAX_HEAD_SIZE

        paged_attention.get_supported_head_sizes = staticmethod(lambda: list(range(8, MAX_HEAD_SIZE + 1, 8)))
