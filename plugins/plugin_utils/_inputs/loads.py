"""Reads vllm_load, and the file of requests that it may name."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Mapping

from ansible.module_utils.common import validation

from ...module_utils._base.errors import FleetError
from ...module_utils._records.calls import Line
from ...module_utils._verify import texts
from ...module_utils._verify.load import MOST_AT_ONCE, Load
from . import text

MOST = {
    "prompt_tokens": 1 << 21,
    "concurrency": MOST_AT_ONCE,
    "requests": 10_000,
    "max_tokens": 1 << 16,
    "timeout": 86400,
}
FILE_BYTES = 32 << 20
_PATHS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "documents": "/v1/rerank",
    "input": "/v1/embeddings",
}


def settings(given: object) -> Load | None:
    """Without the file's content."""
    try:
        return _settings(given)
    except TypeError as error:
        raise FleetError(f"vllm_load is {given!r}: {error}. Correct it.") from error


def _settings(given: object) -> Load | None:
    if not isinstance(given, Mapping):
        try:
            return Load() if given not in (None, "") and validation.check_type_bool(given) else None
        except TypeError:
            raise TypeError(f"it must be true, false, or a mapping with {', '.join(MOST)} or file") from None
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in (*MOST, "file"):
            raise TypeError(f"{name} is none of {', '.join(MOST)} and file")
        if value is None:
            continue
        if name != "file" and not (str(value).isdecimal() and 1 <= int(value) <= MOST[name]):
            raise TypeError(f"{name} must be a whole number from 1 to {MOST[name]}")
        values[name] = str(value) if name == "file" else int(value)
    if "file" in values and {"prompt_tokens", "max_tokens"} & set(values):
        raise TypeError("a file's requests have their own lengths, so prompt_tokens and max_tokens do not go with it")
    return Load(**values)


def refuse_unfit(load: Load, flags: Mapping[str, Any]) -> None:
    """What no server with these flags can be sent, whatever its tokenizer."""
    wanted, limit, least = load.prompt_tokens, str(flags.get("max-model-len")), len(texts.ledger(0, "").split())
    if wanted and wanted <= least:
        raise FleetError(f"Prompts of {wanted} tokens cannot be made. Raise prompt_tokens in vllm_load to 100 or more.")
    if wanted and limit.isdecimal() and texts.FILLED * wanted > int(limit):
        raise FleetError(
            f"Prompts of {wanted} tokens exceed the max_model_len of {limit}. Lower prompt_tokens in vllm_load."
        )


def with_lines(load: Load, find: Callable[[str], str]) -> Load:
    if load.file is None:
        return load
    path = Path(find(load.file))
    content = text.read(path, FILE_BYTES, "Keep a sample of its requests.")
    numbered = [(number, line) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    if not 0 < len(numbered) <= MOST["requests"]:
        raise FleetError(f"{path} has {len(numbered)} requests. Give vllm_load from 1 to {MOST['requests']}.")
    lines = []
    for number, line in numbered:
        try:
            lines.append(_line(number, json.loads(line, parse_constant=_refuse_constant)))
        except (ValueError, RecursionError) as error:
            what = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise FleetError(f"{path}, line {number}: {what}. Write one JSON request on each line.") from None
    return replace(load, lines=lines[: load.requests])


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON")


def _line(number: int, entry: object) -> Line:
    """A bare body, or one under `body` with its `path`, or with its `url` as in OpenAI's batch files."""
    body = entry.get("body", entry) if isinstance(entry, dict) else None
    if not (isinstance(entry, dict) and isinstance(body, dict)):
        raise ValueError("the request is no JSON object")
    named = (entry.get("path") or entry.get("url")) if "body" in entry else None
    path = named or next((path for key, path in _PATHS.items() if key in body), None)
    if path is None:
        raise ValueError(f"the request has none of {', '.join(_PATHS)}, and no path")
    if not (
        isinstance(path, str) and path.startswith("/") and path.isascii() and path.isprintable() and " " not in path
    ):
        raise ValueError(f"{path!r} is no path on the server, such as /v1/completions")
    needed = next((key for key, known in _PATHS.items() if known == path), None)
    if needed and not (body.get(needed) and isinstance(body[needed], (list, str) if needed != "messages" else list)):
        raise ValueError(f"{path} needs {needed}, as a list{' or a text' * (needed != 'messages')} that is not empty")
    if "body" in entry and entry.get("method", "POST") != "POST":
        raise ValueError("only POST can be sent")
    return Line(number, path, body)
