"""The flags that a vLLM's parser has, read from its sources. The rehearsal holds this reading against the parser."""

from __future__ import annotations

import enum
import functools
import re
from typing import Iterator, NamedTuple

_LITERAL = r"""["'](--?[A-Za-z][\w-]*)["']"""


class Takes(enum.Enum):
    NOTHING = enum.auto()
    TRUE_OR_FALSE = enum.auto()
    ONE = enum.auto()
    SEVERAL = enum.auto()


class Option(NamedTuple):
    name: str  # the first long one, without its dashes
    takes: Takes = Takes.ONE
    negates: str | None = None  # the switch that it turns off


@functools.lru_cache(maxsize=2)
def declared(source: str, has_opposites: bool) -> dict[str, Option]:
    """By each spelling, with its dashes. With `has_opposites`, --disable-x turns --enable-x off, and the reverse."""
    code = re.sub(r'(?s:""".*?""")|(?m:^ *#.*)', "", source)
    found = {flag: Option(flag[2:]) for flag in re.findall(_LITERAL, code) if flag.startswith("--")}
    negations: dict[str, Option] = {}
    single = re.findall(r"""\bdel \w+\[["'](\w+)["']\]\[["']nargs["']\]""", code)  # lists, whatever their type says
    for spellings, typed, is_paired in _declarations(code):
        name = next((flag[2:] for flag in spellings if flag.startswith("--")), spellings[0])
        takes = Takes.ONE if name.replace("-", "_") in single else typed
        found.update(dict.fromkeys(spellings, Option(name, takes)))
        if is_paired:
            negations.update((flag, Option(flag[2:], takes, name)) for flag in _negations(name, has_opposites))
    return {**negations, **found}


def _negations(name: str, has_opposites: bool) -> Iterator[str]:
    yield f"--no-{name}"
    verb, __, rest = name.partition("-")
    if has_opposites and verb in ("enable", "disable"):
        yield f"--{'disable' if verb == 'enable' else 'enable'}-{rest}"


def _declarations(code: str) -> Iterator[tuple[list[str], Takes, bool]]:
    """Each flag's spellings, what it takes, and whether it has a negation."""
    annotations = _fields(code)
    for call in map(_arguments, code.split("add_argument(")[1:]):
        spellings = re.match(rf"(?:\s*{_LITERAL},?)+", call)
        if not spellings:
            continue
        flags = re.findall(_LITERAL, spellings[0])
        if "**" in call:  # its settings follow from the field's type
            takes = _of_type(annotations.get(max(flags, key=len)[2:].replace("-", "_"), ""))
            yield flags, takes, takes is Takes.NOTHING
        else:
            yield flags, _of_call(call), "BooleanOptionalAction" in call
    for body in re.findall(r"^class \w*FrontendArgs\b.*?(?=^\S|\Z)", code, re.MULTILINE | re.DOTALL):
        for field, annotation in _fields(body).items():
            takes = _of_type(annotation)
            yield ["--" + field.replace("_", "-")], takes, takes is Takes.NOTHING


def _fields(code: str) -> dict[str, str]:
    return dict(reversed(re.findall(r"^    ([a-z]\w*): ([^=:]*)=", code, re.MULTILINE)))


def _arguments(after_bracket: str) -> str:
    depth = 1
    for bracket in re.finditer(r"[()]", after_bracket):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return after_bracket[: bracket.start()]
    return after_bracket


def _of_type(annotation: str) -> Takes:
    if re.match(r"(?i)[\s(]*(optional\[)?dict\[", annotation):  # as JSON, whatever it holds
        return Takes.ONE
    if re.search(r"\bbool\b", annotation) and not re.search(r"\bstr\b", annotation):
        return Takes.NOTHING
    return Takes.SEVERAL if re.search(r"(?i)\b(list|set|tuple)\[", annotation) else Takes.ONE


def _of_call(call: str) -> Takes:
    if re.search(r"store_(true|false)|BooleanOptionalAction", call):
        return Takes.NOTHING
    if "StoreBoolean" in call:
        return Takes.TRUE_OR_FALSE
    return Takes.SEVERAL if re.search(r"""nargs=["'][+*]""", call) else Takes.ONE
