"""A model's shape. Every release's id hashes it, so it is frozen. contents.py tells a fine-tune apart too."""

from __future__ import annotations

import os

from .._base import digests

WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")


def model_id(model: str | None) -> str | None:
    """Changes when a local model's configuration, or the name or size of a weight file, does."""
    if not (model and os.path.isabs(model) and os.access(model, os.R_OK)):
        return None
    if not os.path.isdir(model):
        return digests.of_value(os.path.getsize(model))
    files = {name: os.path.join(model, name) for name in os.listdir(model)}
    sizes = {
        name: os.path.getsize(path) for name, path in files.items() if name.endswith(WEIGHTS) and os.path.exists(path)
    }
    config = os.path.join(model, "config.json")
    return digests.of_value(
        [sizes, digests.of_file(config) if os.path.isfile(config) and os.access(config, os.R_OK) else None]
    )
