"""What a server's command line says: its environment, interpreter, model and flags."""

from __future__ import annotations

import json
import posixpath
import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Collection, Deque, Dict, Iterator, Mapping, Optional, Sequence

from ansible.module_utils.common.validation import check_type_dict

from ...module_utils._base.errors import FleetError
from ...module_utils._engine import argv, traits
from ...module_utils._model.patched import SERVED_NAME
from . import run_line
from .command_words import Word, refusal, split

VARIABLES = ("vllm_runtime", "vllm_python", "vllm_env", "vllm_model", "vllm_args", "vllm_host", "vllm_port")
_PREFIXES = ("env", "exec", "export", "nohup")
_CONTAINER = ("command", "args", "env")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
_FLAG = re.compile(r"(--?[A-Za-z][^=\s]*)(?:=(.*))?", re.DOTALL)
_NO_MODEL = re.compile(rf"-|\w+=|(serve|{'|'.join(_PREFIXES)}) |(\S*/)?(vllm \w|(python[\d.]*|(ba)?sh) )")
_API_SERVER = "vllm.entrypoints.openai.api_server"
_COMMAND_LINES = ("vllm.entrypoints.cli.main", "vllm.scripts")  # what the program `vllm` runs
_SECRETS = {traits.API_KEY: "vllm_api_key", "HF_TOKEN": "vllm_secret_env", "HUGGING_FACE_HUB_TOKEN": "vllm_secret_env"}


@dataclass
class Command:
    env: Dict[str, str] = field(default_factory=dict)
    python: Optional[str] = None  # if the command gives its path
    likely_python: Optional[str] = None  # if it only hints at one
    own: Dict[str, str] = field(default_factory=dict)  # the model, the host and the port
    args: Dict[str, Any] = field(default_factory=dict)
    runtime: Dict[str, Any] = field(default_factory=dict)  # if it runs an image
    served_as: Optional[str] = None  # the model's path in that container, by which clients call it

    def added_to(self, variable: str, value: Any, is_chosen: bool) -> Any:
        """The value of one of VARIABLES, with what this says. It `is_chosen` unless it is only the default."""
        name = variable.removeprefix("vllm_")
        if name == "runtime" and self.runtime:
            _refuse_twice(["the runtime"] if {"lock", "options", *self.runtime} & set(value or {}) else [], variable)
            return {**(value or {}), **self.runtime}
        if name == "python":
            _refuse_twice(["the interpreter"] if value and self.python not in (None, value) else [], variable)
            return value or self.python or self.likely_python
        if name == "env":
            _refuse_twice(set(value) & set(self.env), variable)
            return {**value, **self.env}
        if name == "args":
            theirs = {subject(flag_name(flag)) for flag in self.args}
            _refuse_twice(theirs & set(map(subject, argv.normalise(value))), variable)
            flags = {**value, **self.args}
            is_named = not self.served_as or argv.value_of(flags, SERVED_NAME)
            return flags if is_named else {**flags, SERVED_NAME: self.served_as}
        if name not in self.own:
            return value
        if name == "model":
            _refuse_twice(["the model"] if value else [], variable)
        elif is_chosen and str(value) != self.own[name]:  # it may repeat the command, for a load balancer's hooks
            said = f"listens on {self.own[name]}" if self.runtime else f"has --{name} {self.own[name]}"
            raise refusal(f"{said}, and {variable} is {value}. Keep one.")
        return self.own[name]


def _refuse_twice(names: Collection[str], variable: str) -> None:
    if names:
        raise refusal(f"sets {', '.join(sorted(names))}, and so does {variable}. Keep one.")


def environment(given: object, variable: str) -> dict[str, Any]:
    """From a mapping, or from a list of `name` and `value`, as in a container's manifest."""
    if not isinstance(given, list):
        try:
            return dict(check_type_dict(given or {}))
        except TypeError as error:
            raise FleetError(f"{variable} is no mapping, and no list of `name` and `value`. Correct it.") from error
    env = {}
    for number, item in enumerate(given, 1):
        if not (isinstance(item, Mapping) and set(item) - {"value"} == {"name"}):
            raise FleetError(f"Item {number} of {variable} must have a `name` and a `value`, and nothing else.")
        if str(item["name"]) in env:
            raise FleetError(f"{variable} sets {item['name']} twice. Keep one.")
        env[str(item["name"])] = "" if item.get("value") is None else item["value"]
    return env


def _words(given: object) -> list[Word]:
    """A container's `command`, `args` and `env` are one command line."""
    if not (isinstance(given, Mapping) and given and set(given) <= set(_CONTAINER)):
        return split(given)
    env = environment(given.get("env"), "The env of vllm_command")
    assignments = [f"{name}={value}" for name, value in env.items()]
    program, arguments = split(given.get("command") or []), split(given.get("args") or [])
    return [*split(assignments), *(program or _of_image(arguments)), *arguments]


def _of_image(arguments: Sequence[Word]) -> list[Word]:
    """vLLM's image runs `serve`, which takes the model first."""
    return [Word("serve")] if arguments and not _NO_MODEL.match(" ".join(arguments[:2]) + " ") else []


def parse(given: object) -> Command:
    words, command = deque(_words(given)), Command()
    _take_environment(words, command)
    if container := run_line.take(words):
        if command.env:
            raise refusal(f"sets {', '.join(command.env)} for {container.engine}, and not for the server. Use -e.")
        _take_environment(words, command)
        words.extendleft([] if container.has_entrypoint else _of_image(list(words)) if words else [Word("serve")])
    takes_model = _take_program(words, command)
    if any(word.starts_line and not _FLAG.fullmatch(word) for word in words):
        raise refusal("has a second command. Remove it, or end the line before it with a backslash.")
    if takes_model and words and not words[0].startswith("-"):
        command.own["model"] = str(words.popleft())
    seen = set(command.own)
    for flag, values in _flags(words):
        own = "model" if flag == "--model" else argv.abbreviated(flag.lstrip("-"), ("host", "port"))
        name = own or flag_name(flag)
        if own and len(values) == 2:
            words.appendleft(Word(values.pop()))
        if takes_model and "model" not in {*seen, own} and words and not words[0].startswith("-"):
            command.own["model"] = str(words.popleft())  # only the node can tell one that follows another flag's value
            seen.add("model")
        if subject(name) in seen:
            raise refusal(f"sets {subject(name)} twice. Keep one.")
        seen.add(subject(name))
        if not own:
            command.args[flag] = [*map(_value, values)] if values[1:] else _value(values[0]) if values else True
        elif len(values) == 1 and values[0]:
            command.own[name] = values[0]
        else:
            raise refusal(f"gives {flag} {len(values)} values. Give it one.")
    if container:
        _move_to_node(command, container)
    port = command.own.get("port")
    if port and not (re.fullmatch(r"\d{1,5}", port, re.ASCII) and 0 < int(port) < 65536):
        raise refusal(f"has --port {port}. Give a number from 1 to 65535.")
    return command


def _move_to_node(command: Command, container: run_line.RunLine) -> None:
    model, mounted = command.own.pop("model", None), []
    command.own = container.address(command.own)
    if model and posixpath.isabs(model):
        on_node = container.input_on_node(model, "the model")
        if on_node is None:
            raise refusal(f"has the model {model} in no volume. Put it on the node, and mount it with -v.")
        model, command.served_as, mounted = on_node, None if on_node == model else model, [on_node]
    command.own.update({"model": model} if model else {})
    for flag, value in command.args.items():
        command.args[flag], files = container.flag_on_node(flag_name(flag), value)
        mounted += files
    command.env = container.env_on_node(command.env)
    mounted += filter(None, map(command.env.get, run_line.CACHES))
    command.runtime = container.runtime(mounted, [command.args, command.env])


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
        if words.popleft() == "env" and words and words[0] == "--":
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

    if words and (words[0] == "serve" or _FLAG.fullmatch(words[0])):  # the arguments of vLLM's image
        if words[0] == "serve":
            take()
        return True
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
        f"`vllm serve`, `python3 -m {_API_SERVER}` or `docker run`. A list needs one item for each word."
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
