"""Gives a request the guide that its fields ask for. A ValueError from here is the client's status 400."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
from typing import Any

from .chats import ROOM_TO_THINK, require_qwen3_coder, wants_thinking
from .guides.forms import Form, Tool
from .guides.guide import Guide, Thinking
from .protocol import GUIDING_FIELDS
from .reasoning import END_THINK, THINK
from .tool_parser import Qwen3CoderToolParser

_PROMPT_TAIL = 16  # tokens: enough for a tag and some newlines in any vocabulary


def guide_completion(request: Any, params: Any) -> None:
    _attach(request, params, _content_form(request), None)


def guide_chat(server: Any, request: Any, params: Any, tokenizer: Any, prompt: list[int], conversation: Any) -> None:
    tail = _prompt_tail(request, tokenizer, prompt, conversation)
    opened = tail.endswith(THINK)
    if opened and wants_thinking(request) is False:
        raise ValueError("This model's chat template cannot switch thinking off. Send the request without asking that.")
    form = _chat_form(server, request)
    budget = request.thinking.get("budget_tokens") if isinstance(request.thinking, dict) else None
    if budget is not None and (budget < 1 or server.reasoning_parser is None):
        raise ValueError("thinking.budget_tokens must be at least 1, and needs a server with --reasoning-parser qwen3.")
    may_think = server.reasoning_parser is not None and not tail.endswith(END_THINK)
    if request.guided_grammar is not None or (form.is_fixed and params.max_tokens < ROOM_TO_THINK):
        may_think = False
    request._starts_in_reasoning = may_think and opened
    thinking = None
    if may_think and (form != Form() or budget) and (opened or THINK in tokenizer.get_added_vocab()):
        thinking = Thinking(opened, budget or (params.max_tokens // 2 if form.is_fixed else None))
    _attach(request, params, form, thinking)


def several_calls(request: Any) -> bool:
    """vLLM's default for the field is false, and OpenAI's true."""
    return "parallel_tool_calls" not in request.model_fields_set or request.parallel_tool_calls is not False


def _prompt_tail(request: Any, tokenizer: Any, prompt: list[int], conversation: Any) -> str:
    begun = conversation[-1].get("content") if request.continue_final_message else None
    if isinstance(begun, str) and begun.lstrip().startswith(THINK):
        return END_THINK if END_THINK in begun else THINK
    return str(tokenizer.decode(prompt[-_PROMPT_TAIL:])).rstrip()


def _chat_form(server: Any, request: Any) -> Form:
    form = _content_form(request)
    functions = [tool.function for tool in request.tools or ()]
    tools = [Tool(function.name, function.parameters, bool(function.strict)) for function in functions]
    if not isinstance(request.tool_choice, str):  # a forced call leaves no content to hold to a form
        named = next(tool for tool in tools if tool.name == request.tool_choice.function.name)
        form = Form(arguments_of=named, gap=request.guided_whitespace_pattern)
    elif request.tool_choice == "none":
        if tools and server.tool_parser is Qwen3CoderToolParser and request.guided_grammar is None:
            form = dataclasses.replace(form, tools=())
    elif request._must_call or form.is_fixed or any(tool.strict for tool in tools):
        require_qwen3_coder(server, "a strict tool, or tools together with a form for the answer")
        form = dataclasses.replace(
            form, tools=tools, must_call=request._must_call, several_calls=several_calls(request)
        )
    if request.continue_final_message and (form.must_call or form.arguments_of or _wants_json(request)):
        raise ValueError("continue_final_message cannot go with response_format or a forced tool. Leave one out.")
    return form


def _content_form(request: Any) -> Form:
    given = [name for name in (*GUIDING_FIELDS, "guided_grammar") if getattr(request, name) is not None]
    given = [name for name in given if name != "response_format" or _wants_json(request)]
    if len(given) > 1:
        raise ValueError(f"The fields {' and '.join(given)} each set the form of the answer. Send one of them.")
    if not given:
        return Form()
    return Form(_schema(request), request.guided_regex, request.guided_choice, gap=request.guided_whitespace_pattern)


def _wants_json(request: Any) -> bool:
    return request.response_format is not None and request.response_format.type != "text"


def _schema(request: Any) -> Any:
    if _wants_json(request):
        described = request.response_format.json_schema
        if described is not None and described.json_schema is not None:
            return described.json_schema
        if request.response_format.type == "json_object":
            return {"type": "object"}
        raise ValueError("response_format has the type json_schema, but no schema. Put it in json_schema.schema.")
    try:
        schema = json.loads(request.guided_json) if isinstance(request.guided_json, str) else request.guided_json
    except ValueError as error:
        raise ValueError(f"guided_json is not JSON: {error}. Send a JSON schema.") from None
    if request.guided_json is not None and not isinstance(schema, dict):
        raise ValueError("guided_json is not an object. Send a JSON schema.")
    return schema


def _attach(request: Any, params: Any, form: Form, thinking: Thinking | None) -> None:
    guided = form != Form() or thinking is not None
    if request.guided_grammar is not None:
        if guided or request.use_beam_search:
            raise ValueError("guided_grammar cannot go with beam search or a forced or strict tool. Leave one out.")
        if importlib.util.find_spec("outlines") is None:
            raise ValueError("guided_grammar needs the package outlines on the server. Use a JSON schema or a pattern.")
    if not guided:
        return
    may_have_to_end = form.is_fixed or not form.several_calls
    for name in ("use_beam_search", "allowed_token_ids", *["min_tokens"] * may_have_to_end):
        if getattr(request, name, None):
            raise ValueError(f"{name} cannot go with a schema, a pattern or this use of tools. Leave it out.")
    params.logits_processors = [Guide(form, thinking)]
