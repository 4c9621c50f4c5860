"""Puts hot_path's kernel, or tiled attention, behind the two prefill entry points of vLLM's XFormers backend."""

from __future__ import annotations

import contextvars
import functools
import inspect
import itertools
import os
from typing import Any, Callable, Iterable

import torch
from vllm import _custom_ops
from vllm.attention.backends.abstract import AttentionType
from vllm.logger import init_logger

from .tiled_attention import CachedKeys, FreshKeys, Scoring, attend

logger = init_logger(__name__)

OPTION = "FLEETOPS_ENGINE_FIXES_PREFILL"
CHOICES = ("auto", "hot_path", "torch", "xformers")
LARGEST_KERNEL_HEAD = 128

# vLLM does not pass the layer's scale to forward_prefix, whose Triton kernel assumes head size ** -0.5.
_layer_scale: contextvars.ContextVar[float | None] = contextvars.ContextVar("layer_scale", default=None)


def bind_cached_prefix(paged_attention: Any) -> None:
    """Replaces `PagedAttention.forward_prefix`."""
    _require_same_parameters(paged_attention.forward_prefix, forward_prefix)
    paged_attention.forward_prefix = staticmethod(forward_prefix)


def bind_backend(impl: Any, has_kernel: bool) -> None:
    """Lets `XFormersImpl` choose between its own kernel and `forward_fresh`."""
    choice = _read_choice(has_kernel)
    kernel, forward = impl._run_memory_efficient_xformers_forward, impl.forward
    _require_same_parameters(kernel, forward_fresh)

    @functools.wraps(kernel)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (kernel if _uses_xformers(choice, has_kernel, self.head_size) else forward_fresh)(self, *args, **kwargs)

    @functools.wraps(forward)
    def forward_with_scale(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _layer_scale.set(self.scale)
        try:
            return forward(self, *args, **kwargs)
        finally:
            _layer_scale.reset(token)

    impl._run_memory_efficient_xformers_forward = choose
    impl.forward = forward_with_scale


def forward_prefix(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache_dtype: str,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens_tensor: torch.Tensor,
    context_lens: torch.Tensor,
    max_query_len: int,
    alibi_slopes: torch.Tensor | None,
    sliding_window: int | None,
    k_scale: float,
    v_scale: float,
) -> torch.Tensor:
    """Prefill for a batch in which sequences have earlier tokens in the paged cache."""
    scale = _layer_scale.get()
    scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, True, sliding_window, alibi_slopes)
    out = torch.empty_like(query)
    compiled = _compiled("a cached prefix", query.shape[-1], suits=kv_cache_dtype == "auto")
    for rows, table, length in zip(_spans(query_start_loc.tolist()), block_tables, context_lens.tolist()):
        if compiled:
            prefix = key_cache, value_cache, table.int(), length
            compiled(
                out[rows], query[rows], key[rows], value[rows], scoring.scale, prefix, sliding_window, alibi_slopes
            )
        else:
            cached = CachedKeys(key_cache, value_cache, table, length, kv_cache_dtype, k_scale, v_scale)
            attend(query[rows], [cached, FreshKeys(key[rows], value[rows])], scoring, out[rows])
    return out


def forward_fresh(
    self: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_metadata: Any,
    attn_type: AttentionType = AttentionType.DECODER,
) -> torch.Tensor:
    """Prefill for a batch with nothing cached. `self` is an `XFormersImpl`."""
    causal = attn_type == AttentionType.DECODER
    if attn_type == AttentionType.ENCODER:
        query_starts = [0, *itertools.accumulate(attn_metadata.encoder_seq_lens)]
    elif attn_metadata.query_start_loc is None:
        query_starts = [0, *itertools.accumulate(attn_metadata.seq_lens)]
    else:
        query_starts = attn_metadata.query_start_loc.tolist()
    key_starts = query_starts if causal else [0, *itertools.accumulate(attn_metadata.encoder_seq_lens)]
    scoring = Scoring(self.scale, causal, self.sliding_window if causal else None, self.alibi_slopes)
    out = torch.empty_like(query)
    compiled = _compiled("a new prompt" if causal else "an encoder", self.head_size, suits=causal)
    for rows, columns in zip(_spans(query_starts), _spans(key_starts)):
        if compiled:
            compiled(
                out[rows], query[rows], key[rows], value[rows], self.scale, None, scoring.window, self.alibi_slopes
            )
        else:
            attend(query[rows], [FreshKeys(key[columns], value[columns])], scoring, out[rows])
    return out


def _compiled(case: str, head_size: int, suits: bool) -> Callable[..., None] | None:
    """hot_path's kernel, where that pack has bound it. It takes neither an FP8 cache nor an encoder."""
    wanted = suits and os.environ.get(OPTION) != "torch"
    kernel = getattr(_custom_ops, "prefill_attention", None) if wanted else None
    _log_once(head_size, case, "hot_path" if kernel else "torch")
    return kernel


@functools.lru_cache(maxsize=None)
def _log_once(head_size: int, case: str, implementation: str) -> None:
    logger.info("Prefill attention for head size %d and %s: %s", head_size, case, implementation)


def _spans(starts: list[int]) -> Iterable[slice]:
    return map(slice, starts, starts[1:])


def _read_choice(has_kernel: bool) -> str:
    choice = os.environ.get(OPTION, "auto")
    if choice not in CHOICES:
        raise ValueError(f"{OPTION} is {choice!r}; expected one of {', '.join(CHOICES)}. Correct it in vllm_env.")
    if choice == "hot_path" and not hasattr(_custom_ops, "prefill_attention"):
        raise ValueError(
            f"{OPTION} is 'hot_path', but that pack has not bound prefill_attention. "
            "Add it to vllm_packs and that op to FLEETOPS_HOT_PATH_OPS, or set auto in vllm_env."
        )
    if choice == "xformers" and not has_kernel:
        raise ValueError(f"{OPTION} is 'xformers', which is not installed. Install it, or set auto in vllm_env.")
    return choice


def _uses_xformers(choice: str, has_kernel: bool, head_size: int) -> bool:
    uses_xformers = choice == "xformers" or (choice == "auto" and has_kernel and head_size <= LARGEST_KERNEL_HEAD)
    if uses_xformers:
        _log_once(head_size, "a new prompt", "xformers")
    return uses_xformers


def _require_same_parameters(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """A fork that passes other arguments must fail on import, which rehearsal sees, and not on a request."""
    found, expected = (list(inspect.signature(function).parameters) for function in (original, replacement))
    if found != expected:
        raise ImportError(
            f"{original.__qualname__} takes {found}; engine_fixes expects {expected}, as in vLLM 0.6.3. "
            "Remove engine_fixes from vllm_packs for this vLLM."
        )
