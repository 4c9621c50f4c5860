"""Tries what a release offers its clients, plain and streamed.

A feature is **wrong** only on evidence that holds whatever the model. What a model may simply be unable to do is **not
shown**, which fails only if a release of this model has shown it firmly.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Callable, Iterator, Mapping, NamedTuple

from .._base.errors import FleetError
from .._engine import loaders
from .._engine.tasks import Task
from .asking import SERIAL, Asker, Broken, Declined, TooLong, Unsuitable
from .clients import chats, extras, tools
from .clients.talk import THINKING_FLAG, Excused, Subject, Talk, Wrong

RIGHT, PARTLY, NOT_SHOWN, WRONG = "right", "partly right", "not shown", "wrong"  # as baselines hold them
RIGHT_BEFORE = "right before"  # and since then partly right or excused, so that it cannot fade away unseen
WERE_RIGHT = (RIGHT, RIGHT_BEFORE)
TOOL_FLAG, ADAPTER_FLAG = "enable-auto-tool-choice", "enable-lora"
ADAPTER = "the adapter "


class Finding(NamedTuple):
    state: str
    said: str = ""
    may_be_meant: bool = False  # if it is wrong, vllm_expect_change excuses it. If not shown, nothing is needed.
    is_news: bool = False  # the report has what is said, since the model is not the cause


@dataclass(frozen=True)
class Feature:
    check: str  # its name in vllm_checks
    name: str  # in the report, and in baselines
    attempt: Callable[[Talk], bool]  # whether it was shown firmly
    is_risky: bool = False  # an engine that was never asked this may die of it
    is_detail: bool = False  # the report does not name it if it works
    flag: str = ""  # which offers it


class Features:
    def __init__(self, asker: Asker, subject: Subject) -> None:
        self.asker, self.subject, self.talk = asker, subject, Talk(asker, subject)
        self.flags, self.model, self.task = asker.flags, subject.files, subject.task

    def _offered(self, before: Mapping[str, str]) -> Iterator[Feature]:
        """By the flags and the model's files, and what was right until its flag went missing."""
        for feature in self._possible(before):
            if not feature.flag or self.flags.get(feature.flag):
                yield feature
            elif before.get(feature.name) in WERE_RIGHT:
                yield replace(feature, attempt=partial(self._without_its_flag, feature))

    def _without_its_flag(self, feature: Feature, talk: Talk) -> bool:
        try:
            return feature.attempt(talk)
        except (Wrong, Unsuitable, Declined) as error:
            raise Unsuitable(f"vllm_args no longer has {feature.flag.replace('-', '_')}, so {error}") from error

    def _possible(self, before: Mapping[str, str]) -> Iterator[Feature]:
        if self.task is Task.TRANSCRIBE:
            yield Feature("transcripts", "transcripts", extras.transcripts)
        if self.task is not Task.GENERATE:
            return
        yield Feature("chats", "chats", chats.plain_text)
        yield Feature("chats", "right answers in chats", chats.right_answers, is_detail=True)
        yield Feature("chats", "system messages and earlier turns", chats.turns, is_detail=True)
        yield Feature("answer_ends", "the end of an answer", chats.forced_end, is_risky=True)
        yield Feature("answer_ends", "chats that end", chats.natural_end, is_detail=True)
        yield Feature("stop_strings", "stop strings", chats.stop_strings)
        yield Feature("token_counts", "token counts", chats.token_counts)
        yield Feature("json_schemas", "JSON schemas", chats.json_schema, is_risky=True)
        thinks, calls = self.flags.get(THINKING_FLAG), self.flags.get(TOOL_FLAG)
        yield Feature("tools", "tool calls of the model's own choice", tools.chosen_calls, flag=TOOL_FLAG)
        yield Feature("tools", "calls of a named tool", tools.named_call, is_risky=True, flag=TOOL_FLAG)
        if calls:
            yield Feature("tools", "tool results", tools.tool_result, is_detail=True)
        if calls and self.flags.get("tool-call-parser") == "hermes" and self.talk.has_todays_parsers:
            yield Feature("tools", "the tool parser", tools.dictated_call, is_risky=True)
        yield Feature("thinking", "reasoning", tools.reasoning, flag=THINKING_FLAG)
        if thinks:
            yield Feature("thinking", "answers beside the reasoning", tools.answers_by_default, is_detail=True)
            yield Feature("thinking", "the end of reasoning", tools.forced_end_of_thought, True, is_detail=True)
        if thinks and calls:
            yield Feature("tools", "tool calls after reasoning", tools.call_after_thought, is_detail=True)
        if "image" in self.model.senses:
            yield Feature("images", "images", extras.image, is_risky=True)
            yield Feature("images", "the colours of images", extras.colours, is_risky=True, is_detail=True)
        if "audio" in self.model.senses:
            yield Feature("audio", "audio", extras.audio, is_risky=True)
            yield Feature("audio", "the words in audio", extras.words, is_risky=True, is_detail=True)
        names = dict.fromkeys([*self.subject.card.get("adapters", []), *loaders.named_adapters(self.flags)])
        for name in names:
            yield Feature("adapters", ADAPTER + name, partial(extras.adapter, name=name))
        earlier = (each[len(ADAPTER) :] for each in before if each.startswith(ADAPTER))
        for name in () if names or self.flags.get(ADAPTER_FLAG) else earlier:
            yield Feature("adapters", ADAPTER + name, partial(extras.adapter, name=name), flag=ADAPTER_FLAG)

    def attempt(self, before: Mapping[str, str]) -> dict[Feature, Finding]:
        """All together. What would fail the release is then tried again alone, since a batch changes roundings.

        `before` has the states of the last good release, which for a server in service is its own.
        """
        self.talk.version = self.asker.version() if self.subject.checks else None
        chosen = [each for each in self._offered(before) if each.check in self.subject.checks]
        if self.subject.is_in_service:
            may_die_of_repeats = self.talk.is_early_vllm and "enable-prefix-caching" in self.flags
            chosen = [each for each in chosen if each.name in before or not (each.is_risky or may_die_of_repeats)]
        if chosen and self.task is Task.GENERATE:
            self.talk.begin()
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
            return Finding(RIGHT if feature.attempt(self.talk) else PARTLY)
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
