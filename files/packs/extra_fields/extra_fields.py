"""Refuses the unknown fields of a request that would change its answer. Installed as `vllm.extra_fields`."""

from __future__ import annotations

import difflib
from typing import Any, Callable

_OFF: tuple[Any, ...] = (False, "", [], {})
# Fields of OpenAI's API, of later vLLMs and of other servers, each with the values that ask for nothing.
_CHANGE_THE_ANSWER: dict[str, tuple[Any, ...]] = {
    # The form of the answer
    **dict.fromkeys(("structured_outputs", "structural_tag", "json_schema", "schema", "format", "regex"), _OFF),
    **dict.fromkeys(("ebnf", "grammar", "guided_json_object", "audio", "web_search_options", "moderation"), _OFF),
    "modalities": ([], ["text"]),
    "verbosity": ("medium",),
    # Thinking
    **dict.fromkeys(("thinking", "think", "enable_thinking", "reasoning", "reasoning_effort"), ({},)),
    **dict.fromkeys(("thinking_budget", "thinking_token_budget"), ()),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), (True,)),
    # Tools
    **dict.fromkeys(("tools", "functions", "strict", "defer_loading"), _OFF),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    # The prompt
    **dict.fromkeys(("system", "chat_template", "chat_template_kwargs", "documents", "prompt_embeds"), _OFF),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "mm_payload", "lora_path", "session_params"), _OFF),
    "truncation_side": ("left",),
    # Sampling and its end
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens", "sampling_seed"), ()),
    **dict.fromkeys(("min_new_tokens", "stop_sequences", "stop_regex", "no_stop_trim", "repetition_detection"), _OFF),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "logits_processors", "custom_logit_processor"), _OFF),
    **dict.fromkeys(("vllm_xargs", "watermarking", "extra_body", "top_a", "no_repeat_ngram_size"), _OFF),
    "typical_p": (1,),
    # What the response must hold, and who may share its cache
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_token_offsets"), _OFF),
    **dict.fromkeys(("return_prompt_text", "return_hidden_states", "logprob_token_ids"), _OFF),
    **dict.fromkeys(("cache_salt", "kv_transfer_params", "ec_transfer_params"), _OFF),
}
_IN_MESSAGES = ("reasoning", "reasoning_content", "thinking", "prefix", "partial", "images", "tools")
_NEARNESS = 0.85


def validate(model: Any, data: Any, handler: Callable[[Any], Any]) -> Any:
    """A pydantic validator around that of each of the protocol's classes. A field that a pack adds is a known one."""
    if not isinstance(data, dict):
        return handler(data)
    if unknown := data.keys() - model.model_fields.keys():
        known = [field.alias or name for name, field in model.model_fields.items()]
        for name in sorted(unknown - set(known)):
            _judge(name, data[name], known)
    result = handler(data)
    for index, (sent, kept) in enumerate(zip(data.get("messages") or (), getattr(result, "messages", ()))):
        for name in _IN_MESSAGES:
            if sent.get(name) and name not in kept:
                raise ValueError(_refusal(f"messages[{index}].{name}"))
    return result


def _judge(name: str, value: Any, known: list[str]) -> None:
    if value is None:
        return
    if name in _CHANGE_THE_ANSWER:
        if value not in _CHANGE_THE_ANSWER[name]:
            raise ValueError(_refusal(name))
    elif near := difflib.get_close_matches(name, known, 1, _NEARNESS):
        raise ValueError(f"This server has no field {name}. Did you mean {near[0]}?")


def _refusal(name: str) -> str:
    return f"This server cannot honour the field {name}, which would change the answer. Send the request without it."
