"""Loads a tokenizer that transformers 5 has saved, as it has for most fine-tunes of this model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast


def load(name: str | Path, *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of `AutoTokenizer.from_pretrained`, and is that for any other tokenizer."""
    file = Path(name, "tokenizer_config.json")
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    if isinstance(extra := saved.get("extra_special_tokens"), list):  # version 4 keeps named tokens under this key
        kwargs.update(extra_special_tokens={}, additional_special_tokens=extra)
    loader: Any = PreTrainedTokenizerFast if saved.get("tokenizer_class") == "TokenizersBackend" else AutoTokenizer
    return loader.from_pretrained(name, *args, **kwargs)
