"""The bytes that each token adds to an answer."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import numpy as np

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A byte-level tokenizer writes the other bytes, in their order, as the characters from U+0100 on.
_MOVED = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100))
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """`ids` has the longest token first, and `columns[n]` byte n of all tokens that have one, in the same order."""

    def __init__(self, data: bytes, sizes: bytes) -> None:
        """`data` is the bytes of all tokens by their ids, and `sizes` their lengths in 32 bits each."""
        self._data, self._sizes = data, sizes
        lengths = np.frombuffer(sizes, np.int32)
        self._bounds = np.concatenate([[0], np.cumsum(lengths)])
        self.ids = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        starts, lengths, flat = self._bounds[self.ids], lengths[self.ids], np.frombuffer(data, np.uint8)
        self.columns = [flat[starts[lengths > place] + place] for place in range(lengths[0])]

    def spell(self, token: int) -> bytes:
        known = 0 <= token < len(self._bounds) - 1
        return self._data[self._bounds[token] : self._bounds[token + 1]] if known else b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._data, self._sizes)


@functools.lru_cache(maxsize=4)
def _unpickled(data: bytes, sizes: bytes) -> Vocabulary:
    return Vocabulary(data, sizes)


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Special tokens are left out, since they are no part of the text."""
    spell = _speller(tokenizer)
    added = tokenizer.added_tokens_decoder
    spellings = {token: spell(piece) for piece, token in tokenizer.get_vocab().items() if token not in added}
    spellings.update({token: piece.content.encode() for token, piece in added.items() if not piece.special})
    special = set(tokenizer.all_special_ids)
    ordered = [b"" if token in special else spellings.get(token, b"") for token in range(max(spellings) + 1)]
    return Vocabulary(b"".join(ordered), np.array(list(map(len, ordered)), np.int32).tobytes())


def _speller(tokenizer: Any) -> Callable[[str], bytes]:
    if getattr(tokenizer, "added_tokens_decoder", None) is not None:
        if tokenizer.convert_tokens_to_string(["a", "\u0120b"]) == "a b":
            return _byte_level
        if tokenizer.convert_tokens_to_string(["a", "\u2581b"]) == "a b":
            return _sentence_piece
    raise ValueError(
        "This server cannot hold an answer to a form: its tokenizer is neither a byte-level nor a SentencePiece one "
        "of transformers. Send the request without a schema, a pattern or a forced tool."
    )


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_MOVED).encode("latin-1")
    except UnicodeEncodeError:  # the tokenizer takes a piece with other characters as it is
        return piece.encode()


def _sentence_piece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()
