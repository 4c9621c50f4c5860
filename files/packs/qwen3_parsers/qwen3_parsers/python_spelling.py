"""Respells a Python list, tuple or dict as JSON. Only its strings meet Python's parser, which deep input crashes."""

from __future__ import annotations

import ast
import json
import re

# A string that is never closed matches too, or each later quote would start another search to the end.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|\b(?:True|False|None)\b|[()]|,(?=\s*[])}])""", re.DOTALL)
_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}


def as_json(text: str) -> str:
    """Whatever is neither language stays as it is, for the JSON parser to refuse. A bad string is a ValueError."""
    return _TOKEN.sub(lambda token: _JSON[token[0]] if token[0] in _JSON else _string(token[0]), text)


def _string(literal: str) -> str:
    try:
        return json.dumps(ast.literal_eval(literal))
    except SyntaxError as error:
        raise ValueError(error.msg) from error
