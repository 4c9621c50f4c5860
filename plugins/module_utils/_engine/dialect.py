"""What differs between versions of vLLM. It is read from a release's own sources, since forks keep the number.

Importing vLLM takes up to half a minute, and a deploy with nothing to do must not. The rehearsal does import it, and
puts the command line that follows from these readings to the real parser.
"""

from __future__ import annotations

import enum
import functools
import os
import re
from typing import Any, Callable, Iterator, Mapping, NamedTuple

_LITERAL = r"""["'](--?[A-Za-z][\w-]*)["']"""
API_SERVER = "vllm/entrypoints/openai/api_server.py"
SERVE_COMMAND = "vllm/entrypoints/cli/main.py"
PARSERS = ("vllm/engine/arg_utils.py", "vllm/entrypoints/openai/cli_args.py", "vllm/entrypoints/common/cli_args.py")
_SIZE_THE_CACHE = ("kv-cache-memory-bytes", "num-gpu-blocks-override", "enable-elastic-ep")
_OLDEST_SHARE = 0.9


class Takes(enum.Enum):
    NOTHING = enum.auto()
    TRUE_OR_FALSE = enum.auto()
    ONE = enum.auto()
    SEVERAL = enum.auto()


class Option(NamedTuple):
    name: str  # the first long one, without its dashes
    takes: Takes = Takes.ONE
    negates: str | None = None  # the switch that it turns off


@functools.lru_cache(maxsize=2)
def declared(source: str, has_opposites: bool) -> dict[str, Option]:
    """By each spelling, with its dashes. With `has_opposites`, --disable-x turns --enable-x off, and the reverse."""
    code = re.sub(r'(?s:""".*?""")|(?m:^ *#.*)', "", source)
    found = {flag: Option(flag[2:]) for flag in re.findall(_LITERAL, code) if flag.startswith("--")}
    negations: dict[str, Option] = {}
    single = re.findall(r"""\bdel \w+\[["'](\w+)["']\]\[["']nargs["']\]""", code)  # lists, whatever their type says
    for spellings, typed, is_paired in _declarations(code):
        name = next((flag[2:] for flag in spellings if flag.startswith("--")), spellings[0])
        takes = Takes.ONE if name.replace("-", "_") in single else typed
        found.update(dict.fromkeys(spellings, Option(name, takes)))
        if is_paired:
            negations.update((flag, Option(flag[2:], takes, name)) for flag in _negations(name, has_opposites))
    return {**negations, **found}


def _negations(name: str, has_opposites: bool) -> Iterator[str]:
    yield f"--no-{name}"
    verb, __, rest = name.partition("-")
    if has_opposites and verb in ("enable", "disable"):
        yield f"--{'disable' if verb == 'enable' else 'enable'}-{rest}"


def _declarations(code: str) -> Iterator[tuple[list[str], Takes, bool]]:
    """Each flag's spellings, what it takes, and whether it has a negation."""
    annotations = _fields(code)
    for call in map(_arguments, code.split("add_argument(")[1:]):
        spellings = re.match(rf"(?:\s*{_LITERAL},?)+", call)
        if not spellings:
            continue
        flags = re.findall(_LITERAL, spellings[0])
        if "**" in call:  # its settings follow from the field's type
            takes = _of_type(annotations.get(max(flags, key=len)[2:].replace("-", "_"), ""))
            yield flags, takes, takes is Takes.NOTHING
        else:
            yield flags, _of_call(call), "BooleanOptionalAction" in call
    for body in re.findall(r"^class \w*FrontendArgs\b.*?(?=^\S|\Z)", code, re.MULTILINE | re.DOTALL):
        for field, annotation in _fields(body).items():
            takes = _of_type(annotation)
            yield ["--" + field.replace("_", "-")], takes, takes is Takes.NOTHING


def _fields(code: str) -> dict[str, str]:
    return dict(reversed(re.findall(r"^    ([a-z]\w*): ([^=:]*)=", code, re.MULTILINE)))


def _arguments(after_bracket: str) -> str:
    depth = 1
    for bracket in re.finditer(r"[()]", after_bracket):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return after_bracket[: bracket.start()]
    return after_bracket


def _of_type(annotation: str) -> Takes:
    if re.match(r"(?i)[\s(]*(optional\[)?dict\[", annotation):  # as JSON, whatever it holds
        return Takes.ONE
    if re.search(r"\bbool\b", annotation) and not re.search(r"\bstr\b", annotation):
        return Takes.NOTHING
    return Takes.SEVERAL if re.search(r"(?i)\b(list|set|tuple)\[", annotation) else Takes.ONE


def _of_call(call: str) -> Takes:
    if re.search(r"store_(true|false)|BooleanOptionalAction", call):
        return Takes.NOTHING
    if "StoreBoolean" in call:
        return Takes.TRUE_OR_FALSE
    return Takes.SEVERAL if re.search(r"""nargs=["'][+*]""", call) else Takes.ONE


class Dialect:
    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        """`read` gives a file of the release."""
        self._read = read

    @classmethod
    def installed(cls, package: str | None) -> Dialect:
        """Of the vLLM in this folder, for what is judged before the packs are applied."""

        def read(path: str) -> bytes | None:
            file = os.path.join(package or os.devnull, os.path.relpath(path, "vllm"))
            if not os.path.isfile(file):
                return None
            with open(file, "rb") as stream:
                return stream.read()

        return cls(read)

    def _text(self, *paths: str) -> str:
        return "\n".join((self._read(path) or b"").decode(errors="replace") for path in paths)

    @property
    def has_serve(self) -> bool:
        """Whether it has the command that deprecates the API server's module."""
        return self._read(SERVE_COMMAND) is not None

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        has_opposites = "EnableDisableAction" in self._text("vllm/utils/argparse_utils.py")
        return declared(self._text(*PARSERS, API_SERVER), has_opposites)

    @property
    def has_nodes(self) -> bool:
        """Whether it can span nodes without Ray."""
        return "--nnodes" in self._text(*PARSERS)

    @property
    def binds_everywhere(self) -> bool:
        """0.6.3 ignores --host."""
        return 'sock.bind(("", args.port))' in self._text(API_SERVER)

    @property
    def needs_gpu_numbers(self) -> bool:
        """Whether it calls int() on the entries of CUDA_VISIBLE_DEVICES, and so fails on a UUID."""
        text = self._text("vllm/platforms/cuda.py", "vllm/platforms/interface.py")
        return "int(physical_device_id)" in text and "HandleByUUID" not in text

    def memory_share(self, flags: Mapping[str, Any]) -> float:
        """What the server takes of each GPU's memory if gpu-memory-utilization is not given."""
        config = self._text("vllm/config/cache.py", *PARSERS[:1], "vllm/config.py")
        is_sized = any(flags.get(name) for name in _SIZE_THE_CACHE) or flags.get("enable-extensible-kv-cache") is False
        if "if self.enable_extensible_kv_cache:\n            return 1.0" in config and not is_sized:
            return 1.0
        found = re.search(
            r"(?i)^ +\w*gpu_memory_utilization: \S+ = (?:Field\(default=)?(\d\.\d+)", config, re.MULTILINE
        )
        return float(found[1]) if found else _OLDEST_SHARE

    def needs_triton(self, flags: Mapping[str, Any], env: Mapping[str, str]) -> bool:
        """Whether every server on a GPU runs Triton kernels: through torch.compile, or in the model runner itself."""
        optional = re.search(r"VLLM_USE_V1: bool = (True|False)", self._text("vllm/envs.py"))
        if not self.has_serve or (optional and env.get("VLLM_USE_V1", str(int(optional[1] == "True"))) == "0"):
            return False
        return not (optional and flags.get("enforce-eager"))

    def off(self, name: str) -> list[str]:
        """The words that turn a switch off. There are none if it is off unless it is given."""
        parsers = self._text(*PARSERS)
        added = re.search(rf"""["']--{re.escape(name)}["'],(?:(?!add_argument\().)*""", parsers, re.DOTALL)
        options = added[0].partition("help=")[0][:300] if added else ""
        is_on = re.search(r"default=(True|not )", options) or self._may_be_on(name.replace("-", "_"), parsers)
        if not is_on or re.search(r"store_(true|false)", options):
            return []
        if "StoreBoolean" in options:
            return [f"--{name}", "false"]
        return [f"--no-{name}"] if "BooleanOptionalAction" in parsers else []

    def _may_be_on(self, field: str, source: str) -> bool:
        """Whether `source` declares a boolean whose default is True, or leaves the choice to vLLM."""
        declared = re.search(rf"^    {re.escape(field)}: ([^=:]*)=[\s(\\]*(.*\n?.*)", source, re.MULTILINE)
        if not declared or "bool" not in declared[1] or "str" in declared[1]:
            return False
        borrowed = re.match(r"""(?:get_field\(\s*)?([A-Z]\w*Config)(?:\.|,\s*["'])(\w+)""", declared[2])
        if borrowed:
            return self._may_be_on(borrowed[2], self._config_class(borrowed[1]))
        return bool(re.match(r"(?:[Ff]ield\(\s*default=)?(?:True|None|RuntimeDefault)\b", declared[2]))

    def _config_class(self, name: str) -> str:
        """Its source, and what follows it."""
        index = "vllm/config/__init__.py"
        modules = sorted(set(re.findall(r"^from vllm\.config\.(\w+) import", self._text(index), re.MULTILINE)))
        text = self._text("vllm/config.py", index, *(f"vllm/config/{module}.py" for module in modules))
        start = re.search(rf"^class {name}\b", text, re.MULTILINE)
        return text[start.start() :] if start else ""
