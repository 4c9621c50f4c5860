"""Keeps `prompt_logprobs`, and so `echo`, from killing the engine.

vLLM's sampler assumes that a prefill runs each token of the prompt and no other. After a cache hit it runs fewer, and
after a preemption it also runs the answer so far.
"""

from __future__ import annotations

import copy
from typing import Any


def are_pending(seq_group: Any) -> bool:
    """Whether the request still needs the logits of its prompt, so that no cached token may be skipped."""
    params = seq_group.sampling_params
    return params is not None and params.prompt_logprobs is not None and seq_group.seqs[0].get_output_len() == 0


def sampling_params(seq_group: Any) -> Any:
    """The parameters for this step. A prompt that starts again loses the log-probabilities that it had."""
    params = seq_group.sampling_params
    if params is None or params.prompt_logprobs is None or not seq_group.is_prefill():
        return params
    if not are_pending(seq_group):
        params = copy.copy(params)
        params.prompt_logprobs = None
    elif seq_group.seqs[0].data.get_num_computed_tokens() == 0:
        seq_group.prompt_logprobs = None
    return params


def finite(steps: Any) -> Any:
    """For a response. JSON has no minus infinity, so vLLM writes that of an answer's token as -9999 too."""
    for step in filter(None, steps or ()):
        for entry in step.values():
            entry.logprob = max(entry.logprob, -9999.0)
    return steps
