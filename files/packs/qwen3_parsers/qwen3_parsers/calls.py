"""Takes tool calls out of an answer:

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

A call is released whole or not at all, since a client may run whatever it gets, and half a command is another
command. What does not parse stays in the content as the model wrote it.

Models sometimes leave out the first tag. Such a bare call counts if its tool is declared and it lacks nothing else.
"""

from __future__ import annotations

import json
import re
from typing import Any, Mapping, NamedTuple

from .arguments import is_declared, typed
from .scanner import Scanner
from .trimming import Trimmer

CALL = "<tool_call>"
END_CALL = "</tool_call>"
FUNCTION = "<function="
END_FUNCTION = "</function>"
PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"

_BLANKS = " \t\r\n"
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
_END_FUNCTION = re.compile(r"\s*(?:</function>\s*|\Z)")
# A closing tag counts only where the call goes on after it, so a value may contain one. Models also leave it out.
_END_VALUE = re.compile(
    r"</parameter>(?=\s*(?:<parameter=|</function>|\Z))|(?<=\n)(?=<parameter=)|(?=</function>\s*\Z)"
)


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallExtractor:
    """`schemas` maps a tool's name to the JSON schema of its parameters."""

    def __init__(self, schemas: Mapping[str, Any]) -> None:
        self._schemas = schemas
        self._scanner = Scanner(CALL, END_CALL, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)
        self._block: list[str] = []  # from an opening tag on; empty outside a call
        self._previous = ""  # the last piece after that tag that is not whitespace
        self._head: str | None = None  # of a bare call: the text after its first tag, until the next tag
        self._trimmer = Trimmer(_BLANKS, strip_start=False)
        self._had_content = False
        self._separator = ""  # stands for a call in the midst of content
        self._content: list[str] = []
        self._calls: list[Call] = []

    def feed(self, text: str, last: bool = False) -> tuple[str, list[Call]]:
        """New content, and the calls that are now complete."""
        for piece in self._scanner.feed(text):
            self._take(piece)
        if last:
            self._finish(self._scanner.flush())
        content, calls = "".join(self._content), self._calls
        self._content, self._calls = [], []
        return content, calls

    @property
    def _is_bare(self) -> bool:
        return self._block[:1] == [FUNCTION]

    def _take(self, piece: str) -> None:
        if self._is_bare and not self._continues_bare_call(piece):
            self._say(self._release())
        if self._block and piece.strip():
            if not self._previous and piece != FUNCTION:  # a mention in prose
                self._say(self._release())
            elif piece == END_CALL and self._previous in (END_FUNCTION, END_PARAMETER):
                self._close(piece)
                return
            elif piece == CALL and self._previous == END_FUNCTION:
                self._close("")
            else:
                self._previous = piece
        if self._block or piece == CALL:
            self._block.append(piece)
        elif piece == FUNCTION:
            self._block.append(piece)
            self._previous, self._head = piece, ""
        else:
            self._say(piece)

    def _continues_bare_call(self, piece: str) -> bool:
        """Says no as early as it can, so that prose which mentions a function is not held back."""
        if self._head is None:
            return self._previous != END_FUNCTION or piece in (END_CALL, FUNCTION) or not piece.strip()
        if piece in (PARAMETER, END_FUNCTION):
            head, self._head = self._head, None
            return head[:-1] in self._schemas and head.endswith(">")
        self._head += piece
        if ">" in self._head:
            self._head = self._head.rstrip()
        return any(f"{name}>".startswith(self._head) for name in self._schemas)

    def _finish(self, rest: str) -> None:
        if self._previous == END_FUNCTION and not self._is_bare and END_CALL.startswith(rest):
            self._close(rest)
        else:
            self._say(self._release() + rest)
        self._content.append(self._trimmer.flush())

    def _close(self, ending: str) -> None:
        is_bare, is_whole = self._is_bare, self._previous == END_FUNCTION
        block = self._release()
        calls = _parse(block if is_bare else block[len(CALL) :], self._schemas)
        if calls is None or (is_bare and not (is_whole and all(call.name in self._schemas for call in calls))):
            self._say(block + ending)
            return
        self._calls += calls
        self._trimmer = Trimmer(_BLANKS, strip_start=True)
        self._separator = "\n" if self._had_content else ""

    def _say(self, text: str) -> None:
        if text := self._trimmer.feed(text):
            self._content += (self._separator, text)
            self._separator, self._had_content = "", True

    def _release(self) -> str:
        block = "".join(self._block)
        self._block.clear()
        self._previous = ""
        return block


class NamedCall:
    """In place of an extractor, where the request names its tool and the answer is only the arguments."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._held: list[str] = []

    def feed(self, text: str, last: bool = False) -> tuple[str, list[Call]]:
        self._held.append(text)
        if not last:
            return "", []
        arguments = "".join(self._held)
        try:
            json.loads(arguments)
        except (ValueError, RecursionError):  # cut off
            return arguments, []
        return "", [Call(self._name, arguments)]


def _parse(body: str, schemas: Mapping[str, Any]) -> list[Call] | None:
    """The functions between a pair of call tags, or None if that text is anything else."""
    calls = []
    position = 0
    while position < len(body):
        function = _FUNCTION.match(body, position)
        if function is None or not (name := function[1].strip()):
            return None
        position = function.end()
        arguments: dict[str, Any] = {}
        schema = schemas.get(name)
        while parameter := _PARAMETER.match(body, position):
            key = parameter[1].strip()
            if key in arguments:
                return None
            arguments[key] = None
            ends = _END_VALUE.finditer(body, parameter.end())
            end = next((each for each in ends if _ends_value(each, arguments, schema)), None)
            if end is None:
                return None
            arguments[key] = typed(_unframe(body[parameter.end() : end.start()]), key, schema)
            position = end.end()
        end = _END_FUNCTION.match(body, position)
        if end is None:
            return None
        position = end.end()
        calls.append(Call(name, json.dumps(arguments, ensure_ascii=False)))
    return calls


def _ends_value(end: re.Match[str], given: Mapping[str, Any], schema: Any) -> bool:
    """Without a closing tag, a line that opens a parameter is text, unless the call still lacks that parameter."""
    if end[0] or not end.string.startswith(PARAMETER, end.end()):
        return True
    following = _PARAMETER.match(end.string, end.end())
    return following is not None and (key := following[1].strip()) not in given and is_declared(key, schema)


def _unframe(value: str) -> str:
    """One newline at each end belongs to the tags. All other whitespace is the value's."""
    return value[value.startswith("\n") : len(value) - value.endswith("\n")]
