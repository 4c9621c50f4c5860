"""Advances the model's last input by one token, while the same sequences go on decoding.

vLLM makes each step's input anew, from a dozen new tensors and every block of every sequence, and the GPU waits.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.utils import is_pin_memory_available


class Continuing:
    """Stands in for a GPU model runner's `prepare_model_input`, which still makes the input of any other batch."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._prepare = runner, runner.prepare_model_input
        self._input: Any = None
        self._seq_ids: list[int] = []  # the rows of that input, if all of them decode
        self._tables: list[list[int]] = []  # what those rows hold

    def __call__(self, batch: list[Any], virtual_engine: int = 0, finished_requests_ids: Any = None) -> Any:
        only_decodes = not any(entry.is_prompt for entry in batch)
        decoding = batch if only_decodes else []
        seq_ids = [seq_id for entry in decoding for seq_id in entry.seq_data]
        tables = [entry.block_tables[seq_id] for entry in decoding for seq_id in entry.seq_data]
        sequences = [data for entry in decoding for data in entry.seq_data.values()]
        if seq_ids and seq_ids == self._seq_ids and not finished_requests_ids and self._has_room(sequences):
            self._advance(sequences, tables)
        else:
            if self._runner.model.unread:
                self._runner.model.unread.read()
            self._input = self._prepare(batch, virtual_engine, finished_requests_ids)
            self._seq_ids, self._tables = seq_ids, list(map(list, tables))
        return self._input

    def _has_room(self, sequences: list[Any]) -> bool:
        attention = self._input.attn_metadata
        room = attention.block_tables.shape[1] * self._runner.block_size
        if attention.use_cuda_graph:
            room = min(room, self._runner.max_seq_len_to_capture)
        return all(data.get_len() <= room for data in sequences)

    def _advance(self, sequences: list[Any], tables: list[list[int]]) -> None:
        model_input, attention, block_size = self._input, self._input.attn_metadata, self._runner.block_size
        lengths = [data.get_len() for data in sequences]
        positions = [length - 1 for length in lengths]
        slots = [table[at // block_size] * block_size + at % block_size for table, at in zip(tables, positions)]
        if unread := self._runner.model.unread:
            model_input.input_tokens[: len(sequences)].copy_(unread.tokens)
        else:
            _write(model_input.input_tokens, [data.get_last_token_id() for data in sequences])
        _write(model_input.input_positions, positions)
        _write(attention.slot_mapping, slots)
        _write(attention.seq_lens_tensor, lengths)
        for row, (table, held) in enumerate(zip(tables, self._tables)):
            if table != held:
                kept = max(0, len(held) - 1) if table[: len(held) - 1] == held[:-1] else 0
                _write(attention.block_tables[row, kept:], table[kept:])
                held[kept:] = table[kept:]
        attention.seq_lens[: len(lengths)] = lengths
        attention.max_decode_seq_len = attention.decode_metadata.max_decode_seq_len = max(lengths)


def _write(target: torch.Tensor, values: list[int]) -> None:
    """What follows the values stays, as a graph's padding must."""
    source = torch.tensor(values, dtype=target.dtype, pin_memory=is_pin_memory_available())  # else it may wait
    target[: len(values)].copy_(source, non_blocking=True)
