"""From a pack's kernels and a node's facts to each compiler's command lines, and cache keys. Touches nothing."""

from __future__ import annotations

import posixpath
import re
from typing import Any, Iterator, Mapping, Sequence

from ..._base import digests
from ..._base.errors import FleetError, refuse
from ..._probe.gpus import identified
from .spec import Kernel, Planned, module_name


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


def _select(name: str, facts: Mapping[str, Any]) -> Toolchain:
    if name not in TOOLCHAINS:
        raise FleetError(f"vllm_toolchain is {name!r}. Choose one of {', '.join(TOOLCHAINS)}, or leave it unset.")
    return TOOLCHAINS[name](facts)


# Raise it when a change here gives another binary for the same inputs.
RECIPE = 1
_NATIVE = re.compile(r"-m(arch|cpu|tune)=native")


def _architectures(toolchain: Toolchain, wanted: object) -> list[str]:
    """The user's choice, or else those of the node's GPUs. Empty if that leaves any GPU's unknown."""
    if not toolchain.example_arch:
        return []
    if not wanted:
        found = [toolchain.read_arch(gpu["arch"] or "") for gpu in identified(toolchain.facts["gpus"])]
        return sorted(set(filter(None, found))) if all(found) else []
    listed = wanted if isinstance(wanted, (list, tuple)) else [wanted]
    chosen = set()
    for text in re.findall(r"[^\s,;]+", " ".join(map(str, listed))):
        arch = toolchain.read_arch(text)
        if arch is None:
            raise FleetError(
                f"vllm_kernel_arch has {text!r}, which the {toolchain.name} toolchain does not know. "
                f"Give a name like {toolchain.example_arch}."
            )
        chosen.add(arch)
    return sorted(chosen)


def _jobs(wanted: object) -> int | None:
    if wanted in (None, "", 0):
        return None
    if not str(wanted).isdecimal():
        raise FleetError(f"vllm_build_jobs is {wanted!r}. Give a whole number, or leave it unset.")
    return int(str(wanted)) or None


def _obstacles(kernel: Kernel, toolchain: Toolchain, arch: Sequence[str]) -> Iterator[str]:
    facts = toolchain.facts
    for name in toolchain.compilers:
        compiler = facts["toolchains"].get(name)
        if compiler is None:
            yield f"The node has no {name} compiler. {toolchain.advice}"
        elif compiler["error"]:
            yield f"{compiler['error']}\n{toolchain.advice}"
    if toolchain.example_arch and not arch:
        names = ", ".join(sorted({gpu["name"] for gpu in facts["gpus"]}))
        reason = f"The architecture of {names} is not known" if names else "The node shows no GPU"
        yield f"{reason}. Set vllm_kernel_arch to the one to build for, such as {toolchain.example_arch}."
    if toolchain.name == "host" and any(source.endswith(".cu") for source in kernel["sources"]):
        yield "The host toolchain cannot compile .cu files. Set vllm_toolchain, or `toolchain` on the kernel."
    if "python" in kernel["uses"] and not facts["python"]["has_headers"]:
        yield f"Python.h is not in {facts['python']['include']}. Install Python's headers (python3-dev on Debian)."
    if "torch" in kernel["uses"]:
        if facts["torch"] is None:
            yield f"{facts['python']['executable']} finds no torch. Check vllm_python, and PYTHONPATH in vllm_env."
        elif facts["torch"]["cxx11_abi"] is None:
            yield f"{facts['torch']['path']}/lib/libc10.so does not show torch's C++ ABI. Reinstall torch."


def _library_flags(kernel: Kernel, toolchain: Toolchain) -> tuple[list[str], list[str]]:
    """Compile and link flags for what the kernel `uses`."""
    python, torch = toolchain.facts["python"], toolchain.facts["torch"]
    compiling = [f"-I{python['include']}"] if "python" in kernel["uses"] else []
    if "torch" not in kernel["uses"]:
        return compiling, []
    compiling += [
        f"-I{torch['path']}/include",
        f"-I{torch['path']}/include/torch/csrc/api/include",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch['cxx11_abi'])}",
        "-DTORCH_API_INCLUDE_EXTENSION_H",
        "-DTORCH_EXTENSION_NAME=" + module_name(kernel["outputs"][0]["dests"][0]).rpartition(".")[2],
    ]
    linking = [*toolchain.library_folder(f"{torch['path']}/lib"), "-lc10", "-ltorch_cpu", "-ltorch"]
    if "python" in kernel["uses"]:
        linking.append("-ltorch_python")
    if toolchain.example_arch and not torch["cpu_only"]:
        linking += ["-lc10_cuda", "-ltorch_cuda"]
    return compiling, linking


def _stages(kernel: Kernel, toolchain: Toolchain, arch: Sequence[str]) -> list[list[list[str]]]:
    if kernel["command"]:
        return [[kernel["command"]]]
    compiling, linking = _library_flags(kernel, toolchain)
    headers = [path for path in kernel["files"] if path not in kernel["sources"]]
    compiling += [f"-I./{folder}" for folder in sorted(set(map(posixpath.dirname, headers)))]
    compiling += kernel["flags"].get(toolchain.name, [])
    linking += [*toolchain.runtime(), *kernel["link_flags"].get(toolchain.name, [])]
    objects = {source: f"./{source}.o" for source in kernel["sources"]}
    return [
        [[*toolchain.compile(src, arch), *compiling, "-c", f"./{src}", "-o", obj] for src, obj in objects.items()],
        [[*toolchain.link(arch), *objects.values(), *linking, "-o", kernel["outputs"][0]["src"]]],
    ]


def _key(kernel: Kernel, toolchain: Toolchain, arch: Sequence[str], obstacle: str | None) -> str:
    """Covers all that decides the binary and where it goes, and none of a node's paths."""
    facts = toolchain.facts
    flags = [kernel["flags"].get(toolchain.name, []), kernel["link_flags"].get(toolchain.name, [])]
    # A command's flags are its own secret, so it may be tuned to this CPU too.
    native = bool(kernel["command"]) or any(_NATIVE.search(flag) for group in flags for flag in group)
    compilers = {*toolchain.compilers, "host"} if kernel["command"] else set(toolchain.compilers)
    return digests.of_value(
        {
            "recipe": RECIPE,
            "inputs": [kernel["files"], kernel["executables"], kernel["sources"], kernel["uses"], flags],
            "command": [kernel["command"], kernel["env"], kernel["ends_with_gpu_test"]],
            "outputs": [[output["src"], output["dests"]] for output in kernel["outputs"]],
            "toolchain": [toolchain.name, arch],
            "compilers": {name: facts["toolchains"].get(name, {}).get("version") for name in compilers},
            "corex": facts["corex"] and toolchain.name == "corex" and facts["corex"]["version"],
            "torch": facts["torch"] and [facts["torch"]["version"], facts["torch"]["cxx11_abi"]],
            "python": facts["python"]["abi"],
            "machine": [facts["machine"]["arch"], facts["machine"]["libc"]],
            "cpu": native and facts["machine"]["cpu_features"],
            # An optional kernel's failure is cached too. These make the next deploy try again once its cause is gone.
            "optional": kernel["optional"] and [bool(obstacle), bool(facts["ninja"])],
        }
    )


def plan(kernels: Sequence[Kernel], facts: Mapping[str, Any], options: Mapping[str, Any]) -> list[Planned]:
    """The builds for this node. `options` may have `toolchain`, `arch` and `jobs`."""
    toolchain = _select(options.get("toolchain") or facts["toolchain"], facts)
    arch = _architectures(toolchain, options.get("arch"))
    jobs = _jobs(options.get("jobs"))
    planned, problems = [], []
    for kernel in kernels:
        if toolchain.name not in kernel["toolchains"]:
            continue
        obstacle = "\n".join(_obstacles(kernel, toolchain, arch)) or None
        if obstacle and not kernel["optional"]:
            problems.append(f"Kernel {kernel['name']}: {obstacle}")
            continue
        own_env = {} if obstacle else {**toolchain.environment(arch), "KERNEL_ARCH": " ".join(arch)}
        planned.append(
            Planned(
                name=kernel["name"],
                key=_key(kernel, toolchain, arch, obstacle),
                optional=kernel["optional"],
                kernel=kernel,
                toolchain=toolchain.name,
                arch=arch,
                obstacle=obstacle,
                stages=[] if obstacle else _stages(kernel, toolchain, arch),
                env={**own_env, **kernel["env"]},
                jobs=jobs,
                any_status=kernel["ends_with_gpu_test"] and not facts["gpus"],
            )
        )
    refuse("This node cannot build the packs' kernels.", problems)
    return planned
