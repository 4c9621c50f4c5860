"""Refuses the response format that vLLM takes and then ignores."""

from __future__ import annotations

from typing import Any


def refuse_schema(request: Any) -> None:
    """A pack that enforces the schema takes it out of the request before this sees it."""
    if request.response_format is not None and request.response_format.type == "json_schema":
        raise ValueError(
            "This server cannot enforce a response_format of type json_schema. "
            "Add the pack qwen3_parsers, which does that for any model, or send the request without it."
        )
