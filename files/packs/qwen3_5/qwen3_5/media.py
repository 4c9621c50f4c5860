"""Takes the images out of a chat request before vLLM reads it, and puts them into the prompt's tokens afterwards.

Audio and video are refused. So are images for any model that is served without an encoder.
"""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import sources
from .config import Qwen35Config
from .decoding import decode
from .layout import KEY, Placed
from .sources import BadImage
from .steps import Picture
from .vision_config import Vision

LOW_DETAIL_PIXELS = 512 * 512  # as in OpenAI's API

# Streams go on while a file is decoded, and few decoded files are in memory at once.
_decoders = ThreadPoolExecutor(2, "qwen3_5-images")


class Media:
    """The images of one request. A ValueError from any method is the client's mistake."""

    def __init__(self, request: Any, model_config: Any, tokenizer: Any) -> None:
        self._request, self._model_config, self._tokenizer = request, model_config, tokenizer
        config = model_config.hf_config
        self._is_qwen = isinstance(config, Qwen35Config)  # for others, vLLM puts a newline between parts
        self._vision: Vision | None = config.vision if self._is_qwen else None
        self.pictures: list[Picture] = []

    async def take(self) -> None:
        """Makes one text of each message's parts, as Qwen's template would, with a mark for each image."""
        if self._model_config.is_multimodal_model:
            return
        for index, message in enumerate(self._request.messages):
            content = message.get("content")
            if content is None or isinstance(content, str):
                continue
            parts = message["content"] = list(content)  # pydantic gives an iterator, and vLLM reads it next
            if self._is_qwen or any(part.get("type") not in ("text", "refusal") for part in parts):
                message["content"] = "".join([await self._text(part, index, n) for n, part in enumerate(parts)])

    def place(self, prompt: list[int]) -> tuple[list[int], dict[str, Any]]:
        """The prompt with each mark grown to its picture's tokens, and the `multi_modal_data` that goes with it."""
        vision = self._model_config.hf_config.vision
        places = [n + 1 for n, three in enumerate(zip(prompt, prompt[1:], prompt[2:])) if three == vision.marks]
        if len(places) != len(self.pictures):
            raise ValueError(
                f"The request has {len(self.pictures)} images, and its prompt has {len(places)} places for one. "
                f"Remove {self._marks(vision)} from the texts, and use a chat template that shows each message once."
            )
        tokens, placed = list(prompt), []
        for place, picture in zip(places, self.pictures):
            start = place + len(tokens) - len(prompt)
            tokens[start : start + 1] = [prompt[place]] * picture.tokens
            placed.append(Placed(start, picture))
        return tokens, {KEY: placed}

    async def _text(self, part: dict[str, Any], index: int, number: int) -> str:
        kind = part.get("type")
        if kind in ("text", "refusal"):
            if not isinstance(text := part.get(kind), str):
                raise ValueError(f"messages[{index}].content[{number}] has no {kind}. Give it as a string.")
            return text
        if self._vision is None:
            raise ValueError(
                f"messages[{index}] has a part of type {kind!r}, but this server runs the text model only. "
                "Send the request without images, audio or video."
            )
        if kind != "image_url":
            raise ValueError(
                f"messages[{index}] has a part of type {kind!r}, but this server takes only 'text' and 'image_url'. "
                "Send the request without audio, video or files."
            )
        marks = self._marks(self._vision)
        self._require_options(self._vision)
        try:
            self.pictures.append(await _picture(part.get("image_url"), self._vision))
        except BadImage as error:
            raise ValueError(f"The image in messages[{index}].content[{number}] {error}") from None
        self._require_room()
        numbered = (getattr(self._request, "chat_template_kwargs", None) or {}).get("add_vision_id")
        return f"Picture {len(self.pictures)}: {marks}" if numbered else marks

    def _marks(self, vision: Vision) -> str:
        names = self._tokenizer.convert_ids_to_tokens(list(vision.marks))
        if None in names or self._tokenizer.encode("".join(names), add_special_tokens=False) != list(vision.marks):
            raise ValueError(
                f"This server cannot take images: its tokenizer lacks the special tokens {list(vision.marks)}, which "
                "the model's config.json names for them. Deploy it with the model's own tokenizer."
            )
        return "".join(names)

    def _require_options(self, vision: Vision) -> None:
        if len(self.pictures) == vision.per_request:
            raise ValueError(f"This server takes at most {vision.per_request} images in a request. Send fewer.")
        for option in ("use_beam_search", "truncate_prompt_tokens"):  # they would lose the pictures
            if getattr(self._request, option, None):
                raise ValueError(f"{option} cannot be used with images. Send the request without it.")

    def _require_room(self) -> None:
        """Early, so that a request cannot fill the memory with pictures."""
        tokens, limit = sum(picture.tokens for picture in self.pictures), self._model_config.max_model_len
        if tokens > limit:
            raise ValueError(
                f"This model's maximum context length is {limit} tokens, and the images take at least {tokens}. "
                "Send fewer or smaller images."
            )


async def _picture(image_url: Any, vision: Vision) -> Picture:
    given = image_url if isinstance(image_url, dict) else {"url": image_url}
    if not isinstance(given.get("url"), str):
        raise BadImage('has no URL. Write {"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}.')
    if given.get("detail") not in (None, "auto", "high", "original", "low"):
        raise BadImage(f"has the detail {given['detail']!r}. Choose auto, high or low.")
    if given.get("detail") == "low":
        vision = vision._replace(max_pixels=min(vision.max_pixels, LOW_DETAIL_PIXELS))
    data = await sources.read(given["url"])
    return await asyncio.get_running_loop().run_in_executor(_decoders, decode, data, vision)
