"""Trials of tool calls and reasoning, which parsers take out of the model's text."""

from __future__ import annotations

import json
import re
from typing import Any

from .. import replies
from ..asking import Unsuitable
from .talk import (
    FORCED,
    QUESTIONS,
    SCHEMA,
    THINKING,
    THINKING_FLAG,
    THOUGHT,
    Excused,
    Talk,
    Wrong,
    owed,
    refuse_empty,
    user,
)

CALL = 64  # tokens
_CALLING = re.compile(r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_call")
_TOOL = {"name": "get_weather", "description": "The current weather in a city.", "parameters": SCHEMA}
_TOOLS = [{"type": "function", "function": _TOOL}]
_WEATHER = [f"What is the weather in {city}? Use the tool." for city in ("Paris", "Rome")]


def _with_tools(talk: Talk, question: str, tokens: int = CALL, thinks: bool = False, **more: Any) -> dict[str, Any]:
    return talk.chat(question, tokens, thinks, **{"tools": _TOOLS, "tool_choice": "auto", **more})


def _calls(talk: Talk, thinks: bool) -> bool:
    bodies = [_with_tools(talk, question, THOUGHT if thinks else CALL, thinks) for question in _WEATHER]
    with owed("a client offers a tool"):
        answers = talk.asker.together(talk.ask, bodies)
        if answers[0].calls:
            answers[0] = talk.both(bodies[0])[-1]
    refuse_empty(_WEATHER[0], answers)
    for reply in answers:
        if reply.calls and reply.endings == ["stop"]:
            raise Wrong(f"a call must end with the finish_reason tool_calls, and a client gets {reply}")
    as_text = [each.has_ended and _CALLING.search(each.text) and "get_weather" in each.text for each in answers]
    if all(as_text) and not any(each.calls for each in answers):
        raise Wrong(f"the model calls a tool, and a client gets that as text: {answers[0]}")
    shown = [replies.calls_fit(each, _TOOLS) for each in answers]
    return talk.firmly(shown, f"asked {_WEATHER[0]!r}, it answers {answers[0]}", answers)


def chosen_calls(talk: Talk) -> bool:
    return _calls(talk, thinks=False)


def call_after_thought(talk: Talk) -> bool:
    reply = talk.ask(talk.chat(next(iter(QUESTIONS)), THOUGHT, thinks=True))
    if not (reply.reasoning.strip() and reply.content.strip()):
        kind = Unsuitable if reply.has_ended else Excused  # one rounding can make a thought far longer
        raise kind(f"it does not both think and answer: {reply}")
    return _calls(talk, thinks=True)


def named_call(talk: Talk) -> bool:
    if talk.is_early_vllm:
        raise Unsuitable("this vLLM needs a further library for that")
    named = {"type": "function", "function": {"name": _TOOL["name"]}}
    strict = [{"type": "function", "function": {**_TOOL, "strict": True}}]
    first, second = (_with_tools(talk, each, tool_choice=named, tools=strict) for each in _WEATHER)
    answers = [talk.both(first)[-1], talk.ask(second)]
    refuse_empty(_WEATHER[0], answers)
    shown = [replies.calls_fit(each, _TOOLS) for each in answers]
    return talk.firmly(shown, f"told to call {_TOOL['name']}, it answers {answers[0]}", answers)


def dictated_call(talk: Talk) -> bool:
    """The model is made to write a call. This parser goes by text alone, so any model will do."""
    arguments = {"city": "Paris"}
    text = f"<tool_call>\n{json.dumps({'name': _TOOL['name'], 'arguments': arguments})}\n</tool_call>"
    # vLLM 0.26 gives a `choice` with a line break to its second backend, and keeps that for all later requests.
    only_this = {"grammar": f"root ::= {json.dumps(text)}"}
    for reply in talk.both(_with_tools(talk, _WEATHER[0], len(text) + 1, structured_outputs=only_this)):
        if not (reply.has_ended and (reply.calls or "<tool_call>" in reply.content or not reply.text)):
            raise Unsuitable(f"it cannot be made to write a call: {reply}")
        is_right = replies.calls_fit(reply, _TOOLS) and len(reply.calls) == 1 and "tool_call" not in reply.content
        if not (is_right and reply.endings == ["tool_calls"]):
            raise Wrong(f"the model writes {text!r}, and a client gets {reply}")
    return True


def tool_result(talk: Talk) -> bool:
    """A longer result, or a longer call, must make a longer prompt."""
    with owed("a client sends a tool's result"):
        variants = [("Paris", "Sunny."), ("Paris", "Sunny, and 21 degrees."), ("Paris, on the Seine", "Sunny.")]
        short, result, call = talk.asker.together(lambda each: _tokens_with_result(talk, *each), variants)
    if short and result == short:
        raise Wrong(f"the model never sees a tool's result: whatever that says, the prompt has {short} tokens")
    if call == short:
        raise Unsuitable(f"the model does not see its earlier call: the prompt has {short} tokens with any")
    return True


def _tokens_with_result(talk: Talk, city: str, result: str) -> int | None:
    function = {"name": _TOOL["name"], "arguments": json.dumps({"city": city})}
    call = {"id": "call12345", "type": "function", "function": function}
    messages = [
        *user(_WEATHER[0]),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]
    return talk.ask(_with_tools(talk, "", 1, messages=messages)).prompt_tokens


def answers_by_default(talk: Talk) -> bool:
    """As a client asks that knows nothing of thinking."""
    bodies = [{**talk.chat(question), "chat_template_kwargs": None} for question in QUESTIONS]
    refuse_empty(next(iter(QUESTIONS)), talk.asker.together(talk.ask, bodies))
    return True


def reasoning(talk: Talk) -> bool:
    first, second = (talk.chat(question, THOUGHT, thinks=True) for question in list(QUESTIONS)[:2])
    answers = [*talk.both(first)[-1:], talk.ask(second)]
    leaves_it_in = "append" in str(talk.flags.get(THINKING_FLAG))
    for reply in answers:
        if THINKING.search(reply.content) and reply.has_ended and not leaves_it_in:
            raise Wrong(f"the model's thinking is left in the answer: {reply}")
    shown = [bool(each.reasoning.strip() and each.content.strip()) for each in answers]
    return talk.firmly(shown, f"it does not both think and answer: {answers[0]}", answers)


def forced_end_of_thought(talk: Talk) -> bool:
    """For a model that does not think by ittalk."""
    token = talk.token("</think>")
    if token is None:
        raise Unsuitable("it has no token </think>")
    parser = talk.flags[THINKING_FLAG]
    takes_it_alone = parser == "deepseek_r1" or (parser == "qwen3" and talk.has_todays_parsers)
    body = talk.chat("Hello", 1, thinks=True, logit_bias={str(token): FORCED})
    for reply in talk.pair(body):
        if THINKING.search(reply.text):
            kind = Wrong if takes_it_alone else Unsuitable
            raise kind(f"the model ends its thinking, and a client gets the mark for that: {reply}")
    return True
