"""Whether a shared library was built for this machine."""

from __future__ import annotations

import re

from .._base.errors import FleetError

MACHINES = {3: "x86", 21: "ppc64", 40: "arm", 62: "x86-64", 183: "aarch64", 243: "riscv", 258: "loongarch"}


def is_library(path: str) -> bool:
    return re.search(r"\.so(\.\d+)*$", path) is not None


def describe(file: str) -> str | None:
    with open(file, "rb") as stream:
        header = stream.read(20)
    if len(header) < 20 or not header.startswith(b"\x7fELF"):
        return None
    machine = int.from_bytes(header[18:20], "little" if header[5] == 1 else "big")
    return f"{32 * header[4]}-bit {MACHINES.get(machine, f'machine {machine}')}"


def check(path: str, file: str, interpreter: str) -> None:
    found, expected = describe(file), describe(interpreter)
    if found is None:
        raise FleetError(f"{path} is not an ELF library. If it is a Git LFS pointer, run `git lfs pull`.")
    if found != expected:
        raise FleetError(f"{path} was built for {found}, and {interpreter} for {expected}. Supply a matching build.")
