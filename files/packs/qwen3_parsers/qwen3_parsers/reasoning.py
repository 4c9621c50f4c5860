"""Separates `<think>reasoning</think>` from the answer that follows it."""

from __future__ import annotations

import enum
import itertools
import re

from .calls import CALL, END_CALL, FUNCTION
from .scanner import Scanner
from .trimming import Trimmer

THINK = "<think>"
END_THINK = "</think>"

_CALL_START = re.compile(rf"{CALL}\s*{FUNCTION}")
_OPENING = re.compile(rf"[^!-~]*{THINK}")  # a vocabulary writes blanks as other characters


class _State(enum.Enum):
    START = enum.auto()  # only whitespace so far
    THINKING = enum.auto()
    DRAFTING = enum.auto()  # thinking, and a tool call has begun
    AFTER_THINKING = enum.auto()  # only newlines since the closing tag
    ANSWERING = enum.auto()


class ReasoningSplitter:
    """Tags count only at the start of the output: in the answer they are text. Newlines next to them are dropped.

    `opened` says that the prompt ends inside the tag. With `expect_calls`, a tool call that ends the output is the
    answer even if the model forgot to close its reasoning; one that it drafts and then thinks on from is reasoning.
    """

    def __init__(self, opened: bool, expect_calls: bool = False) -> None:
        self._opened = opened
        self._expect_calls = expect_calls
        self._state = _State.START
        self._scanner = Scanner(THINK, END_THINK, CALL)
        self._trimmer = Trimmer("\n", strip_start=True)
        self._held: list[str] = []
        self._reasoning: list[str] = []
        self._answer: list[str] = []

    @property
    def answering(self) -> bool:
        return self._state is _State.ANSWERING

    def feed(self, text: str, last: bool = False, cut_off: bool = False) -> tuple[str, str]:
        """New reasoning and new answer. `cut_off` says that the model did not end the output itself."""
        for piece in self._scanner.feed(text):
            self._take(piece)
        if last or self.answering:
            self._take(self._scanner.flush())
        if last:
            self._finish(cut_off)
        reasoning, answer = self._trimmer.feed("".join(self._reasoning)), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return reasoning, answer

    def _take(self, piece: str) -> None:
        if self._state is _State.START:
            self._start(piece)
        elif self._state is _State.ANSWERING:
            self._answer.append(piece)
        elif self._state is _State.AFTER_THINKING:
            if piece := piece.lstrip("\n"):
                self._answer.append(piece)
                self._state = _State.ANSWERING
        elif piece == END_THINK:
            self._reasoning.append(self._release())
            self._state = _State.AFTER_THINKING
        elif self._state is _State.DRAFTING or (piece == CALL and self._expect_calls):
            self._held.append(piece)
            self._state = _State.DRAFTING
        else:
            self._reasoning.append(piece)

    def _start(self, piece: str) -> None:
        if piece == THINK:
            self._held.clear()
            self._state = _State.THINKING
        elif piece.strip():
            self._leave_start()
            self._take(piece)
        else:
            self._held.append(piece)

    def _leave_start(self) -> None:
        self._state = _State.THINKING if self._opened else _State.ANSWERING
        self._take(self._release())

    def _finish(self, cut_off: bool) -> None:
        if self._state is _State.START:
            self._leave_start()
        elif self._state is _State.DRAFTING:
            draft = self._release()
            call = _CALL_START.search(draft)
            split = call.start() if call and not cut_off and draft.rstrip().endswith(END_CALL) else len(draft)
            self._reasoning.append(draft[:split])
            self._answer.append(draft[split:])

    def _release(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held


def count_reasoning(tokens: list[str], ends_in_call: bool) -> int:
    """How many tokens of an output that starts with reasoning lie between the tags. Each is its vocabulary's entry."""
    text = "".join(tokens)
    end = text.find(END_THINK)
    if end < 0:
        end = text.find(CALL) if ends_in_call else len(text)
    opening = _OPENING.match(text)
    start = opening.end() if opening else 0
    return sum(start < token_end <= end for token_end in itertools.accumulate(map(len, tokens)))
