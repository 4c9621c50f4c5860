"""The compilers that a node has."""

from __future__ import annotations

import os
import re
import shutil
from typing import Mapping, TypedDict

from .._base import children
from .._base.errors import FleetError
from .platforms import Corex

DEADLINE = 20.0


class Compiler(TypedDict):
    path: str
    version: str | None
    error: str | None  # why there is no version


def locate(corex: Corex | None, env: Mapping[str, str], path: str) -> dict[str, str]:
    """Each toolchain's compiler, for those that are installed."""
    hosts = [env["CXX"]] if "CXX" in env else ["g++", "c++", "clang++"]
    found = {
        "host": next(filter(None, (shutil.which(name, path=path) for name in hosts)), None),
        # The nvcc that comes with CoreX is a stub.
        "nvcc": None if corex else shutil.which("nvcc", path=path),
        "corex": shutil.which(os.path.join(corex["root"], "bin", "clang++")) if corex else None,
    }
    return {name: program for name, program in found.items() if program}


def parse_version(output: str) -> str | None:
    """The line of `--version` that names the release. No path is in it, so equal compilers give equal lines."""
    return next((line.strip() for line in output.splitlines() if re.search(r"\d+\.\d+\.\d+", line)), None)


def observe(program: str, env: Mapping[str, str]) -> Compiler:
    try:
        finished = children.run([program, "--version"], DEADLINE, env)
    except FleetError as error:
        return Compiler(path=program, version=None, error=str(error))
    version = parse_version(finished.output) if finished.ok else None
    error_text = None if version else f"`{program} --version` named no version. It {finished.explain()}"
    return Compiler(path=program, version=version, error=error_text)


def lack_for_extensions(include: str, env: Mapping[str, str]) -> str | None:
    """Why the compiler that Triton would choose cannot build a Python extension. None if it can."""
    names = [env["CC"]] if "CC" in env else ["gcc", "clang"]
    program = next(filter(None, (shutil.which(name, path=env["PATH"]) for name in names)), None)
    if program is None:
        return f"the server's PATH has no {' or '.join(names)}."
    finished = children.run(
        [program, "-E", f"-I{include}", "-include", "Python.h", "-xc", os.devnull, "-o", os.devnull], DEADLINE, env
    )
    error = next((line.strip() for line in finished.output.splitlines() if "error" in line), finished.explain())
    return None if finished.ok else f"{program} cannot read Python.h of {include} ({error})."
