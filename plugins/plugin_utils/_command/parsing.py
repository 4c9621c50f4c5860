"""What a server's command line says: its environment, interpreter, model and flags."""

from __future__ import annotations

import json
import posixpath
import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Deque, Dict, Iterator, Optional

from ...module_utils._base.errors import FleetError
from ...module_utils._engine import argv, traits
from .words import Word, refusal, split

_PREFIXES = ("env", "exec", "export", "nohup")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
_FLAG = re.compile(r"(--?[A-Za-z][^=\s]*)(?:=(.*))?", re.DOTALL)
_API_SERVER = "vllm.entrypoints.openai.api_server"
_COMMAND_LINES = ("vllm.entrypoints.cli.main", "vllm.scripts")  # what the program `vllm` runs
_OWN_VARIABLES = ("model", "host", "port")
_SECRETS = {traits.API_KEY: "vllm_api_key", "HF_TOKEN": "vllm_secret_env", "HUGGING_FACE_HUB_TOKEN": "vllm_secret_env"}


@dataclass
class Command:
    env: Dict[str, str] = field(default_factory=dict)
    python: Optional[str] = None  # if the command gives its path
    likely_python: Optional[str] = None  # if it only hints at one
    own: Dict[str, str] = field(default_factory=dict)  # the model, the host and the port
    args: Dict[str, Any] = field(default_factory=dict)


def parse(given: object) -> Command:
    words, command = deque(split(given)), Command()
    _take_environment(words, command)
    takes_model = _take_program(words, command)
    if any(word.starts_line and not _FLAG.fullmatch(word) for word in words):
        raise refusal("has a second command. Remove it, or end the line before it with a backslash.")
    if takes_model and words and not words[0].startswith("-"):
        command.own["model"] = str(words.popleft())
    seen = set(command.own)
    for flag, values in _flags(words):
        is_own = flag.lstrip("-") in _OWN_VARIABLES
        name = flag.lstrip("-") if is_own else flag_name(flag)
        if subject(name) in seen:
            raise refusal(f"sets {subject(name)} twice. Keep one.")
        seen.add(subject(name))
        if not is_own:
            command.args[flag] = [*map(_value, values)] if values[1:] else _value(values[0]) if values else True
        elif len(values) == 1 and values[0]:
            command.own[name] = values[0]
        else:
            raise refusal(f"gives {flag} {len(values)} values. Give it one. A model belongs right after `serve`.")
    if not re.fullmatch(r"\d{1,5}", command.own.get("port", "0"), re.ASCII):
        raise refusal(f"has --port {command.own['port']}. Give a number from 1 to 65535.")
    return command


def flag_name(flag: str) -> str:
    """The same for each way to spell it."""
    try:
        (name,) = argv.normalise({flag: True})
    except FleetError as error:
        raise refusal(f"cannot be used: {error.problems[0]}") from error
    return name


def subject(name: str) -> str:
    """A flag and its opposite set the same thing."""
    return re.sub("^no-", "", name)


def _take_environment(words: Deque[Word], command: Command) -> None:
    while words and ((assignment := _ASSIGNMENT.fullmatch(words[0])) or words[0] in _PREFIXES):
        words.popleft()
        if not assignment:
            continue
        name, value = assignment.groups()
        if name in _SECRETS:
            raise refusal(f"sets {name}, which would be stored in the release. Set it with {_SECRETS[name]}.")
        if name in command.env:
            raise refusal(f"sets {name} twice. Keep one.")
        command.env[name] = value


def _take_program(words: Deque[Word], command: Command) -> bool:
    """Returns whether the model may follow without a flag."""

    def take() -> str:
        return str(words.popleft()) if words else ""

    program = take()
    folder, name = posixpath.split(program)
    module = _COMMAND_LINES[0] if name == "vllm" else None
    if module and folder:
        command.likely_python = f"{folder}/python3"
    elif re.fullmatch(r"python[\d.]*", name):
        command.python, command.likely_python = (program, None) if folder else (None, name if name[7:] else None)
        option = take()
        option = take() if option == "-u" else option  # the server's output is never buffered
        module = take() if option == "-m" else None
    if module == _API_SERVER or (module in _COMMAND_LINES and take() == "serve"):
        if folder and not posixpath.isabs(folder):
            raise refusal(f"runs {program}, which depends on the working folder. Write the whole path.")
        return module != _API_SERVER
    found = f"the program {re.split('[ =]', program)[0]}" if program else "no program"
    raise refusal(
        f"has {found}, and does not start vLLM's server with it. After any NAME=value, it must go on with "
        f"`vllm serve` or `python3 -m {_API_SERVER}`. A list needs one item for each word."
    )


def _flags(words: Deque[Word]) -> Iterator[tuple[str, list[str]]]:
    flag = "the program"
    while words:
        found = _FLAG.fullmatch(words.popleft())
        if not found:
            raise refusal(
                f"has a word after {flag} that is neither a flag nor its value. A value with spaces needs quotes, "
                "and a list needs one item for each word."
            )
        flag, attached = found.groups()
        values = [] if attached is None else [attached]
        while attached is None and words and not re.match(r"--|-[A-Za-z]", words[0]):
            values.append(str(words.popleft()))
        yield flag, values


def _value(text: str) -> object:
    """As it would stand in vllm_args, so that both give one release. A number must come back as it was written."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_number = type(value) in (int, float) and json.dumps(value) == text and text[-1].isdigit()
    return value if is_number or isinstance(value, dict) else text
