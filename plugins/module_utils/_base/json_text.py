"""Text that may be JSON: a flag's value, a server's answer, a model's file."""

from __future__ import annotations

import json
from typing import Any


def parsed(value: object) -> Any:
    """The value itself, if it is no text or no JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def mapping(value: object) -> dict[str, Any]:
    """An object, which may be given as text. Anything else is an empty one."""
    found = parsed(value)
    return found if isinstance(found, dict) else {}
