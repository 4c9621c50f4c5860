"""The requests of a client, plain and streamed, and what any answer to them must be like."""

from __future__ import annotations

import json
import re
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Collection, Iterator, Mapping, Sequence

from ..._base.errors import FleetError
from ..._base.json_text import parsed
from ..._engine.tasks import Task
from .. import replies
from ..asking import NEUTRAL, Asker, Declined, TooLong, Unsuitable
from ..numerics import Checkpoint, Numerics
from ..replies import Reply
from ..samples import Sample

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
THINKING_FLAG = "reasoning-parser"
TRIES = 3
EARLY = (0, 6, 3)  # vLLM up to this knows no JSON schemas
TODAYS_PARSERS = (0, 26)
BRIEF, THOUGHT = 24, 768  # tokens
FORCED = 100  # the largest logit_bias
SPACE_MARKS = re.compile("[\u0120\u010a\u2581]")
THINKING = re.compile(r"</?(seed:)?think>|\[/?THINK\]")
_CITY = {"type": "string", "enum": ["Paris", "Rome", "Tokyo"]}
SCHEMA = {"type": "object", "properties": {"city": _CITY}, "required": ["city"], "additionalProperties": False}
QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Italy?": "rome",
}


class Wrong(FleetError):
    """The message shows what a client would have got."""


class Excused(Unsuitable):
    """The user's own settings, or the length of a thought, leave no room for the request."""


@dataclass(frozen=True)
class Subject:
    """The server that is probed."""

    known: Numerics
    files: Checkpoint
    card: Mapping[str, Any]
    task: Task = Task.GENERATE
    checks: Collection[str] = ()  # the features' that are chosen
    speech: bytes = b""
    has_gpu: bool = False
    is_in_service: bool = False  # so it gets no batch, no long prompt, and nothing that it is not known to survive


def user(text: object) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def _gist(reply: Reply) -> str:
    """What a stream must share with the plain answer. Parsers trim differently, and may be cut off anywhere."""
    parts = [THINKING.sub("", text).replace("\ufffd", "").strip() for text in (reply.reasoning, reply.content)]
    calls = [(call.name, parsed(call.arguments)) for call in reply.calls]
    said = [parts, calls] if reply.has_ended else "".join(parts)
    return json.dumps([said, reply.has_ended or reply.endings], sort_keys=True)


def refuse_empty(question: str, answers: Sequence[Reply]) -> None:
    if all(each.has_ended and (each.tokens or 0) > 3 and not (each.content.strip() or each.calls) for each in answers):
        first = answers[0]
        cause = ". A model that does not think needs no reasoning_parser" * bool(first.reasoning)
        raise Wrong(f"asked {question!r}, the model writes {first.tokens} tokens, and a client gets {first}{cause}")


@contextmanager
def owed(what: str) -> Iterator[None]:
    """For requests that no model is a reason to refuse."""
    try:
        yield
    except TooLong:
        raise
    except Declined as error:
        raise Wrong(f"{what}, and {error}") from error


class Talk:
    def __init__(self, asker: Asker, subject: Subject) -> None:
        self.asker, self.subject = asker, subject
        self.flags, self.model, self.task = asker.flags, subject.files, subject.task
        self.longest = int(subject.card.get("max_model_len") or 2 * THOUGHT) // 2
        self.adapters: dict[str, dict[str, Sample]] = {}  # their answers, by prompt
        self.no_chat: Declined | None = None  # why not
        self.switches_thinking = True  # Mistral's tokenizers refuse any argument for a template
        self.version: tuple[int, ...] | None = None

    @property
    def is_early_vllm(self) -> bool:
        return self.version is not None and self.version <= EARLY

    @property
    def has_todays_parsers(self) -> bool:
        """Earlier ones expect the tokens that a model would choose, and not those that it is made to write."""
        return (self.version or ()) >= TODAYS_PARSERS

    def begin(self) -> None:
        """Finds out how it chats."""
        for switches_thinking in (True, False):
            self.switches_thinking, self.no_chat = switches_thinking, None
            try:
                self.asker.send({"path": CHAT, "body": self.chat("Hello", 1)})
                return
            except Declined as error:
                self.no_chat = error

    def chat(self, said: object, tokens: int = BRIEF, thinks: bool = False, **more: Any) -> dict[str, Any]:
        if self.no_chat:
            raise type(self.no_chat)(str(self.no_chat))
        switch = {"chat_template_kwargs": {"enable_thinking": thinks, "thinking": thinks}}
        given = {"messages": user(said), "max_tokens": min(tokens, self.longest)}
        return {**given, **(switch if self.switches_thinking else {}), **more}

    def each_route(self, text: str, tokens: int, **more: Any) -> list[dict[str, Any]]:
        chats = [] if self.no_chat else [self.chat(text, tokens, **more)]
        return [{"prompt": text, "max_tokens": tokens, **more}, *chats]

    def ask(self, body: Mapping[str, Any], is_streamed: bool = False) -> Reply:
        how = {"stream": True, "stream_options": {"include_usage": True}} if is_streamed else {}
        path = CHAT if "messages" in body else COMPLETION
        if "logit_bias" in body and str(self.flags.get("num-scheduler-steps") or 1) != "1":
            raise Excused("with num_scheduler_steps, a logit_bias would end its engine")
        try:
            answer = self.asker.send({"path": path, "body": {**NEUTRAL, "ignore_eos": False, **body, **how}})
        except Declined as error:
            if "logit_bias" in body:  # as with speculative decoding
                raise Excused(f"it takes no logit_bias: {error}") from error
            raise
        try:
            reply = replies.read(answer)
        except ValueError as error:
            raise Wrong(f"{path} answers what no client can read: {error}") from error
        if is_streamed and not answer["done"]:
            raise Wrong(f"a stream from {path} ends without [DONE], after {reply}")
        if len(reply.endings) != 1:
            raise Wrong(f"{path} must say once why an answer has ended, and a client gets {reply}")
        return reply

    def pair(self, body: Mapping[str, Any]) -> list[Reply]:
        return self.asker.together(partial(self.ask, body), [False, True])

    def both(self, body: Mapping[str, Any]) -> list[Reply]:
        """Plain and streamed. They differ only if each repeats itself, and never equals the other."""
        gists: list[set[str]] = [set(), set()]
        for number in range(1 + TRIES):
            pair = [self.ask(body), self.ask(body, is_streamed=True)] if number else self.pair(body)
            for seen, reply in zip(gists, pair):
                seen.add(_gist(reply))
            is_cut_call = "tools" in body and not pair[0].has_ended
            if gists[0] & gists[1] or is_cut_call or len(gists[0]) > 1:
                return pair
            if not number:  # the first one met an empty cache
                gists[0].clear()
        raise Wrong(f"a stream differs from the plain answer.\n  Plain: {pair[0]}\n  Streamed: {pair[1]}")

    def firmly(self, shown: Sequence[bool], otherwise: str, answers: Sequence[Reply] = ()) -> bool:
        """One answer can tip over by a rounding, but two hardly will."""
        if not any(shown):
            is_cramped = any(not each.has_ended and each.tokens == self.longest for each in answers)
            raise (Excused if is_cramped else Unsuitable)(otherwise)
        return sum(shown) > 1

    def token(self, text: str) -> int | None:
        tokens = self.asker.post("/tokenize", {"prompt": text, "add_special_tokens": False}).get("tokens")
        return tokens[0] if tokens and len(tokens) == 1 else None
