"""Takes what a request leaves out of its sampling from the checkpoint's generation_config.json, as later vLLMs do."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from .config import Qwen35Config

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def bind_serving(serving: Any) -> None:
    """For the chat and the completion endpoint, which both begin by checking the request's model."""
    check = serving._check_model

    @functools.wraps(check)
    async def fill_and_check(self: Any, request: Any) -> Any:
        config = self.model_config
        if isinstance(config.hf_config, Qwen35Config) and not (request.use_beam_search or _scores_prompt(request)):
            for name, value in _defaults(config.model, config.revision).items():
                if name not in request.model_fields_set or getattr(request, name) is None:
                    setattr(request, name, value)
        return await check(self, request)

    serving._check_model = fill_and_check


def _scores_prompt(request: Any) -> bool:
    """vLLM applies top_k and top_p to the prompt too, which leaves most of its tokens no probability."""
    echoes_scores = request.echo and type(request.logprobs) is int  # a chat's is a boolean, and only about the answer
    return request.prompt_logprobs is not None or bool(echoes_scores)


@functools.lru_cache(maxsize=None)
def _defaults(model: str, revision: str | None) -> dict[str, float]:
    """From the file itself: transformers cannot tell a temperature of 1 from none, and a chat's default is 0.7."""
    path = cached_file(model, "generation_config.json", revision=revision, _raise_exceptions_for_missing_entries=False)
    try:
        given = json.loads(Path(path).read_bytes()) if path else {}
    except ValueError:  # the engine passes over such a file too
        given = {}
    return {
        name: given[name] for name in _FIELDS if given.get(name) is not None and (name, given[name]) != ("top_k", 0)
    }
