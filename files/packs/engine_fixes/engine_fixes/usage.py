"""Builds the `usage` of a response, with the prompt tokens that came from the prefix cache."""

from __future__ import annotations

from typing import Iterable

from vllm.entrypoints.openai.protocol import PromptTokensDetails, UsageInfo
from vllm.outputs import RequestOutput


def total(prompt_tokens: int, completion_tokens: int, results: Iterable[RequestOutput]) -> UsageInfo:
    """`results` has one output of the engine for each prompt. Beam search gives no metrics, and counts as uncached."""
    cached = sum(result.metrics.num_cached_tokens or 0 for result in results if result.metrics is not None)
    return UsageInfo(
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=prompt_tokens + completion_tokens,
        prompt_tokens_details=PromptTokensDetails(cached_tokens=cached),
    )
