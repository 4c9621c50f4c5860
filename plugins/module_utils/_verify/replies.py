"""A completion or a chat's answer as a client puts it together, whether it came plain or streamed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .._base.json_text import parsed
from .._engine.client import Answer

SHOWN = 200
_TYPES: dict[str, type | tuple[type, ...]] = {
    "object": dict,
    "array": list,
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": (int, float),
    "null": type(None),
}


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass
class Reply:
    """Of the first choice."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    endings: list[str] = field(default_factory=list)  # each finish_reason
    prompt_tokens: int | None = None
    tokens: int | None = None
    total_tokens: int | None = None

    @property
    def text(self) -> str:
        return self.reasoning + self.content

    @property
    def has_ended(self) -> bool:
        """By itself, and not at its limit of tokens."""
        return self.endings in (["stop"], ["tool_calls"])

    def __str__(self) -> str:
        parts = [repr(self.content[:SHOWN])]
        parts += [f"the reasoning {self.reasoning[:SHOWN]!r}"] * bool(self.reasoning)
        parts += [f"the call {call.name}({call.arguments[:SHOWN]})" for call in self.calls]
        return f"{', '.join(parts)} (finish_reason: {', '.join(self.endings) or 'none'})"


def read(answer: Answer) -> Reply:
    """Raises ValueError for what no client of OpenAI's API could read."""
    reply = Reply()
    calls: dict[int, Call] = {}
    try:
        for part in answer["events"] if answer["body"] is None else [answer["body"]]:
            usage = part.get("usage")
            if usage:
                reply.prompt_tokens, reply.tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
                reply.total_tokens = usage.get("total_tokens")
            for choice in (each for each in part["choices"] if not each.get("index")):
                message = choice.get("message") or choice.get("delta") or {}
                reply.content += choice.get("text") or message.get("content") or ""
                reply.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
                reply.endings += filter(None, [choice.get("finish_reason")])
                for at, call in enumerate(message.get("tool_calls") or []):
                    number, said = call["index"] if "delta" in choice else at, call.get("function") or {}
                    so_far = calls.get(number, Call("", ""))
                    name, arguments = said.get("name") or so_far.name, said.get("arguments") or ""
                    calls[number] = Call(name, so_far.arguments + arguments)
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(str(answer["body"] or answer["events"][-3:])[: 2 * SHOWN]) from error
    reply.calls = list(calls.values())
    return reply


def fits(value: object, schema: object) -> bool:
    """By types, choices and required keys. What else a JSON Schema may demand counts as met."""
    if not isinstance(schema, dict):
        return schema is not False
    named = schema.get("type") or list(_TYPES)
    kinds = [_TYPES.get(str(name), object) for name in (named if isinstance(named, list) else [named])]
    if not any(isinstance(value, kind) for kind in kinds) or value not in (schema.get("enum") or [value]):
        return False
    if isinstance(value, list):
        return all(fits(item, schema.get("items")) for item in value)
    if isinstance(value, dict):
        known, required = schema.get("properties"), schema.get("required")
        known, others = known if isinstance(known, dict) else {}, schema.get("additionalProperties")
        is_whole = not isinstance(required, list) or all(str(name) in value for name in required)
        return is_whole and all(fits(item, known.get(name, others)) for name, item in value.items())
    return True


def calls_fit(reply: Reply, tools: object) -> bool:
    """Whether it calls a tool, and only those of the request, with arguments that fit."""
    functions = [each.get("function") for each in tools if isinstance(each, dict)] if isinstance(tools, list) else []
    schemas = {each.get("name"): each.get("parameters") for each in functions if isinstance(each, dict)}
    return bool(reply.calls) and all(
        call.name in schemas and fits(parsed(call.arguments or "{}"), schemas[call.name] or {"type": "object"})
        for call in reply.calls
    )
