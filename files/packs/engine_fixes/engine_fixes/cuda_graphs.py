"""Keeps sequences that are too long for the captured CUDA graphs out of them."""

from __future__ import annotations

import functools
from typing import Any


def bind_graph_choice(builder: Any) -> None:
    """Gives `ModelInputForGPUBuilder`'s choice the longest decode, where vLLM passes the encoder's length for it."""
    pad_size = builder._get_cuda_graph_pad_size

    @functools.wraps(pad_size)
    def pad_size_by_decodes(self: Any, num_seqs: int, max_decode_seq_len: int, max_encoder_seq_len: int = 0) -> int:
        decodes = (length for data in self.inter_data_list if not data.is_prompt for length in data.seq_lens)
        return int(pad_size(self, num_seqs, max([max_decode_seq_len, *decodes]), max_encoder_seq_len))

    builder._get_cuda_graph_pad_size = pad_size_by_decodes
