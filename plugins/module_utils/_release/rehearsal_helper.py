"""Runs under the service's interpreter and account, on the staged files. Does what the server does before it serves."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import runpy
import sys
import traceback
from typing import Any, Callable, Iterator

WARNINGS: list[str] = []


class Parsed(BaseException):
    """Leaves the entry point as soon as it has read its arguments."""


def compile_file(path: str) -> None:
    with open(path, "rb") as stream:
        compile(stream.read(), path, "exec", dont_inherit=True)


def read_model(model: str) -> None:
    names = [os.path.join(model, name) for name in os.listdir(model)] if os.path.isdir(model) else [model]
    for path in filter(os.path.isfile, names):
        if path.endswith((".json", ".safetensors", ".bin", ".gguf", ".model")):
            open(path, "rb").close()


def parse(request: dict[str, Any]) -> None:
    original, argv = argparse.ArgumentParser.parse_args, request["argv"]

    def parse_args(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        namespace = original(self, *args, **kwargs)
        if hasattr(namespace, "port"):
            raise Parsed(namespace, actions(self))
        return namespace

    argparse.ArgumentParser.parse_args = parse_args  # type: ignore[method-assign]
    argparse.ArgumentParser.print_usage = lambda *args: None  # type: ignore[method-assign]
    argparse.ArgumentParser.error = reject  # type: ignore[method-assign,assignment]
    sys.argv = list(argv)
    if request["for_another_machine"]:
        assume_a_device()
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except Parsed as parsed:
        namespace, known = parsed.args
        prove_off(request["off"], namespace, known)
        validate(namespace, known)
    else:
        raise ValueError(f"{argv[0]} ended without reading its arguments")


def reject(parser: argparse.ArgumentParser, message: str) -> None:
    raise ValueError(f"{message}. Correct vllm_args, or add the pack that brings this flag.")


def actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """By flag, with those of the `serve` command."""
    found = {flag: action for action in parser._actions for flag in action.option_strings}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and "serve" in action.choices:
            found.update(actions(action.choices["serve"]))
    return found


def assume_a_device() -> None:
    """Newer parsers ask for the device while they work out their defaults, and an image is built without one."""
    if importlib.util.find_spec("vllm.platforms"):
        platform = importlib.import_module("vllm.platforms").current_platform
        if getattr(platform, "device_type", None) == "":
            platform.device_type = "cpu"


def find(name: str) -> Any:
    """What the entry point has imported under this name. Its module differs from one version to the next."""
    modules = (module for path, module in list(sys.modules.items()) if module and path.startswith("vllm."))
    return next((vars(module)[name] for module in modules if name in vars(module)), None)


def prove_off(names: list[str], args: argparse.Namespace, known: dict[str, argparse.Action]) -> None:
    for name in names:
        action = known.get(f"--{name}")
        if action is None:
            WARNINGS.append(f"vllm_args sets {name} to false, and this vLLM has no such flag. Check its spelling.")
        elif action.dest == name.replace("-", "_") and not isinstance(action, argparse._StoreFalseAction):
            value = getattr(args, action.dest, None)
            value = getattr(find("EngineArgs"), action.dest, None) if value is None else value
            if value is not False and f"--no-{name}" in known:
                raise ValueError(f"{name}: false does not turn it off in this vLLM. Write `no-{name}: true`.")
            if value is True:
                WARNINGS.append(f"vllm_args sets {name} to false, and this vLLM has no way to turn it off.")


def validate(args: argparse.Namespace, known: dict[str, argparse.Action]) -> None:
    """What vLLM checks only after parsing. Where its own check cannot be found, that is said."""
    unchecked = []
    if find("validate_parsed_serve_args"):
        find("validate_parsed_serve_args")(args)
    elif getattr(args, "chat_template", None):
        unchecked.append("chat-template")
    tool_parser = getattr(args, "enable_auto_tool_choice", False) and getattr(args, "tool_call_parser", None)
    for kind, flag, chosen in (
        ("tool", "tool-call-parser", tool_parser),
        ("reasoning", "reasoning-parser", getattr(args, "reasoning_parser", None)),
    ):
        if chosen and not has_parser(kind, chosen, args) and not getattr(known.get(f"--{flag}"), "choices", None):
            unchecked.append(flag)
    if find("validate_api_server_args"):
        find("validate_api_server_args")(args)
    WARNINGS.extend(
        f"The rehearsal found no validator for {flag} in this vLLM. A mistake in it shows only when the server starts."
        for flag in unchecked
    )


def has_parser(kind: str, name: str, args: argparse.Namespace) -> bool:
    """False if there is nobody to ask. A name that is not registered is an error."""
    manager = find(f"{kind.capitalize()}ParserManager")
    if not hasattr(manager, f"get_{kind}_parser"):
        return False
    if getattr(args, f"{kind}_parser_plugin", None):
        getattr(manager, f"import_{kind}_parser")(getattr(args, f"{kind}_parser_plugin"))
    getattr(manager, f"get_{kind}_parser")(name)
    return True


def trials(request: dict[str, Any]) -> Iterator[tuple[str, Callable[[Any], object], Any]]:
    yield from ((f"compiling {path}", compile_file, path) for path in request["compile"])
    yield from ((f"reading the model {path}", read_model, path) for path in request["models"])
    yield from ((f"importing {name}", importlib.import_module, name) for name in request["imports"])
    if request["argv"]:
        yield "reading the server's flags", parse, request


def main() -> None:
    question, answer = sys.argv[1:]
    with open(question, encoding="utf-8") as stream:
        request = json.load(stream)
    sys.modules.update(dict.fromkeys(request["removed"]))
    problems: list[str] = []

    def report(doing: str | None) -> None:
        """Before each trial, since one may crash the interpreter."""
        with open(answer, "w", encoding="utf-8") as stream:
            json.dump({"doing": doing, "problems": problems, "warnings": WARNINGS}, stream)

    for doing, trial, subject in trials(request):
        report(doing)
        try:
            trial(subject)
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.isabs(frame.filename)]
            place = "" if frames[-1].filename == __file__ else f"\nat {frames[-1].filename}:{frames[-1].lineno}"
            problems.append(f"{doing}: {''.join(traceback.format_exception_only(type(error), error)).strip()}{place}")
    report(None)
    sys.stdout.flush()
    os._exit(0)  # an import may have started threads that never end


if __name__ == "__main__":
    main()
