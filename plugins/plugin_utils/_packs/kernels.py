"""A manifest's `kernels`, as the node wants them."""

from __future__ import annotations

import os

from ...module_utils._base import paths
from ...module_utils._base.errors import FleetError
from ...module_utils._files.kernels.plan import TOOLCHAINS
from ...module_utils._files.kernels.spec import Kernel, Output, module_name
from .._inputs.fields import Fields
from .keys import DOTTED, Environment, Flag, Key, Record, Records, Schema, Spelling, Target, Text, Texts, is_dotted
from .sources import Source, Sources

_COMPILED = (".cpp", ".cc", ".cxx", ".cu")
_LINKED = "linked.so"
_MODULE = Spelling(is_dotted, DOTTED, "{text!r} in {key!r} is no module name. Write it like vllm.example.")


class _Module(Key["str | None"]):
    def read(self, fields: Fields) -> str | None:
        if self.name not in fields:
            return None
        module = fields.text(self.name)
        _MODULE.check(fields, self.name, module)
        return module

    def shape(self) -> Schema:
        return {"type": "string", **_MODULE.schema()}


class _Flags(Key[dict[str, list[str]]]):
    """One list for every toolchain, or a list for each."""

    def read(self, fields: Fields) -> dict[str, list[str]]:
        if not isinstance(fields.raw.get(self.name), dict):
            return dict.fromkeys(TOOLCHAINS, fields.texts(self.name))
        by_toolchain = fields.child(self.name)
        by_toolchain.allow(*TOOLCHAINS)
        return {name: by_toolchain.texts(name) for name in TOOLCHAINS}

    def shape(self) -> Schema:
        each = {name: Texts(f"For the {name} toolchain.").schema() for name in TOOLCHAINS}
        by_toolchain = {"type": "object", "properties": each, "additionalProperties": False}
        return {"type": ["string", "array", "object"], "anyOf": [Texts("For every toolchain.").schema(), by_toolchain]}


_LOAD = Text(
    "How the binary is tried: as a Python extension (module, the default), with ctypes (library), or not at all.",
    choices=("module", "library", "none"),
)
_EXPORTS = Texts("Attributes or symbols that the binary must have.")


class _Output(Record):
    src = Text("A file or glob that the command makes.", required=True)
    dest = Texts("Its targets, of which the first is loaded. One that ends with / is a folder.", required=True)
    load = _LOAD
    exports = _EXPORTS


class _Kernel(Record):
    name = Text("Shown in errors and in the summary.", required=True)
    toolchain = Texts("The toolchains on whose nodes it is built. Default: all.", choices=TOOLCHAINS)
    uses = Texts("What it is compiled against.", choices=("python", "torch"))
    preload = Texts("Modules to import with RTLD_GLOBAL before the binary is loaded.", spelling=_MODULE)
    self_test = _Module("A module that is run with python -m on the staged files. It must exit with 0.")
    optional = Flag("A failure to build or load shows in the summary, and the deploy goes on.")
    env = Environment("Variables for the build.")


class _FromSources(_Kernel):
    dest = Target("The binary's target path, such as vllm/example.so.", required=True)
    load = _LOAD
    exports = _EXPORTS
    sources = Texts(f"The {', '.join(_COMPILED)} files to compile: files, folders or globs.", required=True)
    headers = Texts("All else that the compiler reads from the pack. Their folders go on the include path.")
    flags = _Flags("Compiler flags, after the defaults: a list, or a list for each toolchain.")
    link_flags = _Flags("Linker flags: a list, or a list for each toolchain.")


class _FromCommand(_Kernel):
    command = Texts("Your own build. A list is the argv, and a text is a line for sh -e.", required=True)
    inputs = Texts("The files, folders or globs that the command reads.", required=True)
    outputs = Records(_Output, "output", "The files that the command makes.", required=True)
    ends_with_gpu_test = Flag("On a node without a GPU, the outputs count even if the command fails.")


# By the key that tells them apart.
_FORMS: dict[str, type[_FromSources | _FromCommand]] = {"sources": _FromSources, "command": _FromCommand}


def schema() -> Schema:
    """Of one kernel."""
    return {"anyOf": [form.schema() for form in _FORMS.values()]}


def read(entries: list[Fields], sources: Sources) -> list[Kernel]:
    kernels: list[Kernel] = []
    for fields in entries:
        origin = fields.one_of(*_FORMS)
        if not origin or _lacks_optional_input(fields, sources):
            continue
        kernel = _kernel(_FORMS[origin](fields), sources)
        for other in kernels:
            if set(kernel["toolchains"]) & set(other["toolchains"]):
                shared = [kernel["name"]] if kernel["name"] == other["name"] else _files(kernel) & _files(other)
                for what in sorted(filter(None, shared)):
                    fields.problem(f"an earlier kernel has {what} too. Change it, or give each its own `toolchain`.")
        kernels.append(kernel)
    return kernels


def _files(kernel: Kernel) -> set[str]:
    return {dest for output in kernel["outputs"] for dest in output["dests"] if not dest.endswith("/")}


def _lacks_optional_input(fields: Fields, sources: Sources) -> bool:
    """A checkout need not have what an optional build reads."""
    if not (fields.get("optional", bool) and sources.payload):
        return False
    try:
        for pattern in fields.texts("inputs"):
            sources.select(pattern)
    except FleetError as error:
        sources.warnings.append(f"{fields.where}: the optional kernel {fields.text('name')} is left out. {error}")
        return True
    return False


def _kernel(entry: _FromSources | _FromCommand, sources: Sources) -> Kernel:
    fields = entry.fields
    if isinstance(entry, _FromSources):
        compiled = _select(fields, entry.sources, sources)
        others = _select(fields, entry.headers, sources)
        outputs = [_output(entry, _LINKED, [entry.dest])]
        if fields.text("dest").endswith("/"):
            fields.problem("'dest' is a folder. Give the binary's path, like vllm/example.so.")
    else:
        compiled, others = [], _select(fields, entry.inputs, sources)
        outputs = list(map(_declared_output, entry.outputs))
        if not fields.raw.get("outputs"):
            fields.problem("'outputs' is missing. List the files that the command makes, each with src and dest.")
    for source in compiled:
        if not source.name.endswith(_COMPILED):
            fields.problem(f"{source.name} in 'sources' is no {', '.join(_COMPILED)} file. List it under 'headers'.")
    runnable = others if isinstance(entry, _FromCommand) else []
    # A node gets the keys of both forms. Those of the other form read as absent.
    return Kernel(
        name=entry.name,
        toolchains=entry.toolchain or list(TOOLCHAINS),
        optional=entry.optional,
        files={source.name: source.sha for source in (*compiled, *others)},
        executables=sorted({file.name for file in runnable if os.access(file.path, os.X_OK)}),
        sources=list(dict.fromkeys(source.name for source in compiled)),
        flags=_FromSources.keys["flags"].read(fields),
        link_flags=_FromSources.keys["link_flags"].read(fields),
        uses=sorted(set(entry.uses)),
        command=_command(entry) if isinstance(entry, _FromCommand) else [],
        ends_with_gpu_test=_FromCommand.keys["ends_with_gpu_test"].read(fields),
        env=entry.env,
        outputs=outputs,
        preload=entry.preload,
        self_test=entry.self_test,
    )


def _select(fields: Fields, patterns: list[str], sources: Sources) -> list[Source]:
    found = []
    for pattern in patterns:
        with fields.guard():
            found += sources.select(pattern).files
    return found


def _command(entry: _FromCommand) -> list[str]:
    return ["sh", "-ec", *entry.command] if isinstance(entry.fields.raw["command"], str) else entry.command


def _declared_output(output: _Output) -> Output:
    src, dests = output.src, []
    with output.fields.guard():
        src = src and paths.relative(src)
    for dest in output.dest:
        with output.fields.guard():
            dests.append(dest if dest == "./" else paths.target(dest) + "/" * dest.endswith("/"))
    return _output(output, src, dests)


def _output(binary: _FromSources | _Output, src: str, dests: list[str]) -> Output:
    load, exports = binary.load or "module", binary.exports
    if exports and load == "none":
        binary.fields.problem("'exports' cannot be checked with `load: none`. Remove one of them.")
    if load == "module" and dests and dests[0] and not dests[0].endswith("/"):
        importable = dests[0].endswith(".so") and is_dotted(module_name(dests[0]))
        if not importable:
            binary.fields.problem(f"Python cannot import {dests[0]}. Name it like vllm/example.so, or set `load`.")
    return Output(src=src, dests=dests, load=load, exports=exports)
