"""Brings a chat's messages into the form that vLLM and the chat template take. Content parts pass as they are."""

from __future__ import annotations

import functools
import json
from typing import Any, Dict

from .protocol import Message

_Message = Dict[str, Any]

# Clients send a response's message back whole. No chat template reads these parts of it.
_UNREAD = frozenset(("annotations", "parsed", "cache_control", "id", "index", "provider_specific_fields"))
# These would change the answer, so the pack extra_fields does not let them pass.
_MEANINGFUL = frozenset(("function_call", "audio", "images", "prefix", "partial", "tools", "thinking"))
_PROBE = "A later system message."


def tidy(messages: list[_Message], pass_unknown: bool) -> list[_Message]:
    """Raises a ValueError for what would be lost on the way to the template."""
    return [_tidy(message, f"messages[{index}]", pass_unknown) for index, message in enumerate(messages)]


def fit_system_messages(messages: list[_Message], tokenizer: Any, template: str | None) -> list[_Message]:
    """Qwen's templates take one system message, at the start. A template that shows later ones gets them in place."""
    source = template or getattr(tokenizer, "chat_template", None)
    if source is None:
        return messages
    if "developer" not in str(source):
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    roles = ("system", "developer")
    if not any(each["role"] in roles for each in messages[1:]) or _shows_later_ones(tokenizer, template):
        return messages
    parts = functools.reduce(_joined, (_parts(each) for each in messages if each["role"] in roles))
    return [{"role": "system", "content": parts}, *(each for each in messages if each["role"] not in roles)]


def carry_reasoning(messages: list[_Message], conversation: list[_Message]) -> None:
    """Gives the chat template the reasoning of earlier turns, which vLLM drops when it builds the conversation."""
    for message, turn in zip(messages, conversation):
        if "reasoning_content" in message:
            turn["reasoning_content"] = turn["reasoning"] = message["reasoning_content"]


def _tidy(given: _Message, where: str, pass_unknown: bool) -> _Message:
    message = {key: value for key, value in given.items() if value is not None and key in Message.__annotations__}
    for key in given.keys() - Message.__annotations__.keys() - _UNREAD:
        if given[key] and (key in _MEANINGFUL or not pass_unknown):
            raise ValueError(f"{where} has the field {key!r}, which this server cannot honour. Leave it out.")
    thoughts = {message.pop(key) for key in ("reasoning", "reasoning_content") if key in message}
    if len(thoughts - {""}) > 1:
        raise ValueError(f"{where} has different texts as reasoning and as reasoning_content. Send one of them.")
    if thoughts:
        message["reasoning_content"] = max(thoughts)
    if (refusal := message.pop("refusal", None)) and not message.get("content"):
        message["content"] = refusal
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant":
            raise ValueError(f"{where} has tool_calls, but its role is {message['role']!r}. Make it 'assistant'.")
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """With its arguments as JSON text, which vLLM decodes for the template."""
    arguments = call["function"].get("arguments")
    try:
        decoded = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"The arguments of {where} are not JSON: {error}. Send them as a JSON object.") from None
    function = {**call["function"], "arguments": json.dumps(decoded or {})}
    return {**call, "function": function, "type": "function"}


@functools.lru_cache(maxsize=16)
def _shows_later_ones(tokenizer: Any, template: str | None) -> bool:
    turns = [
        ("system", "Be brief."),
        ("user", "Hello."),
        ("assistant", "Hello."),
        ("system", _PROBE),
        ("user", "Well?"),
    ]
    conversation = [{"role": role, "content": content} for role, content in turns]
    try:
        return _PROBE in tokenizer.apply_chat_template(conversation, chat_template=template, tokenize=False)
    except Exception:  # a template may raise anything
        return False


def _parts(message: _Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _joined(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if before and after and "text" in before[-1] and "text" in after[0]:
        return [*before[:-1], {"type": "text", "text": f"{before[-1]['text']}\n\n{after[0]['text']}"}, *after[1:]]
    return before + after
