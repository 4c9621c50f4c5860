"""Runs inside vLLM 0.26 to 0.36, and breaks what clients see in the way that $ALTERATION names.

If that is a path, the name is read from the file each time, so that one server can show them all. Nothing here is
inside the compiled graph.
"""

import functools
import inspect
import json
import os
from pathlib import Path


def on(name):
    given = os.environ.get("ALTERATION", "")
    return name == (Path(given).read_text() if given.startswith("/") else given)


def around(owner, name):
    def install(wrapper):
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args, **kwargs):
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install


def in_the_model(layer):
    @around(layer, "forward")
    def _logits(compute, *args, **kwargs):
        logits = compute(*args, **kwargs)
        return logits * 1.15 if on("logit_scale") else logits


async def _rewritten(stream):
    async for line in stream:
        if not line.startswith("data: {"):
            if not on("stream_never_done"):
                yield line
            continue
        event = json.loads(line[6:])
        for choice in event.get("choices", []):
            delta = choice["delta"]
            if on("stream_loses_spaces") and delta.get("content"):
                delta["content"] = delta["content"].lstrip()
            if on("stream_without_reason"):
                choice["finish_reason"] = None
        yield f"data: {json.dumps(event)}\n\n"


def in_the_api(serving_chat):
    from vllm.parser.abstract_parser import DelegatingParser
    from vllm.sampling_params import SamplingParams
    from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser
    from vllm.v1.engine import detokenizer

    @around(serving_chat, "create_chat_completion")
    async def _chat(create, serving, request, *args, **kwargs):
        if on("chats_never_end"):
            request.ignore_eos = True
        if on("schema_ignored"):
            request.response_format = None
        if on("chat_stops_ignored"):
            request.stop = []
        for message in request.messages if on("media_dropped") else ():
            if not isinstance(message["content"], str):
                message["content"] = [part for part in message["content"] if part["type"] == "text"]
        answer = await create(serving, request, *args, **kwargs)
        if on("prompt_miscounted") and hasattr(answer, "usage"):
            answer.usage.prompt_tokens += 1
        return _rewritten(answer) if inspect.isasyncgen(answer) else answer

    @around(SamplingParams, "update_from_generation_config")
    def _ends(update, params, *args, **kwargs):
        params.ignore_eos = params.ignore_eos or on("eos_ignored")
        if on("one_token_more") and params.max_tokens and params.logprobs is None:
            params.max_tokens += 1
        return update(params, *args, **kwargs)

    @around(detokenizer, "check_stop_strings")
    def _stops(check, *args, **kwargs):
        if on("stop_string_kept"):
            kwargs["include_in_output"] = True
        return None if on("stops_ignored") else check(*args, **kwargs)

    @around(detokenizer.FastIncrementalDetokenizer, "decode_next")
    def _text(decode, *args):
        return decode(*args).replace(" ", "\u0120") if on("space_marks") else decode(*args)

    @around(Hermes2ProToolParser, "extract_tool_calls")
    def _calls(extract, parser, output, *args, **kwargs):
        found = extract(parser, output, *args, **kwargs)
        if on("calls_left_as_text"):
            found.tools_called, found.tool_calls, found.content = False, [], output
        return found

    @around(Hermes2ProToolParser, "extract_tool_calls_streaming")
    def _streamed_calls(extract, *args, **kwargs):
        delta = extract(*args, **kwargs)
        for call in delta.tool_calls if delta and on("streamed_arguments_cut") else ():
            call.function.arguments = (call.function.arguments or "").replace("}", "")
        return delta

    @around(DelegatingParser, "parse")
    def _thinking(parse, parser, output, *args, **kwargs):
        reasoning, content, calls = parse(parser, output, *args, **kwargs)
        return (None, output, calls) if on("thinking_left_in") and "</think>" in output else (reasoning, content, calls)
