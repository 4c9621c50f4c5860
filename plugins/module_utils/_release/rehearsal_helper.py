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


def parse(argv: list[str]) -> None:
    original = argparse.ArgumentParser.parse_args

    def parse_args(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        namespace = original(self, *args, **kwargs)
        if hasattr(namespace, "port"):
            raise Parsed(namespace)
        return namespace

    argparse.ArgumentParser.parse_args = parse_args  # type: ignore[method-assign]
    argparse.ArgumentParser.print_usage = lambda *args: None  # type: ignore[method-assign]
    argparse.ArgumentParser.error = reject  # type: ignore[method-assign,assignment]
    sys.argv = argv
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except Parsed as parsed:
        validate(parsed.args[0])
    else:
        raise ValueError(f"{argv[0]} ended without reading its arguments")


def reject(parser: argparse.ArgumentParser, message: str) -> None:
    raise ValueError(f"{message}. Correct vllm_args, or add the pack that brings this flag.")


def validate(args: argparse.Namespace) -> None:
    """What vLLM checks only after parsing, through the modules that its entry point has imported."""
    cli = sys.modules.get("vllm.entrypoints.openai.cli_args")
    if cli and hasattr(cli, "validate_parsed_serve_args"):
        cli.validate_parsed_serve_args(args)
    parsers = getattr(sys.modules.get("vllm.entrypoints.openai.tool_parsers"), "ToolParserManager", None)
    if parsers and getattr(args, "enable_auto_tool_choice", False):
        if getattr(args, "tool_parser_plugin", None):
            parsers.import_tool_parser(args.tool_parser_plugin)
        parsers.get_tool_parser(args.tool_call_parser)


def trials(request: dict[str, Any]) -> Iterator[tuple[str, Callable[[Any], object], Any]]:
    yield from ((f"compiling {path}", compile_file, path) for path in request["compile"])
    yield from ((f"reading the model {path}", read_model, path) for path in request["models"])
    yield from ((f"importing {name}", importlib.import_module, name) for name in request["imports"])
    if request["argv"]:
        yield "reading the server's flags", parse, request["argv"]


def main() -> None:
    question, answer = sys.argv[1:]
    with open(question, encoding="utf-8") as stream:
        request = json.load(stream)
    sys.modules.update(dict.fromkeys(request["removed"]))
    problems: list[str] = []

    def report(doing: str | None) -> None:
        """Before each trial, since one may crash the interpreter."""
        with open(answer, "w", encoding="utf-8") as stream:
            json.dump({"doing": doing, "problems": problems}, stream)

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
