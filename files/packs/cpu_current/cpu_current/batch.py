"""The bookkeeping of one step. `rows` gives each request's row in the runner's tables, and `starts` its first token."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor


def _requests(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = starts.tolist()
    return zip(rows.tolist(), bounds, bounds[1:])


def gather_tables(tables: Tensor, output: Tensor, rows: Tensor, used: Tensor, padded: int) -> None:
    for place, (row, count) in enumerate(zip(rows.tolist(), used[rows].tolist())):
        output[place, :count] = tables[row, :count]
    output[len(rows) : padded] = 0


def _slots(table: Tensor, positions: Tensor, block_size: int) -> Tensor:
    return table[positions // block_size].long() * block_size + positions % block_size


def map_slots(
    tables: Tensor, slots: Tensor, rows: Tensor, starts: Tensor, positions: Tensor, size: int, enabled: bool, pad: int
) -> None:
    slots.fill_(pad)
    for row, begin, end in _requests(rows, starts):
        if enabled and row >= 0:
            slots[begin:end] = _slots(tables[row], positions[begin:end], size)


def map_encoder_slots(starts: Tensor, positions: Tensor, tables: Tensor, slots: Tensor, size: int) -> None:
    for row, begin, end in _requests(torch.arange(len(tables)), starts):
        slots[begin:end] = _slots(tables[row], positions[begin:end], size)


def take_prompts(
    inputs: Tensor, upcoming: Tensor, rows: Tensor, starts: Tensor, tokens: Tensor, prompts: Tensor, computed: Tensor
) -> None:
    for row, begin, end in _requests(rows, starts):
        done, length = int(computed[row]), int(prompts[row])
        if done < length:
            reached = done + end - begin
            inputs[begin:end] = tokens[row, done:reached]
            ahead = tokens[row, reached:length][: len(upcoming)]
            upcoming[:, row] = 0
            upcoming[: len(ahead), row] = ahead


def scored_tokens(count: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor) -> Tensor:
    """For each token of the step, the one that follows it."""
    following = torch.zeros(count, dtype=torch.int64)
    for row, begin, end in _requests(rows, starts):
        known = tokens[row, int(computed[row]) + 1 :][: end - begin]
        following[begin : begin + len(known)] = known
    return following


def place(rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor) -> None:
    lengths.zero_()
    lengths[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()
    for row, begin, end in _requests(rows, starts):
        positions[begin:end] = torch.arange(end - begin) + computed[row]


def take_generated(
    inputs: Tensor,
    rows: Tensor,
    latest: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompts: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logits: int,
    new: int,
) -> Tensor:
    """Fills in the inputs of the requests that decode. Returns the tokens whose logits are wanted."""
    wanted = torch.empty(logits, dtype=torch.int64)
    for (row, first, last), end, length in zip(_requests(rows, logit_starts), starts[1:].tolist(), lengths.tolist()):
        count, generated = last - first, length - int(prompts[row])
        wanted[first:last] = torch.arange(end - count, end)
        if new and generated >= count:
            inputs[end - count] = latest[row].item()
        if generated > 0 and count > new:
            inputs[end - count + new : end] = drafts[row, : count - new]
    return wanted


def record_step(
    rows: Tensor,
    computed: Tensor,
    latest: Tensor,
    tallies: Tensor | None,
    sampled: Tensor,
    accepted: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        computed[row] += (0 if starts is None else starts[index + 1] - starts[index]) - rejected[index]
        for token in sampled[index, : int(accepted[index])].tolist():
            tokens[row, int(totals[row])] = latest[row] = token
            totals[row] += 1
            if tallies is not None:
                tallies[row, token] += 1


OPS = {
    "gather_block_table_cpu": gather_tables,
    "compute_slot_mapping_cpu": map_slots,
    "compute_slot_mapping_kernel_impl": map_encoder_slots,
    "prepare_prefill_inputs_cpu": take_prompts,
    "get_prompt_logprobs_token_ids_cpu": scored_tokens,
    "prepare_pos_seq_lens_cpu": place,
    "combine_sampled_and_draft_tokens_cpu": take_generated,
    "post_update_cpu": record_step,
}
