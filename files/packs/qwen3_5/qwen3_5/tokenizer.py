"""Loads a tokenizer that transformers 5 has saved, as it has for most fine-tunes of this model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast


class TokenizersBackend(PreTrainedTokenizerFast):
    """Version 5's name for its base class. transformers warns if a file names another class than its loader."""


class Qwen3_5Tokenizer(PreTrainedTokenizerFast):
    """Its tokenizer.json holds all that sets it apart."""


_NEW_CLASSES: dict[str | None, Any] = {new.__name__: new for new in (TokenizersBackend, Qwen3_5Tokenizer)}


def load(name: str | Path, *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of `AutoTokenizer.from_pretrained`, and is that for any other tokenizer."""
    file = Path(name, "tokenizer_config.json")
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    if isinstance(extra := saved.get("extra_special_tokens"), list):  # version 4 keeps named tokens under this key
        kwargs.update(extra_special_tokens={}, additional_special_tokens=extra)
    return _NEW_CLASSES.get(saved.get("tokenizer_class"), AutoTokenizer).from_pretrained(name, *args, **kwargs)
