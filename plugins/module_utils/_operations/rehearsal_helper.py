"""Runs under the service's interpreter and account, on the staged files. Does what the server does before it serves."""

from __future__ import annotations

import argparse
import difflib
import importlib
import importlib.util
import json
import os
import pkgutil
import runpy
import ssl
import sys
import traceback
from contextlib import suppress
from typing import Any, Callable, Iterator

WARNINGS: list[str] = []


class Parsed(BaseException):
    """Leaves the entry point as soon as it has read its arguments."""


class Refused(Exception):
    """Our own finding, whose message says it all."""


def compile_file(path: str) -> None:
    with open(path, "rb") as stream:
        compile(stream.read(), path, "exec", dont_inherit=True)


def read_model(model: str) -> None:
    names = [os.path.join(model, name) for name in os.listdir(model)] if os.path.isdir(model) else [model]
    for path in filter(os.path.isfile, names):
        if path.endswith((".json", ".safetensors", ".bin", ".gguf", ".model")):
            open(path, "rb").close()


def search(folder: str) -> None:
    """Python passes over one that is closed, and takes a package from further on."""
    try:
        os.listdir(folder)
    except PermissionError:
        raise Refused(f"{folder} is closed to it. Open that folder, or set vllm_user to its owner.") from None
    except OSError:
        pass


def find_named(named: list[str]) -> None:
    if not os.access(named[1], os.R_OK):
        raise Refused(f"--{named[0]} names {named[1]}, which neither this node nor the image has. Correct vllm_args.")


def parse(request: dict[str, Any]) -> None:
    original, argv = argparse.ArgumentParser.parse_args, request["argv"]
    mistakes: list[str] = []

    def parse_args(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        known = actions(self)
        if "--port" in known:
            mistakes[:] = filter(None, (mistake(name, value, known) for name, value in request["flags"].items()))
        namespace = original(self, *args, **kwargs)
        if hasattr(namespace, "port"):
            raise Parsed(namespace, known)
        return namespace

    def reject(parser: argparse.ArgumentParser, message: str) -> None:
        raise Refused(f"{message}. {' '.join(mistakes) or 'Correct vllm_args.'}")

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
    else:
        raise Refused(f"{argv[0]} ended without reading its arguments")
    mistakes += filter(None, (stays_on(name, namespace, known) for name in request["off"]))
    if mistakes:
        raise Refused(" ".join(mistakes))
    validate(namespace, known)
    if not request["for_another_machine"]:
        load_certificates(namespace)
    for origin, template in chat_templates(namespace):
        compile_template(origin, template)


def actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """By flag, with those of the `serve` command."""
    found = dict(parser._option_string_actions)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and "serve" in action.choices:
            found.update(actions(action.choices["serve"]))
    return found


def mistake(name: str, value: object, known: dict[str, argparse.Action]) -> str | None:
    """`name` is what the collection took the flag for. The parser's own message often names only a stray word."""
    flag = name if name.startswith("-") else f"--{name}"
    if value is None or value == [] or flag.startswith("-O"):
        return None
    if flag not in known:
        whole = [each for each in known if each.startswith(flag)]
        likely = [each.lstrip("-") for each in whole[:5] or difflib.get_close_matches(flag, known, 1, 0.8)]
        advice = "Take it out of vllm_args, or add the pack that brings it."
        return f"This vLLM has no flag {name}. " + (f"Did you mean {' or '.join(likely)}?" if likely else advice)
    if known[flag].nargs == 0 and not isinstance(value, bool):
        return f"{name} is a switch. Set it to true or false."
    if known[flag].nargs is None and isinstance(value, list) and value[1:]:
        return f"{name} takes one value, and has {len(value)}. A list that is one value needs quotes."
    return None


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


def stays_on(name: str, args: argparse.Namespace, known: dict[str, argparse.Action]) -> str | None:
    """Why `name: false` is not the opposite of `name: true`."""
    flag = f"--{name}"
    action = known.get(flag)
    if action is None or action.nargs not in (0, "?"):
        return None
    if_given = argparse.Namespace()
    action(argparse.ArgumentParser(), if_given, "true" if action.nargs else [], flag)
    on, value = getattr(if_given, action.dest, None), getattr(args, action.dest, None)
    value = getattr(find("EngineArgs"), action.dest, None) if value is None else value
    spellings = [each for each in known if known[each] is action and each.startswith("--")]
    opposite = next((each[2:] for each in (f"--no-{name}", *spellings) if each in spellings and each != flag), None)
    if value is on is not None or (value is None and on is True and f"--no-{name}" in known):
        advice = f"Write `{opposite}: true`." if opposite else "Nothing does, so take it out of vllm_args."
        return f"{name}: false does not turn it off in this vLLM. {advice}"
    return None


def validate(args: argparse.Namespace, known: dict[str, argparse.Action]) -> None:
    """What vLLM checks only after parsing. Where its own check cannot be found, that is said."""
    if find("validate_parsed_serve_args"):
        find("validate_parsed_serve_args")(args)
    tool_parser = getattr(args, "enable_auto_tool_choice", False) and getattr(args, "tool_call_parser", None)
    for kind, flag, chosen in (
        ("tool", "tool-call-parser", tool_parser),
        ("reasoning", "reasoning-parser", getattr(args, "reasoning_parser", None)),
    ):
        if chosen and not has_parser(kind, chosen, args) and not getattr(known.get(f"--{flag}"), "choices", None):
            WARNINGS.append(
                f"The rehearsal found no validator for {flag} in this vLLM. "
                "A mistake in it shows only when the server starts."
            )
    if find("validate_api_server_args"):
        find("validate_api_server_args")(args)


def has_parser(kind: str, name: str, args: argparse.Namespace) -> bool:
    """False if there is nobody to ask. A name that is not registered is an error."""
    if kind == "reasoning" and not find("ReasoningParserManager"):
        import_whole("vllm.reasoning")  # a patched server may import it only once it has loaded the model
    manager = find(f"{kind.capitalize()}ParserManager")
    if not hasattr(manager, f"get_{kind}_parser"):
        return False
    if getattr(args, f"{kind}_parser_plugin", None):
        getattr(manager, f"import_{kind}_parser")(getattr(args, f"{kind}_parser_plugin"))
    getattr(manager, f"get_{kind}_parser")(name)
    return True


def import_whole(package: str) -> None:
    """As far as it is there. Each of its modules may register a parser."""
    with suppress(ImportError):
        for module in pkgutil.iter_modules(getattr(importlib.import_module(package), "__path__", [])):
            with suppress(ImportError):
                importlib.import_module(f"{package}.{module.name}")


def load_certificates(args: argparse.Namespace) -> None:
    """The server opens them only after it has loaded the model."""
    files = {name: getattr(args, f"ssl_{name}", None) or None for name in ("certfile", "keyfile", "ca_certs")}
    if not (files["certfile"] or files["keyfile"]):
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(files["certfile"] or "", files["keyfile"], password=lambda: "")
        if files["ca_certs"]:
            context.load_verify_locations(files["ca_certs"])
    except OSError as error:
        given = ", ".join(f"ssl-{name.replace('_', '-')} {path}" for name, path in files.items() if path)
        raise Refused(
            f"TLS cannot use {given}: {error.strerror}. Give a certificate and its key, as PEM files without a "
            "password that the server's account can read."
        ) from None


def read_text(path: str) -> str:
    with open(path, encoding="utf-8") as stream:
        return stream.read()


def chat_templates(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Those that a chat would use, each with its origin. The model's folder is the one with the packs' changes."""
    given = getattr(args, "chat_template", None)
    if given:
        is_inline = bool(set(given) & set("{}\n")) and not os.path.isfile(given)
        if not (find("load_chat_template") or is_inline or os.path.isfile(given)):
            raise Refused(f"chat-template names {given}, which is no file. Correct vllm_args.")
        load = find("load_chat_template") or (str if is_inline else read_text)
        yield "in vllm_args" if is_inline else given, load(given)
    elif getattr(args, "tokenizer_mode", "auto") in ("auto", "slow", "hf") and not getattr(
        args, "skip_tokenizer_init", 0
    ):
        named = getattr(args, "tokenizer", None) or getattr(args, "model_tag", None) or getattr(args, "model", None)
        folder = cached(named, args) if named and not os.path.isabs(named) else named
        yield from templates_in(folder) if folder else ()


def cached(name: str, args: argparse.Namespace) -> str | None:
    """The folder of a model from a hub, if the node has it already."""
    hub = sys.modules.get("huggingface_hub")
    revision = getattr(args, "tokenizer_revision", None) or getattr(args, "revision", None)
    with suppress(ValueError):  # it is no name on that hub
        found = hub and hub.try_to_load_from_cache(name, "tokenizer_config.json", revision=revision)
        return os.path.dirname(found) if isinstance(found, str) else None
    return None


def templates_in(folder: str) -> Iterator[tuple[str, str]]:
    """As transformers has it: files of their own replace what the tokenizer's settings hold."""
    own = [os.path.join(folder, name) for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")]
    yield from ((path, read_text(path)) for path in own if os.path.isfile(path))
    for name in ["chat_template.json"] + ["tokenizer_config.json"] * (not os.path.isfile(own[0])):
        path = os.path.join(folder, name)
        try:
            held = json.loads(read_text(path)).get("chat_template") if os.path.isfile(path) else None
        except (ValueError, AttributeError):
            raise Refused(f"{path} is no JSON object. Copy or download it again.") from None
        named = {each["name"]: each["template"] for each in held} if isinstance(held, list) else held
        used = [named.get("default"), named.get("tool_use")] if isinstance(named, dict) else [named]
        yield from ((f"in {path}", template) for template in used if template)


def compile_template(origin: str, template: str) -> None:
    """vLLM starts with one that does not compile, and then answers each chat with an error."""
    if not importlib.util.find_spec("jinja2"):  # so nothing here renders a template
        return
    jinja2 = importlib.import_module("jinja2")
    compile_it = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse
    if "transformers" in sys.modules:  # it adds tags and filters
        with suppress(ImportError, AttributeError):
            compile_it = importlib.import_module("transformers.utils.chat_template_utils")._compile_jinja_template
    try:
        compile_it(template)
    except jinja2.TemplateSyntaxError as error:
        raise Refused(
            f"The chat template {origin} does not compile. Line {error.lineno}: {error.message} "
            "Correct it, or the pack that edits it, or name another with chat_template in vllm_args."
        ) from None


def trials(request: dict[str, Any]) -> Iterator[tuple[str, Callable[[Any], object], Any]]:
    yield from (("searching for packages", search, each) for each in os.getenv("PYTHONPATH", "").split(os.pathsep))
    yield from ((f"compiling {path}", compile_file, path) for path in request["compile"])
    yield from ((f"reading the model {path}", read_model, path) for path in request["models"])
    yield from (("looking for the flags' files", find_named, each) for each in request["named"])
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
            what = "".join(traceback.format_exception_only(type(error), error)).strip()
            problems.append(f"{doing}: {error if isinstance(error, Refused) else what + place}")
    report(None)
    sys.stdout.flush()
    os._exit(0)  # an import may have started threads that never end


if __name__ == "__main__":
    main()
