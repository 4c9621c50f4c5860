"""The server's command line, built from a mapping of flags."""

from __future__ import annotations

import json
import re
from typing import Any, Iterator, Mapping

from .._base.errors import refuse

# Flags that have a variable of their own, or that must not be in an argv.
RESERVED = {
    "model": "Set vllm_model.",
    "host": "Set vllm_host.",
    "port": "Set vllm_port.",
    "api-key": "Set vllm_api_key: a flag would show in `ps` and in the log.",
    "hf-token": "Set HF_TOKEN in vllm_secret_env: a flag would show in `ps` and in the log.",
    "config": "Put its content in vllm_args, so that it is part of the release.",
}
SERVE_COMMAND = "vllm/entrypoints/cli/main.py"


def normalise(args: Mapping[str, Any]) -> dict[str, Any]:
    """The flags under their dashed names."""
    flags: dict[str, Any] = {}
    problems = []
    for given, value in args.items():
        head, dot, rest = str(given).lstrip("-").partition(".")  # newer versions take --flag.json_key
        name = head.replace("_", "-") + dot + rest
        if not re.fullmatch(r"[A-Za-z][\w.-]*", name):
            problems.append(f"{given!r} is not a flag's name. Write `name: value`.")
        elif name in RESERVED:
            problems.append(f"{given} does not belong there. {RESERVED[name]}")
        elif name in flags:
            problems.append(f"{name} is given twice, with dashes and with underscores. Keep one.")
        elif any("\0" in word for word in _words(name, value)):
            problems.append(f"{given} has a NUL character, which no argument can hold. Remove it.")
        flags[name] = value
    refuse("vllm_args cannot be used:", problems)
    return flags


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _words(name: str, value: object) -> Iterator[str]:
    if value is True:
        yield f"--{name}"
    elif isinstance(value, list):
        yield from [f"--{name}", *map(_text, value)] if value else []
    elif value is not False and value is not None:
        # argparse takes a separate word that starts with a dash for a flag.
        yield from [f"--{name}={_text(value)}"] if _text(value).startswith("-") else [f"--{name}", _text(value)]


def build(python: str, has_serve: bool, model: str | None, host: str, port: int, flags: Mapping[str, Any]) -> list[str]:
    """`has_serve` says whether this vLLM has SERVE_COMMAND, which deprecates the API server's module."""
    if has_serve:
        command = ["vllm.entrypoints.cli.main", "serve", *([model] if model else [])]
    else:
        command = ["vllm.entrypoints.openai.api_server", *(["--model", model] if model else [])]
    words = [word for name in sorted(flags) for word in _words(name, flags[name])]
    return [python, "-m", *command, "--host", host, "--port", str(port), *words]
