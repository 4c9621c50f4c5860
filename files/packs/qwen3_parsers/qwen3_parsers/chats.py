"""Prepares a chat request before vLLM renders its prompt. A ValueError from here is the client's status 400."""

from __future__ import annotations

import functools
from typing import Any

from .messages import fit_system_messages, tidy
from .protocol import GUIDING_FIELDS
from .tool_parser import Qwen3CoderToolParser

ROOM_TO_THINK = 32  # under so few tokens, an answer of a fixed form needs them all


def prepare(server: Any, request: Any, tokenizer: Any) -> str | None:
    """Rewrites a request to the chat endpoint or to /tokenize. Returns why it is refused, if it is."""
    try:
        messages = tidy(request.messages, pass_unknown=request.model_config["extra"] == "ignore")
        template = getattr(request, "chat_template", None) or server.chat_template
        request.messages = fit_system_messages(messages, tokenizer, template)
        _require_place_for_documents(request, template or getattr(tokenizer, "chat_template", None))
        request.chat_template_kwargs = _template_arguments(request)
        request.tools = request.tools or None
        if hasattr(request, "tool_choice"):
            _settle_tool_choice(server, request)
            _settle_room_to_think(request)
    except ValueError as error:
        return str(error)
    return None


def wants_thinking(request: Any) -> bool | None:
    """What the request's own fields say, if anything. A switch wins over an amount of effort."""
    switch = request.thinking["type"] != "disabled" if isinstance(request.thinking, dict) else request.thinking
    said = {"thinking": switch, "enable_thinking": request.enable_thinking}
    if request.reasoning_effort == "none":
        said["reasoning_effort"] = False
    said = {name: value for name, value in said.items() if value is not None}
    given = (request.chat_template_kwargs or {}).get("enable_thinking")
    if not isinstance(given, (bool, type(None))):  # Qwen's templates think unless it is false itself
        raise ValueError(f"chat_template_kwargs.enable_thinking is {given!r}. Send true or false.")
    if not said:
        return True if request.reasoning_effort and given is None else None
    if given is not None:
        said["chat_template_kwargs.enable_thinking"] = given
    if len(set(said.values())) > 1:
        raise ValueError(f"The fields {' and '.join(said)} disagree on whether to think. Send one of them.")
    return all(said.values())


def prompt_arguments(request: Any) -> dict[str, Any]:
    """For the template at /tokenize: those that the chat endpoint passes, and vLLM leaves out there."""
    tools = request.tools and [tool.model_dump() for tool in request.tools]
    return {"tools": tools, **request.chat_template_kwargs}


def bind_tokenization(serving: Any) -> None:
    """Answers messages that the template refuses with status 400, as the chat endpoint does, and not with 500."""
    create = serving.create_tokenize

    @functools.wraps(create)
    async def create_or_refuse(self: Any, request: Any) -> Any:
        try:
            return await create(self, request)
        except Exception as error:
            return self.create_error_response(str(error))

    serving.create_tokenize = create_or_refuse


def _require_place_for_documents(request: Any, template: Any) -> None:
    if getattr(request, "documents", None) and template is not None and "documents" not in str(template):
        raise ValueError("This model's chat template does not show documents. Put their text into a message.")


def _template_arguments(request: Any) -> dict[str, Any]:
    ours = {"reasoning_effort": request.reasoning_effort, "enable_thinking": wants_thinking(request)}
    return {**(request.chat_template_kwargs or {}), **{key: value for key, value in ours.items() if value is not None}}


def _settle_room_to_think(request: Any) -> None:
    """Where a form leaves none, the template must close the thinking, or the answer would begin as a thought."""
    forms = (getattr(request, name) for name in GUIDING_FIELDS)
    has_form = any(form is not None and getattr(form, "type", None) != "text" for form in forms)
    is_forced = request._must_call or not isinstance(request.tool_choice, str)
    is_short = request.max_tokens is not None and request.max_tokens < ROOM_TO_THINK
    if request.guided_grammar is not None or (is_short and (has_form or is_forced)):
        if request.chat_template_kwargs.get("enable_thinking"):
            raise ValueError(
                f"Thinking cannot go with guided_grammar, nor with another form in under {ROOM_TO_THINK} tokens. "
                "Switch it off, or raise max_tokens."
            )
        request.chat_template_kwargs["enable_thinking"] = False


def _settle_tool_choice(server: Any, request: Any) -> None:
    choice, names = request.tool_choice, [tool.function.name for tool in request.tools or ()]
    if choice == "auto" and not names:
        request.tool_choice = "none"
    elif choice == "required":
        if not names:
            raise ValueError('tool_choice is "required", but the request has no tools. List them in tools.')
        require_qwen3_coder(server, 'tool_choice "required"')
        request.tool_choice, request._must_call = "auto", True
    elif not isinstance(choice, str) and choice.function.name not in names:
        raise ValueError(f"tool_choice names the tool {choice.function.name!r}, which is not in tools. List it there.")


def require_qwen3_coder(server: Any, feature: str) -> None:
    if server.tool_parser is not Qwen3CoderToolParser:
        raise ValueError(
            f"This server cannot honour {feature}. Name one tool in tool_choice, or start the server with "
            "--enable-auto-tool-choice and --tool-call-parser qwen3_coder."
        )
