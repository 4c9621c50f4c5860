"""Refuses one request, where vLLM would fail or stall all others for it, or pass over its fields."""

from __future__ import annotations

import functools
from typing import Any

HOTTEST = 1000  # the sampler holds a temperature in the logits' type, and an infinite one makes them NaN

_UNKNOWN_TO_BEAM_SEARCH = (
    *("stop", "stop_token_ids", "min_tokens", "logit_bias", "allowed_token_ids", "top_k", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "best_of", "logprobs", "prompt_logprobs"),
    *("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


def bind_engine(engine: Any) -> None:
    """For `LLMEngine`. A ValueError from adding a request is that client's status 400."""
    add = engine._add_processed_request

    @functools.wraps(add)
    def check_and_add(self: Any, request_id: str, processed_inputs: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        known = self.model_config.get_vocab_size() + (self.lora_config.lora_extra_vocab_size if self.lora_config else 0)
        if not processed_inputs.get("multi_modal_data"):  # some models mark pictures with further ids
            _require_tokens("The prompt", processed_inputs.get("prompt_token_ids"), known)
        if getattr(params, "min_tokens", 0):  # which looks up their logits
            _require_tokens("stop_token_ids", params.stop_token_ids, known)
        if not getattr(params, "temperature", 0) <= HOTTEST:
            raise ValueError(f"The temperature is {params.temperature}. Send one from 0 to {HOTTEST}.")
        if getattr(params, "n", 1) > (most := self.scheduler_config.max_num_seqs):
            raise ValueError(
                f"The request asks for {params.n} choices, and this server runs at most {most} sequences at once. "
                "Lower n and best_of, or send several requests."
            )
        return add(self, request_id, processed_inputs, params, *args, **kwargs)

    engine._add_processed_request = check_and_add


def bind_async_engine(engine: Any) -> None:
    """For `_AsyncLLMEngine`, whose loop ends at any error but a ValueError, such as that for a bad pattern."""
    add = engine.add_request_async

    @functools.wraps(add)
    async def add_or_refuse(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await add(self, *args, **kwargs)
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"This server cannot take the request: {type(error).__name__}: {error}") from error

    engine.add_request_async = add_or_refuse


def bind_beam_search(request_class: Any) -> None:
    convert = request_class.to_beam_search_params

    @functools.wraps(convert)
    def check_and_convert(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name, field in type(self).model_fields.items():
            if name in _UNKNOWN_TO_BEAM_SEARCH and getattr(self, name) not in (field.default, None, [], {}):
                raise ValueError(f"use_beam_search cannot go with {name}, which it would ignore. Leave one out.")
        return convert(self, *args, **kwargs)

    request_class.to_beam_search_params = check_and_convert


def _require_tokens(what: str, tokens: list[int] | None, known: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < known:
        unknown = next(token for token in tokens if not 0 <= token < known)
        raise ValueError(
            f"{what} has the token id {unknown}, and this model's are 0 to {known - 1}. Use this model's tokenizer."
        )
