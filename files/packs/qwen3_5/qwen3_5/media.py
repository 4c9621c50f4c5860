"""Refuses images, audio and video for a model that is served without its encoders."""

from __future__ import annotations

from typing import Any


def refusal(messages: list[dict[str, Any]], model_config: Any) -> str | None:
    """Why these chat messages cannot be answered, if they cannot. Nothing that they link to is fetched."""
    if model_config.is_multimodal_model:
        return None
    for index, message in enumerate(messages):
        content = message.get("content")
        if content is None or isinstance(content, str):
            continue
        message["content"] = list(content)  # pydantic gives an iterator, and vLLM reads it next
        for part in message["content"]:
            if part.get("type") not in ("text", "refusal"):
                return (
                    f"messages[{index}] has a part of type {part.get('type')!r}, but this server runs the text model "
                    "only. Send the request without images, audio or video."
                )
    return None
