"""The command lines of each compiler."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

from ..._base.errors import FleetError


class Toolchain:
    """The host's C++ compiler, and the interface of the others."""

    name = "host"
    compilers: tuple[str, ...] = ("host",)  # keys of the facts' `toolchains`; the first is the one that is run
    advice = "Install g++, or name a C++ compiler with CXX in vllm_env."
    example_arch: str | None = None  # None if it builds for no GPU

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.facts = facts

    def program(self, compiler: str | None = None) -> str:
        return str(self.facts["toolchains"][compiler or self.name]["path"])

    def read_arch(self, text: str) -> str | None:
        """The compiler's name for an architecture that the user gave, or None if it is not one of its own."""
        return None

    def compile(self, source: str, arch: Sequence[str]) -> list[str]:
        return [self.program(), "-std=c++17", "-O3", "-fPIC"]

    def link(self, arch: Sequence[str]) -> list[str]:
        return [self.program(), "-shared"]

    def library_folder(self, folder: str) -> list[str]:
        return [f"-L{folder}", "-Xlinker", "-rpath", "-Xlinker", folder]

    def runtime(self) -> list[str]:
        """Link flags that follow the objects."""
        return []

    def environment(self, arch: Sequence[str]) -> dict[str, str]:
        """What a user's own build command reads."""
        return {"CXX": self.program("host")} if "host" in self.compilers else {}


class Nvcc(Toolchain):
    name = "nvcc"
    compilers = ("nvcc", "host")
    advice = "Install the CUDA toolkit and g++, or name the toolkit's folder with CUDA_HOME in vllm_env."
    example_arch = "sm_90"

    def read_arch(self, text: str) -> str | None:
        found = re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d[af]?)", text)
        return f"sm_{found[1]}{found[2]}" if found else None

    def _driver(self, arch: Sequence[str]) -> list[str]:
        targets = [f"-gencode=arch=compute_{name[3:]},code={name}" for name in arch]
        return [self.program(), "-ccbin", self.program("host"), *targets]

    def compile(self, source: str, arch: Sequence[str]) -> list[str]:
        return [*self._driver(arch), "-std=c++17", "-O3", "-Xcompiler", "-fPIC"]

    def link(self, arch: Sequence[str]) -> list[str]:
        return [*self._driver(arch), "-shared"]

    def environment(self, arch: Sequence[str]) -> dict[str, str]:
        dotted = (re.sub(r"sm_(\d+)(\d[af]?)", r"\1.\2", name) for name in arch)
        return {**super().environment(arch), "CUDACXX": self.program(), "TORCH_CUDA_ARCH_LIST": ";".join(dotted)}


class Corex(Toolchain):
    name = "corex"
    compilers = ("corex",)
    advice = "Use the vendor's image with bin/clang++ in its CoreX folder, or name that with COREX_HOME in vllm_env."
    example_arch = "ivcore10"

    def read_arch(self, text: str) -> str | None:
        return text if re.fullmatch(r"ivcore\d+", text) else None

    def compile(self, source: str, arch: Sequence[str]) -> list[str]:
        root = self.facts["corex"]["root"]
        common = [*super().compile(source, arch), f"-I{root}/include"]
        if not source.endswith(".cu"):
            return common
        targets = [f"--cuda-gpu-arch={name}" for name in arch]
        return [*common, f"--cuda-path={root}", *targets, "--no-cuda-version-check"]

    def runtime(self) -> list[str]:
        return [*self.library_folder(self.facts["corex"]["root"] + "/lib64"), "-lcudart"]


TOOLCHAINS = {toolchain.name: toolchain for toolchain in (Toolchain, Nvcc, Corex)}


def select(name: str, facts: Mapping[str, Any]) -> Toolchain:
    if name not in TOOLCHAINS:
        raise FleetError(f"vllm_toolchain is {name!r}. Choose one of {', '.join(TOOLCHAINS)}, or leave it unset.")
    return TOOLCHAINS[name](facts)
