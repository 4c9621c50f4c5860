"""Trials of what only some models take: images, audio and adapters."""

from __future__ import annotations

import base64
import re
import struct
import zlib
from contextlib import suppress
from typing import Any, Mapping

from ..._engine import tasks
from ..._engine.tasks import Task
from .. import samples, texts
from ..asking import Broken, Declined, Unsuitable
from .talk import (
    BRIEF,
    SPACE_MARKS,
    Talk,
    Wrong,
    owed,
)

SPOKEN = "Please open the window."  # in files/speech.wav
COLOURS = {"red": b"\xff\0\0", "green": b"\0\xc0\0", "blue": b"\0\0\xff"}


def _picture(colour: str) -> dict[str, Any]:
    """A PNG of 64 by 64 pixels."""
    rows = zlib.compress((b"\0" + COLOURS[colour] * 64) * 64)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0), b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    content = base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{content}"}}


def _with_media(talk: Talk, part: Mapping[str, Any], question: str) -> dict[str, Any]:
    return talk.chat([part, {"type": "text", "text": question}])


def _takes_in(talk: Talk, part: Mapping[str, Any], question: str) -> bool:
    without = talk.ask(talk.chat(question, 1))
    try:
        reply = talk.both(_with_media(talk, part, question))[0]
    except Declined as error:
        error.details["is_news"] = True
        raise
    if (reply.prompt_tokens or 0) <= (without.prompt_tokens or 0):
        raise Unsuitable(f"the prompt has {reply.prompt_tokens} tokens with it and without. It answers {reply}")
    return True


def _sound(talk: Talk) -> dict[str, Any]:
    sound = {"data": base64.b64encode(talk.subject.speech).decode(), "format": "wav"}
    return {"type": "input_audio", "input_audio": sound}


def image(talk: Talk) -> bool:
    return _takes_in(talk, _picture("red"), "Describe this picture.")


def colours(talk: Talk) -> bool:
    question = "Which colour fills this picture? Answer in one word."
    answers = {each: talk.ask(_with_media(talk, _picture(each), question)) for each in COLOURS}
    shown = [colour in re.findall(r"\w+", reply.content.lower()) for colour, reply in answers.items()]
    if sum(shown) < 2:  # a model that sees nothing may always name the same one
        raise Unsuitable(f"shown a red and a blue picture, it answers {answers['red']} and {answers['blue']}")
    return all(shown)


def audio(talk: Talk) -> bool:
    try:
        return _takes_in(talk, _sound(talk), "What is said here?")
    except Broken as error:  # vLLM's own image lacks the libraries for sound
        raise Unsuitable(str(error), is_news=True) from error


def words(talk: Talk) -> bool:
    try:
        reply = talk.ask(_with_media(talk, _sound(talk), "Write down what is said here."))
    except Broken as error:
        raise Unsuitable(str(error)) from error
    return _heard(talk, reply.content)


def _heard(talk: Talk, text: str) -> bool:
    words = re.findall(r"\w{4,}", SPOKEN.lower())
    return talk.firmly([word in text.lower() for word in words], f"for {SPOKEN!r} it writes {text[:200]!r}")


def transcripts(talk: Talk) -> bool:
    request = {**tasks.SMALLEST[Task.TRANSCRIBE], "sound": talk.subject.speech}
    with owed("a client sends speech"):
        plain = talk.asker.send(request)["body"]
    text = plain.get("text") if isinstance(plain, dict) else None
    if not isinstance(text, str) or SPACE_MARKS.search(text):
        raise Wrong(f"for {SPOKEN!r} a client gets {str(plain)[:200]}")
    with suppress(Declined):  # not every model can stream
        streamed = talk.asker.send({**request, "body": {**request["body"], "stream": "true"}})
        if streamed["events"] and re.findall(r"\w+", streamed["text"]) != re.findall(r"\w+", text):
            raise Unsuitable(f"a stream gives {streamed['text'][:200]!r}, and the plain answer {text[:200]!r}")
    return _heard(talk, text)


def adapter(talk: Talk, name: str) -> bool:
    with owed("a client asks for it"):
        reply = talk.both({"model": name, "prompt": texts.SHORT[0], "max_tokens": BRIEF // 3})[0]
    prompts = [window.prompt for window in texts.FOR_ADAPTERS]
    base, own = talk.asker.complete(prompts, 1), talk.asker.complete(prompts, 1, model=name)
    talk.adapters[name] = dict(zip(prompts, own))
    lost = samples.loss(zip(base, own, (window.sequel for window in texts.FOR_ADAPTERS)))
    if lost > samples.ADAPTERS_LOSS:
        raise Wrong(
            f"it predicts real text far worse than the model alone, by {lost:.2g} nats a token. "
            f"After {texts.SHORT[0]!r}, a client gets {reply}",
            may_be_meant=True,
        )
    return True
