"""The user's flags as the node's vLLM reads them, and those with which a deploy cannot work."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, NamedTuple

from .._base.errors import refuse
from .._base.json_text import mapping, parsed
from . import argv
from .dialect import Dialect, Option, Takes

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_PARTS = {
    "spec-method": "speculative-config.method",
    "spec-model": "speculative-config.model",
    "spec-tokens": "speculative-config.num_speculative_tokens",
}
_NO_PATHS = ("served-model-name", "root-path")
_ALWAYS_A_PATH = re.compile(r"ssl-(certfile|keyfile|ca-certs)|.*[-_](file|dir|path)")
_PATH_OR_HUB_NAME = re.compile(
    r"model|tokenizer|hf-config-path|generation-config|speculative-model|lora-modules"
    r"|(.*[-_])?(name[-_]or|model|tokenizer|lora|adapter)[-_]path"
)
_NO_FILE = re.compile(r"(.*[-_])?(module|class|cls|import|url|api|key)[-_]path")
# Their keys are the model's own, which looks for a file in its folder or on a hub.
_FOR_THE_MODEL = ("hf-overrides", "mm-processor-kwargs", "default-chat-template-kwargs")


class Flags(NamedTuple):
    # Under their first long names. A switch is a boolean, and the keys of a dotted flag are one mapping.
    read: dict[str, Any]
    # For the command line. They keep the user's spelling, so no misreading of ours can change what vLLM is told.
    passed: dict[str, Any]


class _Flag(NamedTuple):
    given: str
    subject: str  # what it sets
    read: tuple[str, Any]
    passed: tuple[str, Any]


def read(args: Mapping[str, Any], dialect: Dialect) -> Flags:
    flags = [_flag(given, value, dialect) for given, value in argv.normalise(args).items()]
    flags.sort(key=lambda flag: flag.read[1] is not None)  # one that is unset yields to another spelling
    refuse("vllm_args cannot be used:", [*_reserved(flags, dialect), *_conflicts(flags)])
    return Flags(_nested(dict(flag.read for flag in flags)), dict(flag.passed for flag in flags))


def _option(head: str, dialect: Dialect) -> Option:
    """argparse takes any beginning of a flag for it. One that is unknown or ambiguous is the rehearsal's to refuse."""
    word, options = head if head.startswith("-") else f"--{head}", dialect.options
    matches = {options[word]} if word in options else {options[flag] for flag in options if flag.startswith(word)}
    return matches.pop() if len(matches) == 1 else Option(head)


def _truth(value: object) -> bool | None:
    return _TRUTH.get(str(value).lower())


def _flag(given: str, value: Any, dialect: Dialect) -> _Flag:
    head, dot, keys = given.partition(".")
    option, truth = _option(head, dialect), _truth(value)
    name = option.name + dot + keys
    if dot or truth is None or option.takes in (Takes.ONE, Takes.SEVERAL):
        short = dialect.options.get(head[:2])
        if short and name == given and value is True and short.takes is Takes.ONE and head[:2] != "-O":  # as in -n2
            return _Flag(given, short.name, (short.name, head[2:]), (given, value))
        meant = None if value == "None" and option.takes is Takes.ONE else value
        return _Flag(given, _PARTS.get(name, name), (name, meant), (given, value))
    if option.takes is Takes.TRUE_OR_FALSE and value is not False:
        return _Flag(given, name, (name, truth), (given, value))
    passed = (given, True) if truth else (name, False)
    if option.negates and truth and dialect.off(option.negates):
        return _Flag(given, option.negates, (option.negates, False), passed)
    return _Flag(given, option.negates or name, (name, truth), passed)


def _reserved(flags: list[_Flag], dialect: Dialect) -> Iterator[str]:
    for flag in flags:
        name = argv.abbreviated(flag.given, argv.RESERVED)
        if name and f"--{flag.given}" not in dialect.options:
            yield f"{flag.given} is short for {name}, which does not belong there. {argv.RESERVED[name]}"


def _conflicts(flags: list[_Flag]) -> Iterator[str]:
    """vLLM would take the last, and drop the other in silence."""
    given = [flag for flag in flags if flag.read[1] is not None]
    first = {flag.subject: flag for flag in reversed(given)}
    for flag in given:
        head, __, key = flag.subject.partition(".")
        if first[flag.subject] is not flag:
            yield f"{first[flag.subject].given} and {flag.given} both set {flag.subject}. Keep one."
        elif key and head in first and ("." in flag.given or key in mapping(first[head].read[1])):
            yield f"{flag.given} cannot be given beside {first[head].given}. Put {key} into that mapping."


def _nested(flags: Mapping[str, Any]) -> dict[str, Any]:
    nested = {name: value for name, value in flags.items() if "." not in name and name not in _PARTS}
    for name, value in flags.items():
        if name not in nested and value is not None:
            head, *keys = _PARTS.get(name, name).split(".")
            nested[head] = _with(nested.get(head), keys, value if name in _PARTS else parsed(value))
    return nested


def _with(outer: object, keys: list[str], value: object) -> object:
    return {**mapping(outer), keys[0]: _with(mapping(outer).get(keys[0]), keys[1:], value)} if keys else value


def model_among(args: Mapping[str, Any], dialect: Dialect) -> tuple[str | None, dict[str, Any]]:
    """The model, if it is a word too many for the flag before it, as in `--dtype float16 MODEL`. Then the flags."""
    found = list(_surplus(args, dialect))
    if len(found) != 1:
        return None, dict(args)
    given, value, model = found[0]
    return str(model), {**args, given: value}


def _surplus(args: Mapping[str, Any], dialect: Dialect) -> Iterator[tuple[str, object, object]]:
    for given, value in args.items():
        takes = _option(argv.long_name(given).partition(".")[0], dialect).takes
        is_switch = takes in (Takes.NOTHING, Takes.TRUE_OR_FALSE) or (given.startswith("-O") and given != "-O")
        if is_switch and isinstance(value, str) and _truth(value) is None:
            yield given, True, value
        elif takes is not Takes.SEVERAL and isinstance(value, list) and len(value) == 2:
            yield given, value[0], value[1]


def unreachable(flags: Mapping[str, Any]) -> Iterator[str]:
    """Why the server would never answer our HTTP requests at its port."""
    if flags.get("uds"):
        yield "uds makes the server listen on a socket file, and not on vllm_port, where it is verified. Take it out."
    if flags.get("grpc"):
        yield "grpc makes the server speak gRPC, and it is verified over HTTP. Take it out."
    if flags.get("headless") or str(flags.get("api-server-count")) == "0":
        name = "headless" if flags.get("headless") else "api-server-count: 0"
        yield f"{name} leaves the server without an API to verify. For a server over several hosts, set vllm_replica."
    if flags.get("ssl-certfile") and str(flags.get("ssl-cert-reqs")) == "2":
        yield (
            "ssl-cert-reqs: 2 makes the server demand a certificate of each client, and the checks have none. "
            "Take it out, and use vllm_api_key or a proxy that asks for certificates."
        )


def relative_paths(model: str | None, flags: Mapping[str, Any]) -> Iterator[str]:
    """The server's working folder is emptied at each start, and no shell expands a ~."""
    for flag, value in {**flags, "model": model}.items():
        for key, text in _texts(flag, value) if flag not in _NO_PATHS else ():
            if _is_relative("" if flag in _FOR_THE_MODEL else key, text):
                yield (
                    f"{'vllm_model' if flag == 'model' else flag} names {text}, which depends on the working folder. "
                    "Write the whole path, starting with /."
                )


def _texts(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Each text within a flag's value, under the innermost name that it has."""
    if isinstance(value, list):
        for item in value:
            yield from _texts(key, item)
    elif inner := mapping(value):
        for name, item in inner.items():
            if key != "lora-modules" or name == "path":
                yield from _texts(key if key == "lora-modules" else str(name), item)
    elif isinstance(value, str):
        yield key, value.split("=", 1)[-1] if key in ("lora-modules", "prompt-adapters") else value


def _is_relative(key: str, text: str) -> bool:
    if text in ("", "None") or text.startswith("/") or "://" in text or set(text) & set("{}\n"):
        return False
    if re.match(r"(\.\.?|~\w*)/", text):
        return True
    if _PATH_OR_HUB_NAME.fullmatch(key):  # a hub's names have one slash, or two before a GGUF file
        return text in (".", "..") or text.split(" ")[0].count("/") > 1 + text.endswith(".gguf")
    if _ALWAYS_A_PATH.fullmatch(key):
        return not _NO_FILE.fullmatch(key)
    return (key == "chat-template" or key.endswith("-plugin")) and ("/" in text or text.endswith(".py"))
