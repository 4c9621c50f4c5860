"""What vLLM's chat endpoint calls, before and after its own handling of each output."""

from __future__ import annotations

import dataclasses
from typing import Any

from vllm.entrypoints.openai.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponseChoice,
    DeltaMessage,
    DeltaToolCall,
)
from vllm.outputs import CompletionOutput, RequestOutput

from .calls import CallExtractor
from .reasoning import END_THINK, THINK, ReasoningSplitter
from .tool_parser import Qwen3CoderToolParser, extractor_for, tool_call

_PROMPT_TAIL = 16  # tokens: enough for the opening tag and some newlines in any vocabulary


@dataclasses.dataclass
class _Choice:
    splitter: ReasoningSplitter | None
    extractor: CallExtractor | None
    reasoning: str = ""  # of the latest output
    calls_sent: int = 0


class ChatParsers:
    """The parsers of one request, with separate state for each choice. Without the flags it changes nothing."""

    def __init__(self, server: Any, request: ChatCompletionRequest, conversation: list[Any], tokenizer: Any) -> None:
        self._request = request
        self._conversation = conversation
        self._tokenizer = tokenizer
        self._splits_reasoning = server.reasoning_parser is not None
        self.extracts_calls = server.tool_parser is Qwen3CoderToolParser and bool(
            server._should_stream_with_auto_tool_parsing(request)
        )
        self._opened: bool | None = None
        self._choices: dict[int, _Choice] = {}

    def without_reasoning(self, result: RequestOutput, output: CompletionOutput) -> CompletionOutput:
        """The output with only the answer as its text. `delta` or `complete` adds the reasoning to the response."""
        if output.index not in self._choices:
            self._choices[output.index] = self._new_choice(result)
        choice = self._choices[output.index]
        if choice.splitter is None:
            return output
        last = output.finished() or not self._request.stream
        choice.reasoning, answer = choice.splitter.feed(output.text, last, _cut_off(output))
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
        if choice.reasoning:
            message = message or DeltaMessage()
            message.reasoning_content = choice.reasoning
        return message

    def ends_in_calls(self, output: CompletionOutput) -> bool:
        """Whether a stream's finish reason is `tool_calls`."""
        return self._choices[output.index].calls_sent > 0 and not _cut_off(output)

    def complete(self, output: CompletionOutput, response: ChatCompletionResponseChoice) -> None:
        """Completes the plain choice that vLLM made from the answer."""
        response.message.reasoning_content = self._choices[output.index].reasoning or None
        if self.extracts_calls and _cut_off(output):
            response.finish_reason = output.finish_reason

    def _new_choice(self, result: RequestOutput) -> _Choice:
        splitter = None
        if self._splits_reasoning:
            if self._opened is None:  # only the first result of a stream carries the prompt
                self._opened = self._starts_in_reasoning(result.prompt_token_ids)
            splitter = ReasoningSplitter(self._opened, self.extracts_calls)
        return _Choice(splitter, extractor_for(self._request) if self.extracts_calls else None)

    def _starts_in_reasoning(self, prompt_token_ids: list[int]) -> bool:
        if _is_guided(self._request):  # the grammar holds from the first token, so the model cannot close the tag
            return False
        if self._request.continue_final_message:
            begun = self._conversation[-1].get("content")
            if isinstance(begun, str) and begun.lstrip().startswith(THINK):
                return END_THINK not in begun
        tail: str = self._tokenizer.decode(prompt_token_ids[-_PROMPT_TAIL:])
        return tail.rstrip().endswith(THINK)


def carry_reasoning(messages: list[Any], conversation: list[Any]) -> None:
    """Gives the chat template the reasoning of earlier turns, which vLLM drops when it builds the conversation."""
    for message, turn in zip(messages, conversation):
        if message.get("reasoning_content") is not None:
            turn["reasoning_content"] = message["reasoning_content"]


def _cut_off(output: CompletionOutput) -> bool:
    return output.finish_reason not in (None, "stop")


def _is_guided(request: ChatCompletionRequest) -> bool:
    """Mirrors `ChatCompletionRequest.to_sampling_params`."""
    guides = (
        request._get_guided_json_from_tool() or request.guided_json,
        request.guided_regex,
        request.guided_choice,
        request.guided_grammar,
    )
    wants_object = request.response_format is not None and request.response_format.type == "json_object"
    return wants_object or any(guide is not None for guide in guides)
