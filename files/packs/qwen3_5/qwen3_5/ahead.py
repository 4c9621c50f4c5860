"""Lets the engine schedule and launch the next step while the GPU still works out this one's tokens.

A stand-in takes each token's place. The next step gets the real ones from the GPU's memory, and the engine reads them
when it turns to this step's output, which vLLM does after launching the next.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.sampler import SamplerOutput
from vllm.sequence import CompletionSequenceGroupOutput, Logprob, SequenceOutput

_STAND_IN = 0


def needs_only_token(group: Any) -> bool:
    """Whether this is one sequence that decodes, and nothing needs its logits."""
    params = group.sampling_params
    return params.n == 1 and not (group.is_prompt or params.logits_processors or params.logprobs is not None)


class Unread:
    """One step's tokens, on their way to the host."""

    def __init__(self, sampler: Any, logits: Tensor, metadata: Any) -> None:
        self.tokens = _sample_on_device(sampler, logits, metadata)
        self._on_host, self._arrival = self.tokens.to("cpu", non_blocking=True), None
        if self.tokens.is_cuda:
            self._arrival = torch.cuda.Event()
            self._arrival.record()
        rows = [(seq_id, group.seq_data[seq_id]) for group in metadata.seq_groups for seq_id in group.seq_ids]
        self._samples = [SequenceOutput(seq_id, _STAND_IN, {_STAND_IN: Logprob(math.inf)}) for seq_id, __ in rows]
        self._places = [(data, data.get_len()) for __, data in rows]

    def output(self) -> Any:
        groups = [CompletionSequenceGroupOutput([chosen], None) for chosen in self._samples]
        return SamplerOutput(groups, deferred_sample_results_args=self)

    def read(self) -> None:
        """Waits for the tokens, and puts each where the engine has put its stand-in."""
        if not self._places:
            return
        if self._arrival is not None:
            self._arrival.synchronize()
        for token, chosen, (data, place) in zip(self._on_host.tolist(), self._samples, self._places):
            chosen.output_token = token
            chosen.logprobs[token] = chosen.logprobs.pop(_STAND_IN)
            if data.get_len() > place:  # else the sequence had ended
                data._output_token_ids[-1] = data._new_appended_tokens[-1] = data._cached_all_token_ids[-1] = token
        self._places = []


def sample(sampler: Any, logits: Tensor, metadata: Any) -> Any:
    output = sampler(logits, metadata)
    # It comes again for as long as the same sequences decode. The tensor of min_p gains a dimension with each use.
    metadata.reuse_sampling_tensors = not sampler._do_min_p
    return output


def _sample_on_device(sampler: Any, logits: Tensor, metadata: Any) -> Tensor:
    if all(_takes_the_largest(group.sampling_params) for group in metadata.seq_groups):
        return logits.argmax(-1)  # the sampler's two softmaxes would take a thirtieth of the step
    sampler.include_gpu_probs_tensor = metadata.skip_sampler_cpu_output = True
    try:
        return sample(sampler, logits, metadata).sampled_token_ids.flatten()  # type: ignore[no-any-return]
    finally:
        sampler.include_gpu_probs_tensor = metadata.skip_sampler_cpu_output = False


def _takes_the_largest(params: Any) -> bool:
    is_penalised = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return not (params.temperature or is_penalised or params.min_tokens)


def mend_block(table: Any, seq: Any, block_size: int) -> None:
    """The block manager may have been given the stand-in for the last token that it has."""
    last = table.num_full_slots - 1
    if last >= seq.get_prompt_len():
        table.blocks[last // block_size].token_ids[last % block_size] = seq.get_token_ids()[last]


def bind_engine(engine: Any) -> None:
    process = engine._process_model_outputs

    @functools.wraps(process)
    def read_and_process(self: Any, ctx: Any, request_id: str | None = None) -> None:
        for output in (output for queued in ctx.output_queue for output in queued.outputs):
            if isinstance(unread := getattr(output, "deferred_sample_results_args", None), Unread):
                unread.read()
        process(self, ctx, request_id)

    engine._process_model_outputs = read_and_process
