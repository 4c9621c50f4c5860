"""A manifest's `kernels`, as the node wants them."""

from __future__ import annotations

import os

from ...module_utils._base import paths
from ...module_utils._base.errors import FleetError
from ...module_utils._kernels.spec import Kernel, Output, module_name
from ...module_utils._kernels.toolchains import TOOLCHAINS
from .fields import Fields
from .sources import Source, Sources

_COMMON = ("name", "toolchain", "uses", "preload", "self_test", "optional", "env")
_BINARY = ("dest", "load", "exports")
_KEYS = {
    "sources": (*_COMMON, *_BINARY, "sources", "headers", "flags", "link_flags"),
    "command": (*_COMMON, "command", "inputs", "outputs", "ends_with_gpu_test"),
}
_COMPILED = (".cpp", ".cc", ".cxx", ".cu")
_LINKED = "linked.so"


def read(entries: list[Fields], sources: Sources) -> list[Kernel]:
    kernels: list[Kernel] = []
    for fields in entries:
        origin = fields.one_of(*_KEYS)
        if not origin or _lacks_optional_input(fields, sources):
            continue
        kernel = _kernel(fields, origin, sources)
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
    if not (fields.flag("optional") and sources.payload):
        return False
    try:
        for pattern in fields.texts("inputs"):
            sources.select(pattern)
    except FleetError as error:
        sources.warnings.append(f"{fields.where}: the optional kernel {fields.text('name')} is left out. {error}")
        return True
    return False


def _kernel(fields: Fields, origin: str, sources: Sources) -> Kernel:
    fields.allow(*_KEYS[origin])
    if origin == "sources":
        compiled = _select(fields, "sources", sources, required=True)
        others = _select(fields, "headers", sources)
        outputs = [_output(fields, _LINKED, [fields.target("dest")])]
        if fields.text("dest").endswith("/"):
            fields.problem("'dest' is a folder. Give the binary's path, like vllm/example.so.")
    else:
        compiled, others = [], _select(fields, "inputs", sources, required=True)
        outputs = [_declared_output(each) for each in fields.children("outputs", "output")]
        if not fields.raw.get("outputs"):
            fields.problem("'outputs' is missing. List the files that the command makes, each with src and dest.")
    for source in compiled:
        if not source.name.endswith(_COMPILED):
            fields.problem(f"{source.name} in 'sources' is no {', '.join(_COMPILED)} file. List it under 'headers'.")
    return Kernel(
        name=fields.text("name", required=True),
        toolchains=fields.texts("toolchain", choices=TOOLCHAINS) or list(TOOLCHAINS),
        optional=fields.flag("optional"),
        files={source.name: source.sha for source in (*compiled, *others)},
        executables=sorted({file.name for file in others if origin == "command" and os.access(file.path, os.X_OK)}),
        sources=list(dict.fromkeys(source.name for source in compiled)),
        flags=_flags(fields, "flags"),
        link_flags=_flags(fields, "link_flags"),
        uses=sorted(set(fields.texts("uses", choices=("python", "torch")))),
        command=_command(fields) if origin == "command" else [],
        ends_with_gpu_test=fields.flag("ends_with_gpu_test"),
        env=fields.environment("env"),
        outputs=outputs,
        preload=[_module(fields, "preload", name) for name in fields.texts("preload")],
        self_test=_module(fields, "self_test", fields.text("self_test")) if "self_test" in fields else None,
    )


def _select(fields: Fields, key: str, sources: Sources, required: bool = False) -> list[Source]:
    found = []
    for pattern in fields.texts(key, required):
        with fields.guard():
            found += sources.select(pattern).files
    return found


def _module(fields: Fields, key: str, name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        fields.problem(f"{name!r} in {key!r} is no module name. Write it like vllm.example.")
    return name


def _flags(fields: Fields, key: str) -> dict[str, list[str]]:
    """One list for every toolchain, or a list for each."""
    if not isinstance(fields.raw.get(key), dict):
        return dict.fromkeys(TOOLCHAINS, fields.texts(key))
    by_toolchain = fields.child(key)
    by_toolchain.allow(*TOOLCHAINS)
    return {name: by_toolchain.texts(name) for name in TOOLCHAINS}


def _command(fields: Fields) -> list[str]:
    """A list is the argv itself. Text is a line for the shell."""
    words = fields.texts("command", required=True)
    return ["sh", "-ec", *words] if isinstance(fields.raw["command"], str) else words


def _declared_output(fields: Fields) -> Output:
    fields.allow("src", *_BINARY)
    src, dests = fields.text("src", required=True), []
    with fields.guard():
        src = src and paths.relative(src)
    for dest in fields.texts("dest", required=True):
        try:
            dests.append(dest if dest == "./" else paths.target(dest) + "/" * dest.endswith("/"))
        except FleetError as error:
            fields.problem(str(error))
    return _output(fields, src, dests)


def _output(fields: Fields, src: str, dests: list[str]) -> Output:
    load = fields.text("load", choices=("module", "library", "none")) or "module"
    exports = fields.texts("exports")
    if exports and load == "none":
        fields.problem("'exports' cannot be checked with `load: none`. Remove one of them.")
    if load == "module" and dests and dests[0] and not dests[0].endswith("/"):
        importable = dests[0].endswith(".so") and all(map(str.isidentifier, module_name(dests[0]).split(".")))
        if not importable:
            fields.problem(f"Python cannot import {dests[0]}. Name it like vllm/example.so, or set `load`.")
    return Output(src=src, dests=dests, load=load, exports=exports)
