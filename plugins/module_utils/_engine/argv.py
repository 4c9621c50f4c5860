"""The server's command line, built from a mapping of flags."""

from __future__ import annotations

import json
import re
from typing import Any, Callable, Iterable, Iterator, Mapping

from .._base.blanking import LOGIN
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
_SECRET = ("api-key", "hf-token")
# A further name would change the command, and so restart the servers that use it.
# reading.py takes all short flags from the node's vLLM.
SHORT = {
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dcp": "decode-context-parallel-size",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "pcp": "prefill-context-parallel-size",
    "pp": "pipeline-parallel-size",
    "q": "quantization",
    "r": "node-rank",
    "sc": "speculative-config",
    "tp": "tensor-parallel-size",
}


def long_name(given: str) -> str:
    """With dashes between its words. A short flag that is not in SHORT, such as -O3, keeps its one dash."""
    head, dot, rest = given.lstrip("-").partition(".")  # newer versions take --flag.json_key
    if head in SHORT and not given.startswith("--"):
        return SHORT[head] + dot + rest
    return given if re.match(r"-[A-Za-z]\w{0,2}(\.|$)", given) else head.replace("_", "-") + dot + rest


def abbreviated(given: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `given` is, or is short for. For flags that begin with no other flag's whole name."""
    return next((name for name in names if len(given) > 1 and name.startswith(given)), None)


def value_of(flags: Mapping[str, Any], name: str) -> Any:
    """For the controller, which has no vLLM to ask about an abbreviation."""
    return next((value for given, value in normalise(flags).items() if abbreviated(given, [name])), None)


def normalise(args: Mapping[str, Any]) -> dict[str, Any]:
    """The flags as a release holds them: with dashes, and the usual short ones spelled out."""
    flags: dict[str, Any] = {}
    problems = []
    for given, value in args.items():
        name = long_name(str(given))
        if not re.fullmatch(r"-?[A-Za-z][\w.-]*", name):
            problems.append(f"{given!r} is not a flag's name. Write `name: value`.")
        elif reserved := name if name in RESERVED else abbreviated(name, _SECRET):
            problems.append(f"{given} does not belong there. {RESERVED[reserved]}")
        elif name in flags:
            problems.append(f"{name} is given twice, in two spellings. Keep one.")
        elif any("\0" in word for word in _words(name, value)):
            problems.append(f"{given} has a NUL character, which no argument can hold. Remove it.")
        elif any(LOGIN.search(word) for word in _words(name, value)):
            problems.append(
                f"{given} has a URL with a login, which would show in `ps` and in the log. "
                "Take that out, and give it in a variable of vllm_secret_env."
            )
        flags[name] = value
    refuse("vllm_args cannot be used:", problems)
    return flags


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _words(name: str, value: object) -> Iterator[str]:
    flag = name if name.startswith("-") else f"--{name}"
    is_plain = "." not in name  # a dotted flag always takes one word, as JSON
    if value is None or (is_plain and value is False):
        return
    if is_plain and value is True:
        yield flag
    elif is_plain and isinstance(value, list):
        yield from [flag, *map(_text, value)] if value else []
    else:
        # argparse takes a separate word that starts with a dash for a flag.
        yield from [f"{flag}={_text(value)}"] if _text(value).startswith("-") else [flag, _text(value)]


def switched_off(flags: Mapping[str, Any]) -> list[str]:
    return [name for name, value in flags.items() if value is False and "." not in name and name[0] != "-"]


def build(
    python: str,
    has_serve: bool,
    model: str | None,
    host: str,
    port: int,
    flags: Mapping[str, Any],
    off: Callable[[str], list[str]] = lambda name: [],
) -> list[str]:
    """`has_serve` and `off` are those of this vLLM's Dialect."""
    if has_serve:
        command = ["vllm.entrypoints.cli.main", "serve", *([model] if model else [])]
    else:
        command = ["vllm.entrypoints.openai.api_server", *(["--model", model] if model else [])]
    offs = switched_off(flags)
    words = [word for name in sorted(flags) for word in (off(name) if name in offs else _words(name, flags[name]))]
    return [python, "-m", *command, "--host", host, "--port", str(port), *words]
