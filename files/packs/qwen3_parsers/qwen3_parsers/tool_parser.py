"""Registers `--tool-call-parser qwen3_coder`."""

from __future__ import annotations

from vllm.entrypoints.openai.protocol import (
    ChatCompletionRequest,
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)
from vllm.entrypoints.openai.tool_parsers.abstract_tool_parser import ToolParser, ToolParserManager

from .calls import Call, CallExtractor


class Qwen3CoderToolParser(ToolParser):  # type: ignore[misc]
    """Serves plain responses. Streams go through `serving.ChatParsers` and not `extract_tool_calls_streaming`.

    That interface shares one parser among all choices, copies the whole output for each token, and never says that
    the output has ended.
    """

    def extract_tool_calls(self, model_output: str, request: ChatCompletionRequest) -> ExtractedToolCallInformation:
        content, calls = extractor_for(request).feed(model_output, last=True)
        return ExtractedToolCallInformation(
            tools_called=bool(calls), tool_calls=[tool_call(call) for call in calls], content=content or None
        )


def extractor_for(request: ChatCompletionRequest) -> CallExtractor:
    return CallExtractor({tool.function.name: tool.function.parameters for tool in request.tools})


def tool_call(call: Call) -> ToolCall:
    return ToolCall(function=FunctionCall(name=call.name, arguments=call.arguments))


ToolParserManager.register_module("qwen3_coder", module=Qwen3CoderToolParser)
