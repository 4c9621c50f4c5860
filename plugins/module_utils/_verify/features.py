"""Tries what a release offers its clients, plain and streamed.

A feature is **wrong** only on evidence that holds whatever the model. What a model may simply be unable to do is **not
shown**, which fails only if a release of this model has shown it firmly.
"""

from __future__ import annotations

import base64
import json
import re
import struct
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

from .._base.errors import FleetError
from .._engine import loaders, tasks
from .._engine.tasks import Task
from . import replies, samples, texts
from .asking import NEUTRAL, SERIAL, Asker, Broken, Declined, TooLong, Unsuitable
from .numerics import Checkpoint, Numerics
from .replies import Reply
from .samples import Sample

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
RIGHT, PARTLY, NOT_SHOWN, WRONG = "right", "partly right", "not shown", "wrong"  # as baselines hold them
RIGHT_BEFORE = "right before"  # and since then partly right or excused, so that it cannot fade away unseen
WERE_RIGHT = (RIGHT, RIGHT_BEFORE)
TOOL_FLAG, THINKING_FLAG, ADAPTER_FLAG = "enable-auto-tool-choice", "reasoning-parser", "enable-lora"
ADAPTER = "the adapter "
TRIES = 3
EARLY = (0, 6, 3)  # vLLM up to this knows no JSON schemas
TODAYS_PARSERS = (0, 26)
SPOKEN = "Please open the window."  # in files/speech.wav
COLOURS = {"red": b"\xff\0\0", "green": b"\0\xc0\0", "blue": b"\0\0\xff"}
BRIEF, CALL, THOUGHT = 24, 64, 768  # tokens
FORCED = 100  # the largest logit_bias
_SPACE_MARKS = re.compile("[\u0120\u010a\u2581]")
_THINKING = re.compile(r"</?(seed:)?think>|\[/?THINK\]")
_CALLING = re.compile(r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_call")
_CITY = {"type": "string", "enum": ["Paris", "Rome", "Tokyo"]}
_SCHEMA = {"type": "object", "properties": {"city": _CITY}, "required": ["city"], "additionalProperties": False}
_TOOL = {"name": "get_weather", "description": "The current weather in a city.", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _TOOL}]
_WEATHER = [f"What is the weather in {city}? Use the tool." for city in ("Paris", "Rome")]
_COUNTING = "Count from one to twenty: one, two, three,"
_QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Italy?": "rome",
}


class Wrong(FleetError):
    """The message shows what a client would have got."""


class Excused(Unsuitable):
    """The user's own settings, or the length of a thought, leave no room for the request."""


class Finding(NamedTuple):
    state: str
    said: str = ""
    may_be_meant: bool = False  # if it is wrong, vllm_expect_change excuses it. If not shown, nothing is needed.
    is_news: bool = False  # the report has what is said, since the model is not the cause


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


@dataclass(frozen=True)
class Feature:
    check: str  # its name in vllm_checks
    name: str  # in the report, and in baselines
    attempt: Callable[[], bool]  # whether it was shown firmly
    is_risky: bool = False  # an engine that was never asked this may die of it
    is_detail: bool = False  # the report does not name it if it works
    flag: str = ""  # which offers it


def _user(text: object) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def _gist(reply: Reply) -> str:
    """What a stream must share with the plain answer. Parsers trim differently, and may be cut off anywhere."""
    parts = [_THINKING.sub("", text).replace("\ufffd", "").strip() for text in (reply.reasoning, reply.content)]
    calls = [(call.name, replies.parsed(call.arguments)) for call in reply.calls]
    said = [parts, calls] if reply.has_ended else "".join(parts)
    return json.dumps([said, reply.has_ended or reply.endings], sort_keys=True)


def _picture(colour: str) -> dict[str, Any]:
    """A PNG of 64 by 64 pixels."""
    rows = zlib.compress((b"\0" + COLOURS[colour] * 64) * 64)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0), b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    content = base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{content}"}}


def _refuse_empty(question: str, answers: Sequence[Reply]) -> None:
    if all(each.has_ended and (each.tokens or 0) > 3 and not (each.content.strip() or each.calls) for each in answers):
        first = answers[0]
        cause = ". A model that does not think needs no reasoning_parser" * bool(first.reasoning)
        raise Wrong(f"asked {question!r}, the model writes {first.tokens} tokens, and a client gets {first}{cause}")


@contextmanager
def _owed(what: str) -> Iterator[None]:
    """For requests that no model is a reason to refuse."""
    try:
        yield
    except TooLong:
        raise
    except Declined as error:
        raise Wrong(f"{what}, and {error}") from error


class Features:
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
    def _has_todays_parsers(self) -> bool:
        """Earlier ones expect the tokens that a model would choose, and not those that it is made to write."""
        return (self.version or ()) >= TODAYS_PARSERS

    def _offered(self, before: Mapping[str, str]) -> Iterator[Feature]:
        """By the flags and the model's files, and what was right until its flag went missing."""
        for feature in self._possible(before):
            if not feature.flag or self.flags.get(feature.flag):
                yield feature
            elif before.get(feature.name) in WERE_RIGHT:
                yield replace(feature, attempt=partial(self._without_its_flag, feature))

    def _without_its_flag(self, feature: Feature) -> bool:
        try:
            return feature.attempt()
        except (Wrong, Unsuitable, Declined) as error:
            raise Unsuitable(f"vllm_args no longer has {feature.flag.replace('-', '_')}, so {error}") from error

    def _possible(self, before: Mapping[str, str]) -> Iterator[Feature]:
        if self.task is Task.TRANSCRIBE:
            yield Feature("transcripts", "transcripts", self._transcripts)
        if self.task is not Task.GENERATE:
            return
        yield Feature("chats", "chats", self._chats)
        yield Feature("chats", "right answers in chats", self._right_answers, is_detail=True)
        yield Feature("chats", "system messages and earlier turns", self._turns, is_detail=True)
        yield Feature("answer_ends", "the end of an answer", self._forced_end, is_risky=True)
        yield Feature("answer_ends", "chats that end", self._natural_end, is_detail=True)
        yield Feature("stop_strings", "stop strings", self._stop_strings)
        yield Feature("token_counts", "token counts", self._token_counts)
        yield Feature("json_schemas", "JSON schemas", self._json_schema, is_risky=True)
        thinks, calls = self.flags.get(THINKING_FLAG), self.flags.get(TOOL_FLAG)
        yield Feature("tools", "tool calls of the model's own choice", self._chosen_calls, flag=TOOL_FLAG)
        yield Feature("tools", "calls of a named tool", self._named_call, is_risky=True, flag=TOOL_FLAG)
        if calls:
            yield Feature("tools", "tool results", self._tool_result, is_detail=True)
        if calls and self.flags.get("tool-call-parser") == "hermes" and self._has_todays_parsers:
            yield Feature("tools", "the tool parser", self._dictated_call, is_risky=True)
        yield Feature("thinking", "reasoning", self._reasoning, flag=THINKING_FLAG)
        if thinks:
            yield Feature("thinking", "answers beside the reasoning", self._answers_by_default, is_detail=True)
            yield Feature("thinking", "the end of reasoning", self._forced_end_of_thought, True, is_detail=True)
        if thinks and calls:
            yield Feature("tools", "tool calls after reasoning", self._call_after_thought, is_detail=True)
        if "image" in self.model.senses:
            yield Feature("images", "images", self._image, is_risky=True)
            yield Feature("images", "the colours of images", self._colours, is_risky=True, is_detail=True)
        if "audio" in self.model.senses:
            yield Feature("audio", "audio", self._audio, is_risky=True)
            yield Feature("audio", "the words in audio", self._words, is_risky=True, is_detail=True)
        names = dict.fromkeys([*self.subject.card.get("adapters", []), *loaders.named_adapters(self.flags)])
        for name in names:
            yield Feature("adapters", ADAPTER + name, partial(self._adapter, name))
        earlier = (each[len(ADAPTER) :] for each in before if each.startswith(ADAPTER))
        for name in () if names or self.flags.get(ADAPTER_FLAG) else earlier:
            yield Feature("adapters", ADAPTER + name, partial(self._adapter, name), flag=ADAPTER_FLAG)

    def attempt(self, before: Mapping[str, str]) -> dict[Feature, Finding]:
        """All together. What would fail the release is then tried again alone, since a batch changes roundings.

        `before` has the states of the last good release, which for a server in service is its own.
        """
        self.version = self.asker.version() if self.subject.checks else None
        chosen = [each for each in self._offered(before) if each.check in self.subject.checks]
        if self.subject.is_in_service:
            may_die_of_repeats = self.is_early_vllm and "enable-prefix-caching" in self.flags
            chosen = [each for each in chosen if each.name in before or not (each.is_risky or may_die_of_repeats)]
        if chosen and self.task is Task.GENERATE:
            self._begin()
        found = dict(zip(chosen, self.asker.together(self._finding, chosen)))
        for feature, finding in found.items():
            state, was = finding.state, before.get(feature.name)
            if (state == WRONG and was != WRONG) or (
                state == NOT_SHOWN and was in WERE_RIGHT and not finding.may_be_meant
            ):
                found[feature] = self._finding(feature)
        return found

    def _finding(self, feature: Feature) -> Finding:
        try:
            return Finding(RIGHT if feature.attempt() else PARTLY)
        except (Wrong, Broken) as error:
            return Finding(WRONG, str(error), bool(error.details.get("may_be_meant")))
        except (Unsuitable, Declined) as error:
            is_excused = isinstance(error, (Excused, TooLong))
            return Finding(NOT_SHOWN, str(error), is_excused, bool(error.details.get("is_news")))
        except FleetError as error:
            way_on = "" if self.asker.is_serial else f" {SERIAL}."
            raise FleetError(
                f"Check {feature.check} got no answer.{way_on} To go without it, add -{feature.check} to vllm_checks."
                f"\n{error}",
                probe=feature.name,
            ) from error

    def _begin(self) -> None:
        """Finds out how it chats."""
        for switches_thinking in (True, False):
            self.switches_thinking, self.no_chat = switches_thinking, None
            try:
                self.asker.send({"path": CHAT, "body": self._chat("Hello", 1)})
                return
            except Declined as error:
                self.no_chat = error

    # Requests

    def _chat(self, said: object, tokens: int = BRIEF, thinks: bool = False, **more: Any) -> dict[str, Any]:
        if self.no_chat:
            raise type(self.no_chat)(str(self.no_chat))
        switch = {"chat_template_kwargs": {"enable_thinking": thinks, "thinking": thinks}}
        given = {"messages": _user(said), "max_tokens": min(tokens, self.longest)}
        return {**given, **(switch if self.switches_thinking else {}), **more}

    def _each_route(self, text: str, tokens: int, **more: Any) -> list[dict[str, Any]]:
        chats = [] if self.no_chat else [self._chat(text, tokens, **more)]
        return [{"prompt": text, "max_tokens": tokens, **more}, *chats]

    def _ask(self, body: Mapping[str, Any], is_streamed: bool = False) -> Reply:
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

    def _pair(self, body: Mapping[str, Any]) -> list[Reply]:
        return self.asker.together(partial(self._ask, body), [False, True])

    def _both(self, body: Mapping[str, Any]) -> list[Reply]:
        """Plain and streamed. They differ only if each repeats itself, and never equals the other."""
        gists: list[set[str]] = [set(), set()]
        for number in range(1 + TRIES):
            pair = [self._ask(body), self._ask(body, is_streamed=True)] if number else self._pair(body)
            for seen, reply in zip(gists, pair):
                seen.add(_gist(reply))
            is_cut_call = "tools" in body and not pair[0].has_ended
            if gists[0] & gists[1] or is_cut_call or len(gists[0]) > 1:
                return pair
            if not number:  # the first one met an empty cache
                gists[0].clear()
        raise Wrong(f"a stream differs from the plain answer.\n  Plain: {pair[0]}\n  Streamed: {pair[1]}")

    def _firmly(self, shown: Sequence[bool], otherwise: str, answers: Sequence[Reply] = ()) -> bool:
        """One answer can tip over by a rounding, but two hardly will."""
        if not any(shown):
            is_cramped = any(not each.has_ended and each.tokens == self.longest for each in answers)
            raise (Excused if is_cramped else Unsuitable)(otherwise)
        return sum(shown) > 1

    def _questions(self) -> list[Reply]:
        return self.asker.together(self._ask, [self._chat(question) for question in _QUESTIONS])

    def _token(self, text: str) -> int | None:
        tokens = self.asker.post("/tokenize", {"prompt": text, "add_special_tokens": False}).get("tokens")
        return tokens[0] if tokens and len(tokens) == 1 else None

    # Chats

    def _chats(self) -> bool:
        for question in (next(iter(_QUESTIONS)), "Repeat this: café, 你好"):
            for reply in self._both(self._chat(question, BRIEF // 2)):
                if _SPACE_MARKS.search(reply.text) or (self.model.eos and self.model.eos in reply.text):
                    raise Wrong(f"asked {question!r}, a client gets the tokenizer's own marks: {reply}")
        with suppress(Declined):  # not every server has these routes
            prompt = self.asker.rendered(_user("Who was Odrun?"))
            if "odrun" not in prompt.lower():
                raise Wrong(f"the chat template leaves out the question 'Who was Odrun?'. The model gets {prompt!r}")
        return True

    def _right_answers(self) -> bool:
        question, answers = next(iter(_QUESTIONS)), self._questions()
        _refuse_empty(question, answers)
        shown = [reply.has_ended and word in reply.content.lower() for reply, word in zip(answers, _QUESTIONS.values())]
        return self._firmly(shown, f"asked {question!r}, a client gets {answers[0]}", answers)

    def _turns(self) -> bool:
        messages = [{"role": "system", "content": "You are a gardener."}, *texts.CHAT]
        self._ask(self._chat("", 1, messages=messages))
        prompt = self.asker.rendered(messages)
        for message in messages:
            if message["content"] not in prompt:
                raise Unsuitable(f"the template leaves out {message['content']!r}. The model gets {prompt!r}")
        return True

    def _natural_end(self) -> bool:
        question, answers = next(iter(_QUESTIONS)), self._questions()
        if self.model.eos and not answers[0].has_ended:
            raw = self._ask(self._chat(question, skip_special_tokens=False))
            if raw.text.partition(self.model.eos)[2]:
                raise Wrong(f"asked {question!r}, the model ends with {self.model.eos}, and the answer goes on: {raw}")
        shown = [each.has_ended for each in answers]
        return self._firmly(shown, f"asked {question!r}, a client gets {answers[0]}", answers)

    def _forced_end(self) -> bool:
        """The model is made to choose each token that ends an answer."""
        ends = {self._token(self.model.eos) if self.model.eos else None, *self.model.eos_ids[:3]} - {None}
        if not ends:
            raise Unsuitable("the model's files name no token that ends an answer")
        for token in ends:
            body = {"prompt": "Hello", "max_tokens": 4, "logit_bias": {str(token): FORCED}}
            reply = self._both({**body, "skip_special_tokens": False})[0]
            if not reply.has_ended:
                mark = str(self.asker.post("/detokenize", {"tokens": [token]}).get("prompt"))
                if mark and reply.text.count(mark) > 1:
                    raise Wrong(f"the model ends its answer with {mark}, and the answer goes on: {reply}")
                kind = Excused if self.flags.get("speculative-config") else Unsuitable
                raise kind(f"made to choose {mark}, it answers {reply}")
        return True

    def _stop_strings(self) -> bool:
        """Not past a chat's end or in its reasoning, where a parser's text is not the one that the engine stops in."""
        is_firm = True
        completion, *chats = self._each_route(_COUNTING, BRIEF // 2)
        for body in ({**completion, "ignore_eos": True}, *chats):
            whole = self._ask(body)
            text = whole.content.strip()
            stop = text[len(text) // 2 :][:5]  # which seldom begins or ends with a token
            if "messages" in body and (whole.reasoning.strip() or len(stop) < 3):
                continue
            if len(stop) < 3:
                raise Unsuitable(f"its answer is too short to stop: {whole}")
            for reply in self._both({**body, "stop": [stop]}):
                if stop in reply.text or (not reply.has_ended and whole.text.startswith(reply.text + stop)):
                    raise Wrong(f"with the stop string {stop!r}, a client gets {reply}")
                if not whole.text.strip().startswith(reply.text.strip()):  # a rounding has led it elsewhere
                    is_firm = False
                elif not (reply.has_ended and reply.text.strip().endswith(text.partition(stop)[0].strip())):
                    raise Unsuitable(f"with the stop string {stop!r}, a client gets {reply}, and without it {whole}")
        return is_firm

    def _token_counts(self) -> bool:
        prompt, wanted = list(range(100, 107)), 5
        completion, *chats = self._each_route(_COUNTING, wanted, ignore_eos=True)
        for body in ({**completion, "prompt": prompt}, *chats):
            plain, streamed = self._pair(body)
            for reply in (plain, streamed):
                read = len(prompt) if "prompt" in body else plain.prompt_tokens or 1
                counts = [reply.prompt_tokens, reply.tokens, reply.total_tokens]
                ends_early = "messages" in body and reply.has_ended and (reply.tokens or wanted) < wanted
                if not ends_early and (counts != [read, wanted, read + wanted] or reply.endings != ["length"]):
                    raise Wrong(
                        f"for a prompt of {read} tokens and max_tokens {wanted}, a client gets {reply}"
                        f"{', streamed' * (reply is streamed)}, with prompt, completion and total tokens of {counts}"
                    )
        return True

    def _json_schema(self) -> bool:
        shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}
        questions = ("Name a city.", "Which city is the capital of Italy? Answer in JSON.")
        first, second = (self._each_route(each, BRIEF, response_format=shape)[-1] for each in questions)
        answers = self._both(first)
        for reply in answers:
            if not reply.content.strip():
                raise Unsuitable(f"asked for JSON, a client gets {reply}")
            is_unfinished = (
                reply.content.lstrip()[0] == "{" and not reply.has_ended
            )  # a small model goes on with blanks
            if not (is_unfinished or replies.fits(replies.parsed(reply.content), _SCHEMA)):
                if self.is_early_vllm:
                    raise Unsuitable("this vLLM takes a json_schema and ignores it", is_news=True)
                # vLLM enforces a schema from the end of the reasoning, which a model that does not think never writes.
                kind = Unsuitable if self.flags.get(THINKING_FLAG) and not reply.reasoning else Wrong
                raise kind(f"asked for JSON with one key, city, a client gets {reply}")
        answers = [answers[-1], self._ask(second)]
        shown = [replies.fits(replies.parsed(each.content), _SCHEMA) for each in answers]
        return self._firmly(shown, f"asked for JSON with one key, city, a client gets {answers[0]}", answers)

    # Tools and reasoning

    def _with_tools(self, question: str, tokens: int = CALL, thinks: bool = False, **more: Any) -> dict[str, Any]:
        return self._chat(question, tokens, thinks, **{"tools": _TOOLS, "tool_choice": "auto", **more})

    def _calls(self, thinks: bool) -> bool:
        bodies = [self._with_tools(question, THOUGHT if thinks else CALL, thinks) for question in _WEATHER]
        with _owed("a client offers a tool"):
            answers = self.asker.together(self._ask, bodies)
            if answers[0].calls:
                answers[0] = self._both(bodies[0])[-1]
        _refuse_empty(_WEATHER[0], answers)
        for reply in answers:
            if reply.calls and reply.endings == ["stop"]:
                raise Wrong(f"a call must end with the finish_reason tool_calls, and a client gets {reply}")
        as_text = [each.has_ended and _CALLING.search(each.text) and "get_weather" in each.text for each in answers]
        if all(as_text) and not any(each.calls for each in answers):
            raise Wrong(f"the model calls a tool, and a client gets that as text: {answers[0]}")
        shown = [replies.calls_fit(each, _TOOLS) for each in answers]
        return self._firmly(shown, f"asked {_WEATHER[0]!r}, it answers {answers[0]}", answers)

    def _chosen_calls(self) -> bool:
        return self._calls(thinks=False)

    def _call_after_thought(self) -> bool:
        reply = self._ask(self._chat(next(iter(_QUESTIONS)), THOUGHT, thinks=True))
        if not (reply.reasoning.strip() and reply.content.strip()):
            kind = Unsuitable if reply.has_ended else Excused  # one rounding can make a thought far longer
            raise kind(f"it does not both think and answer: {reply}")
        return self._calls(thinks=True)

    def _named_call(self) -> bool:
        if self.is_early_vllm:
            raise Unsuitable("this vLLM needs a further library for that")
        named = {"type": "function", "function": {"name": _TOOL["name"]}}
        strict = [{"type": "function", "function": {**_TOOL, "strict": True}}]
        first, second = (self._with_tools(each, tool_choice=named, tools=strict) for each in _WEATHER)
        answers = [self._both(first)[-1], self._ask(second)]
        _refuse_empty(_WEATHER[0], answers)
        shown = [replies.calls_fit(each, _TOOLS) for each in answers]
        return self._firmly(shown, f"told to call {_TOOL['name']}, it answers {answers[0]}", answers)

    def _dictated_call(self) -> bool:
        """The model is made to write a call. This parser goes by text alone, so any model will do."""
        arguments = {"city": "Paris"}
        text = f"<tool_call>\n{json.dumps({'name': _TOOL['name'], 'arguments': arguments})}\n</tool_call>"
        # vLLM 0.26 gives a `choice` with a line break to its second backend, and keeps that for all later requests.
        only_this = {"grammar": f"root ::= {json.dumps(text)}"}
        for reply in self._both(self._with_tools(_WEATHER[0], len(text) + 1, structured_outputs=only_this)):
            if not (reply.has_ended and (reply.calls or "<tool_call>" in reply.content or not reply.text)):
                raise Unsuitable(f"it cannot be made to write a call: {reply}")
            is_right = replies.calls_fit(reply, _TOOLS) and len(reply.calls) == 1 and "tool_call" not in reply.content
            if not (is_right and reply.endings == ["tool_calls"]):
                raise Wrong(f"the model writes {text!r}, and a client gets {reply}")
        return True

    def _tool_result(self) -> bool:
        """A longer result, or a longer call, must make a longer prompt."""
        with _owed("a client sends a tool's result"):
            variants = [("Paris", "Sunny."), ("Paris", "Sunny, and 21 degrees."), ("Paris, on the Seine", "Sunny.")]
            short, result, call = self.asker.together(lambda each: self._tokens_with_result(*each), variants)
        if short and result == short:
            raise Wrong(f"the model never sees a tool's result: whatever that says, the prompt has {short} tokens")
        if call == short:
            raise Unsuitable(f"the model does not see its earlier call: the prompt has {short} tokens with any")
        return True

    def _tokens_with_result(self, city: str, result: str) -> int | None:
        function = {"name": _TOOL["name"], "arguments": json.dumps({"city": city})}
        call = {"id": "call12345", "type": "function", "function": function}
        messages = [
            *_user(_WEATHER[0]),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
        return self._ask(self._with_tools("", 1, messages=messages)).prompt_tokens

    def _answers_by_default(self) -> bool:
        """As a client asks that knows nothing of thinking."""
        bodies = [{**self._chat(question), "chat_template_kwargs": None} for question in _QUESTIONS]
        _refuse_empty(next(iter(_QUESTIONS)), self.asker.together(self._ask, bodies))
        return True

    def _reasoning(self) -> bool:
        first, second = (self._chat(question, THOUGHT, thinks=True) for question in list(_QUESTIONS)[:2])
        answers = [*self._both(first)[-1:], self._ask(second)]
        leaves_it_in = "append" in str(self.flags.get(THINKING_FLAG))
        for reply in answers:
            if _THINKING.search(reply.content) and reply.has_ended and not leaves_it_in:
                raise Wrong(f"the model's thinking is left in the answer: {reply}")
        shown = [bool(each.reasoning.strip() and each.content.strip()) for each in answers]
        return self._firmly(shown, f"it does not both think and answer: {answers[0]}", answers)

    def _forced_end_of_thought(self) -> bool:
        """For a model that does not think by itself."""
        token = self._token("</think>")
        if token is None:
            raise Unsuitable("it has no token </think>")
        parser = self.flags[THINKING_FLAG]
        takes_it_alone = parser == "deepseek_r1" or (parser == "qwen3" and self._has_todays_parsers)
        body = self._chat("Hello", 1, thinks=True, logit_bias={str(token): FORCED})
        for reply in self._pair(body):
            if _THINKING.search(reply.text):
                kind = Wrong if takes_it_alone else Unsuitable
                raise kind(f"the model ends its thinking, and a client gets the mark for that: {reply}")
        return True

    # Images, audio and adapters

    def _with_media(self, part: Mapping[str, Any], question: str) -> dict[str, Any]:
        return self._chat([part, {"type": "text", "text": question}])

    def _takes_in(self, part: Mapping[str, Any], question: str) -> bool:
        without = self._ask(self._chat(question, 1))
        try:
            reply = self._both(self._with_media(part, question))[0]
        except Declined as error:
            error.details["is_news"] = True
            raise
        if (reply.prompt_tokens or 0) <= (without.prompt_tokens or 0):
            raise Unsuitable(f"the prompt has {reply.prompt_tokens} tokens with it and without. It answers {reply}")
        return True

    def _sound(self) -> dict[str, Any]:
        sound = {"data": base64.b64encode(self.subject.speech).decode(), "format": "wav"}
        return {"type": "input_audio", "input_audio": sound}

    def _image(self) -> bool:
        return self._takes_in(_picture("red"), "Describe this picture.")

    def _colours(self) -> bool:
        question = "Which colour fills this picture? Answer in one word."
        answers = {each: self._ask(self._with_media(_picture(each), question)) for each in COLOURS}
        shown = [colour in re.findall(r"\w+", reply.content.lower()) for colour, reply in answers.items()]
        if sum(shown) < 2:  # a model that sees nothing may always name the same one
            raise Unsuitable(f"shown a red and a blue picture, it answers {answers['red']} and {answers['blue']}")
        return all(shown)

    def _audio(self) -> bool:
        try:
            return self._takes_in(self._sound(), "What is said here?")
        except Broken as error:  # vLLM's own image lacks the libraries for sound
            raise Unsuitable(str(error), is_news=True) from error

    def _words(self) -> bool:
        try:
            reply = self._ask(self._with_media(self._sound(), "Write down what is said here."))
        except Broken as error:
            raise Unsuitable(str(error)) from error
        return self._heard(reply.content)

    def _heard(self, text: str) -> bool:
        words = re.findall(r"\w{4,}", SPOKEN.lower())
        return self._firmly([word in text.lower() for word in words], f"for {SPOKEN!r} it writes {text[:200]!r}")

    def _transcripts(self) -> bool:
        request = {**tasks.SMALLEST[Task.TRANSCRIBE], "sound": self.subject.speech}
        with _owed("a client sends speech"):
            plain = self.asker.send(request)["body"]
        text = plain.get("text") if isinstance(plain, dict) else None
        if not isinstance(text, str) or _SPACE_MARKS.search(text):
            raise Wrong(f"for {SPOKEN!r} a client gets {str(plain)[:200]}")
        with suppress(Declined):  # not every model can stream
            streamed = self.asker.send({**request, "body": {**request["body"], "stream": "true"}})
            if streamed["events"] and re.findall(r"\w+", streamed["text"]) != re.findall(r"\w+", text):
                raise Unsuitable(f"a stream gives {streamed['text'][:200]!r}, and the plain answer {text[:200]!r}")
        return self._heard(text)

    def _adapter(self, name: str) -> bool:
        with _owed("a client asks for it"):
            reply = self._both({"model": name, "prompt": texts.SHORT[0], "max_tokens": BRIEF // 3})[0]
        prompts = [window.prompt for window in texts.FOR_ADAPTERS]
        base, own = self.asker.complete(prompts, 1), self.asker.complete(prompts, 1, model=name)
        self.adapters[name] = dict(zip(prompts, own))
        lost = samples.loss(zip(base, own, (window.sequel for window in texts.FOR_ADAPTERS)))
        if lost > samples.ADAPTERS_LOSS:
            raise Wrong(
                f"it predicts real text far worse than the model alone, by {lost:.2g} nats a token. "
                f"After {texts.SHORT[0]!r}, a client gets {reply}",
                may_be_meant=True,
            )
        return True
