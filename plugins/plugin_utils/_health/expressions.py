"""JMESPath, with the few functions that judging a model's answer needs."""

from __future__ import annotations

import json
import re
import zlib
from typing import Any

import jmespath
from jmespath import functions
from jmespath.exceptions import JMESPathError

from ...module_utils._base.errors import FleetError


def is_garbage(text: str) -> bool:
    """Whether text is what a broken kernel gives: nothing, a few repeated tokens, no words, or invalid characters."""
    visible = "".join(text.split())
    if not visible or visible.count("\ufffd") > 2:
        return True
    if sum(map(str.isalnum, visible)) < len(visible) / 3:
        return True
    data = visible.encode(errors="replace")
    return bool(re.fullmatch(r"(.{1,8}?)\1{4,}.{0,8}", visible)) or len(zlib.compress(data)) < len(data) / 4


class _Functions(functions.Functions):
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


_OPTIONS = jmespath.Options(custom_functions=_Functions())


def _unknown_functions(node: Any) -> list[str]:
    if not isinstance(node, dict):
        return []
    own = node["type"] == "function_expression" and node["value"] not in _Functions.FUNCTION_TABLE
    below = [name for child in node["children"] for name in _unknown_functions(child)]
    return [node["value"], *below] if own else below


def problem(expression: object) -> str | None:
    """Why this is no expression, if it is none."""
    if not isinstance(expression, str):
        return f"{expression!r} is not a JMESPath expression. Quote it."
    try:
        unknown = _unknown_functions(jmespath.compile(str(expression)).parsed)
    except JMESPathError as error:
        return f"{error}\nNumbers and booleans go in backticks, strings in single quotes."
    return f"{expression!r} calls {unknown[0]}(), which does not exist." if unknown else None


def evaluate(expression: str, document: object) -> Any:
    try:
        return jmespath.search(str(expression), document, _OPTIONS)
    except (ValueError, TypeError, re.error) as error:  # JMESPath's own errors are ValueErrors
        raise FleetError(str(error)) from error
