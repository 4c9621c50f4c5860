"""Lets vLLM start where Triton is absent, or too new for it."""

from __future__ import annotations

import importlib
from typing import Any

from vllm.logger import init_logger

logger = init_logger(__name__)


def load_triton_utils() -> None:
    """Imports `vllm.triton_utils` before any other module reads its `HAS_TRITON`.

    A package that imports and is complete, as the one in CoreX is, is left as it is.
    """
    importlib.import_module("torch")  # vLLM always loads it before Triton
    try:
        utils: Any = importlib.import_module("vllm.triton_utils")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        logger.warning("This Triton does not suit vLLM 0.6.3, so LoRA and fused MoE are unavailable: %s", error)
        # The failed import of the package left this submodule loaded, and the next one reads the flag from it.
        detection: Any = importlib.import_module("vllm.triton_utils.importing")
        detection.HAS_TRITON = False
        utils = importlib.import_module("vllm.triton_utils")
    if not hasattr(utils, "maybe_set_triton_cache_manager"):
        # The tensor-parallel executor imports and calls this even without Triton, when there is no cache to manage.
        utils.maybe_set_triton_cache_manager = lambda: None
