"""What vLLM's chat endpoint calls, before and after its own handling of each output."""

from __future__ import annotations

import dataclasses
from typing import Any

from vllm.entrypoints.openai.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponseChoice,
    DeltaMessage,
    DeltaToolCall,
    UsageInfo,
)
from vllm.outputs import CompletionOutput

from .calls import CallExtractor, NamedCall
from .guiding import several_calls
from .protocol import CompletionTokensDetails
from .reasoning import ReasoningSplitter, count_reasoning
from .tool_parser import Qwen3CoderToolParser, extractor_for, tool_call


@dataclasses.dataclass
class _Choice:
    splitter: ReasoningSplitter | None
    extractor: CallExtractor | NamedCall | None
    reasoning: str = ""  # of the latest output
    has_reasoned: bool = False
    calls_sent: int = 0
    token_ids: list[int] = dataclasses.field(default_factory=list)


class ChatParsers:
    """The parsers of one request, with separate state for each choice."""

    def __init__(self, server: Any, request: ChatCompletionRequest, tokenizer: Any) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._splits_reasoning = server.reasoning_parser is not None
        self._named = not isinstance(request.tool_choice, str)
        self.extracts_calls = self._named or (
            server.tool_parser is Qwen3CoderToolParser and request.tool_choice == "auto"
        )
        self._choices: dict[int, _Choice] = {}

    def without_reasoning(self, output: CompletionOutput) -> CompletionOutput:
        """The output with only the answer as its text. `delta` or `complete` adds the reasoning to the response."""
        if output.index not in self._choices:
            self._choices[output.index] = self._new_choice()
        choice = self._choices[output.index]
        if choice.splitter is None:
            return output
        last = output.finished() or not self._request.stream
        choice.reasoning, answer = choice.splitter.feed(output.text, last, _cut_off(output))
        choice.has_reasoned |= bool(choice.reasoning)
        choice.token_ids += output.token_ids
        return dataclasses.replace(output, text=answer)

    def answering(self, output: CompletionOutput) -> bool:
        """vLLM's own tool parsers look at token ids too, so they must not see the outputs that are reasoning."""
        splitter = self._choices[output.index].splitter
        return splitter is None or splitter.answering

    def delta(self, output: CompletionOutput, message: DeltaMessage | None) -> DeltaMessage | None:
        """Completes the streamed message that vLLM made from the answer."""
        choice = self._choices[output.index]
        if choice.extractor is not None:
            content, calls = choice.extractor.feed(output.text, output.finished())
            message = DeltaMessage(content=content)
            if calls:
                message.tool_calls = [
                    DeltaToolCall(index=index, **tool_call(call).model_dump())
                    for index, call in enumerate(calls, choice.calls_sent)
                ]
                choice.calls_sent += len(calls)
        if message is not None and message.tool_calls and not several_calls(self._request):
            message.tool_calls = [call for call in message.tool_calls if call.index == 0]
        if choice.reasoning:
            message = message or DeltaMessage()
            message.reasoning_content = choice.reasoning
        return message

    def ends_in_calls(self, output: CompletionOutput) -> bool:
        """Whether a stream's finish reason is `tool_calls`."""
        return self._choices[output.index].calls_sent > 0 and not self._named and not _cut_off(output)

    def complete(self, output: CompletionOutput, response: ChatCompletionResponseChoice) -> None:
        """Completes the plain choice that vLLM made from the answer."""
        choice, message = self._choices[output.index], response.message
        message.reasoning_content = choice.reasoning or None
        if isinstance(choice.extractor, NamedCall):
            message.content, calls = choice.extractor.feed(output.text, last=True)
            message.tool_calls = [tool_call(call) for call in calls]
        if not several_calls(self._request):
            del message.tool_calls[1:]
        choice.calls_sent = len(message.tool_calls)
        if self.extracts_calls and _cut_off(output):
            response.finish_reason = output.finish_reason

    def count(self, usage: UsageInfo) -> None:
        """Adds the reasoning tokens of all choices to a response's final usage."""
        if self._splits_reasoning:
            tokens = sum(self._reasoning_tokens(choice) for choice in self._choices.values() if choice.has_reasoned)
            usage.completion_tokens_details = CompletionTokensDetails(reasoning_tokens=tokens)

    def _reasoning_tokens(self, choice: _Choice) -> int:
        tokens = [token or "" for token in self._tokenizer.convert_ids_to_tokens(choice.token_ids)]
        return count_reasoning(tokens, ends_in_call=choice.calls_sent > 0)

    def _new_choice(self) -> _Choice:
        extractor: CallExtractor | NamedCall | None = None
        if self._named:
            extractor = NamedCall(self._request.tool_choice.function.name)
        elif self.extracts_calls:
            extractor = extractor_for(self._request)
        splitter = ReasoningSplitter(self._request._starts_in_reasoning, isinstance(extractor, CallExtractor))
        return _Choice(splitter if self._splits_reasoning else None, extractor)


def _cut_off(output: CompletionOutput) -> bool:
    return output.finish_reason not in (None, "stop")
