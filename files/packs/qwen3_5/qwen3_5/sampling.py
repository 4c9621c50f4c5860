"""Takes what a request leaves out of its sampling from the checkpoint's generation_config.json, as later vLLMs do."""

from __future__ import annotations

import functools
from typing import Any

from vllm.transformers_utils.config import try_get_generation_config

from .config import Qwen35Config

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def bind_serving(serving: Any) -> None:
    """For the chat and the completion endpoint, which both begin by checking the request's model."""
    check = serving._check_model

    @functools.wraps(check)
    async def fill_and_check(self: Any, request: Any) -> Any:
        config = self.model_config
        if isinstance(config.hf_config, Qwen35Config) and not request.use_beam_search:
            for name, value in _defaults(config.model, config.revision).items():
                if name not in request.model_fields_set or getattr(request, name) is None:
                    setattr(request, name, value)
        return await check(self, request)

    serving._check_model = fill_and_check


@functools.lru_cache(maxsize=None)
def _defaults(model: str, revision: str | None) -> dict[str, float]:
    config = try_get_generation_config(model, trust_remote_code=False, revision=revision)
    given = config.to_diff_dict() if config else {}
    return {
        name: given[name] for name in _FIELDS if given.get(name) is not None and (name, given[name]) != ("top_k", 0)
    }
