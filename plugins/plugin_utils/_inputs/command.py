"""Puts what `vllm_command` says into a module's options, beside what the other variables say."""

from __future__ import annotations

from typing import Any, Container, Mapping

from ansible.module_utils.common.validation import check_type_dict

from ...module_utils._base.errors import FleetError
from ...module_utils._engine import argv
from .command_parsing import Command, environment, flag_name, parse, subject
from .command_words import refusal

_DEFAULTS = {"host": "127.0.0.1", "port": "8000"}


def for_interpreter(options: Mapping[str, Any]) -> dict[str, Any]:
    """For options with `command`, `python` and `env`."""
    command, rest = _take(options)
    return {**rest, **_interpreter(command, rest)} if command else rest


def for_probe(options: Mapping[str, Any]) -> tuple[dict[str, Any], Command]:
    """With `model` and `args` too. An empty `model` stays, since it says that nothing is served."""
    command, rest = _take(options)
    if command is None:
        return rest, Command()
    served = {} if rest.get("model") == "" else _served(command, rest)
    return {**rest, **_interpreter(command, rest), **served}, command


def for_stage(options: Mapping[str, Any], inventory: Container[str]) -> dict[str, Any]:
    """With `server` too. `inventory` has the names of the variables that the user has set for this host."""
    command, rest = _take(options)
    if command is None:
        return rest
    server = rest.get("server")
    if server:
        rest["server"] = {**server, **_served(command, server), **_address(command, server, inventory)}
    else:  # for `model:` targets
        rest["model"] = _served(command, rest)["model"]
    return {**rest, **_interpreter(command, rest)}


def _take(options: Mapping[str, Any]) -> tuple[Command | None, dict[str, Any]]:
    rest = dict(options)
    given = rest.pop("command", None)
    if "env" in rest:
        rest["env"] = environment(rest["env"], "vllm_env")
    return None if given in (None, "") else parse(given), rest


def _twice(what: str, variable: str) -> FleetError:
    return refusal(f"sets {what}, and so does {variable}. Keep one.")


def flags_of(options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(check_type_dict(options.get("args") or {}))
    except TypeError as error:
        raise FleetError(
            "vllm_args is no mapping. Write `name: value`, or put a list of words in vllm_command."
        ) from error


def _interpreter(command: Command, options: Mapping[str, Any]) -> dict[str, Any]:
    python, env = options.get("python"), options.get("env", {})
    if python and command.python not in (None, python):
        raise _twice("the interpreter", "vllm_python")
    if both := sorted(set(env) & set(command.env)):
        raise _twice(", ".join(both), "vllm_env")
    return {"python": python or command.python or command.likely_python, "env": {**env, **command.env}}


def _served(command: Command, options: Mapping[str, Any]) -> dict[str, Any]:
    model, args = options.get("model"), flags_of(options)
    if model and "model" in command.own:
        raise _twice("the model", "vllm_model")
    theirs = {subject(flag_name(flag)) for flag in command.args}
    if both := sorted(theirs & {subject(name) for name in argv.normalise(args)}):
        raise _twice(", ".join(both), "vllm_args")
    return {"model": model or command.own.get("model"), "args": {**args, **command.args}}


def _address(command: Command, server: Mapping[str, Any], inventory: Container[str]) -> dict[str, Any]:
    """The variables may repeat the command, since a load balancer's hooks read them."""
    address = {name: command.own[name] for name in _DEFAULTS if name in command.own}
    for name, value in address.items():
        given = str(server.get(name, value))
        if given != value and (given != _DEFAULTS[name] or f"vllm_{name}" in inventory):
            raise refusal(f"has --{name} {value}, and vllm_{name} is {given}. Keep one.")
    return address
