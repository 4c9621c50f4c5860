"""JMESPath, with the few functions that judging a model's answer needs."""

from __future__ import annotations

import json
import math
import operator
import re
import zlib
from functools import lru_cache
from typing import Any, Container

from ...module_utils._base.errors import FleetError
from . import libraries

_RULE = re.compile(r"^[-=_*~+|: \t\u2500-\u257f]*$", re.MULTILINE)  # under a heading, or in a table
_LOOP = re.compile(r"(.{1,24}?)\1{4,}")
_SPACE_MARKS = re.compile("[\u0120\u010a\u2581]")  # of a tokenizer
SHORTEST_LOOP = 20  # characters, where good text stands beside it


def is_garbage(text: str) -> bool:
    """Whether text is what a broken kernel gives: nothing, a loop anywhere, no words, or invalid characters."""
    prose = _RULE.sub("", text)
    visible = "".join((prose if prose == text else prose.replace("|", "")).split())
    if not visible or visible.count("\ufffd") > 2 or _SPACE_MARKS.search(visible):
        return True
    if sum(map(str.isalnum, visible)) < len(visible) / 3:
        return True
    longest = max((len(loop[0]) for loop in _LOOP.finditer(visible)), default=0)
    if longest and (longest >= SHORTEST_LOOP or len(visible) - longest <= 8):
        return True
    data = visible.encode(errors="replace")
    return len(zlib.compress(data)) < len(data) / 4


def cosine(first: list[float], second: list[float]) -> float:
    """NaN, which fails every comparison, for vectors that have no direction or differ in length."""
    scale = math.hypot(*first) * math.hypot(*second)
    return sum(map(operator.mul, first, second)) / scale if scale and len(first) == len(second) else math.nan


@lru_cache(maxsize=None)
def _options() -> Any:
    libraries.require("jmespath")
    from jmespath import Options, functions

    class Functions(functions.Functions):
        @functions.signature({"types": ["string"]})
        def _func_lower(self, text: str) -> str:
            return text.lower()

        @functions.signature({"types": ["string"]}, {"types": ["string"]})
        def _func_matches(self, text: str, pattern: str) -> bool:
            return re.search(pattern, text) is not None

        @functions.signature({"types": ["string"]})
        def _func_from_json(self, text: str) -> Any:
            return json.loads(text)

        @functions.signature({"types": ["string"]})
        def _func_is_garbage(self, text: str) -> bool:
            return is_garbage(text)

        @functions.signature({"types": ["array-number"]}, {"types": ["array-number"]})
        def _func_cosine(self, first: list[float], second: list[float]) -> float:
            return cosine(first, second)

    return Options(custom_functions=Functions())


def _plain(value: object) -> Any:
    """JMESPath knows a type by its class's name, and Ansible hands out subclasses that even `str()` keeps."""
    return json.loads(json.dumps(value))


def _unknown_functions(node: Any, known: Container[str]) -> list[str]:
    if not isinstance(node, dict):
        return []
    own = node["type"] == "function_expression" and node["value"] not in known
    below = [name for child in node["children"] for name in _unknown_functions(child, known)]
    return [node["value"], *below] if own else below


def problem(expression: object) -> str | None:
    """Why this is no expression, if it is none."""
    if not isinstance(expression, str):
        return f"{expression!r} is not a JMESPath expression. Quote it."
    known = _options().custom_functions.FUNCTION_TABLE
    import jmespath

    try:
        unknown = _unknown_functions(jmespath.compile(_plain(expression)).parsed, known)
    except jmespath.exceptions.JMESPathError as error:
        return f"{error}\nNumbers and booleans go in backticks, strings in single quotes."
    return f"{expression!r} calls {unknown[0]}(), which does not exist." if unknown else None


def evaluate(expression: str, document: object) -> Any:
    options = _options()
    import jmespath

    try:
        return jmespath.search(_plain(expression), _plain(document), options)
    except (ValueError, TypeError, re.error) as error:  # JMESPath's own errors are ValueErrors
        raise FleetError(str(error)) from error
