"""A kernel as the controller hands it to a node, as a node plans it, and as a build leaves it."""

from __future__ import annotations

from typing import TypedDict


class Output(TypedDict):
    src: str  # a glob in the build's folder
    dests: list[str]  # target paths; one that ends in "/" is a folder. The first is the one that is loaded.
    load: str  # module, library or none
    exports: list[str]


class Kernel(TypedDict):
    name: str
    toolchains: list[str]
    optional: bool
    files: dict[str, str]  # all that the build can read: relative path to SHA-256
    executables: list[str]  # keys of `files`
    sources: list[str]  # keys of `files`; empty if there is a command
    flags: dict[str, list[str]]  # by toolchain
    link_flags: dict[str, list[str]]
    uses: list[str]
    command: list[str]
    ends_with_gpu_test: bool
    env: dict[str, str]
    outputs: list[Output]
    preload: list[str]
    self_test: str | None


class Planned(TypedDict):
    name: str
    key: str
    optional: bool
    kernel: Kernel
    toolchain: str
    arch: list[str]
    obstacle: str | None  # why this node cannot build an optional kernel
    stages: list[list[list[str]]]  # one stage after another; a stage's commands side by side
    env: dict[str, str]
    jobs: int | None  # the user's ceiling
    any_status: bool  # the outputs count even if the command fails


class BuiltFile(TypedDict):
    path: str
    sha: str
    mode: int
    loads_as: int | None  # the index of its output, on the copy that is loaded


class Result(TypedDict):
    files: list[BuiltFile]
    error: str | None  # why an optional kernel has no files


def blobs(kernel: Kernel) -> list[str]:
    """The SHA-256 of every file that the build reads."""
    return sorted(set(kernel["files"].values()))


def module_name(target: str) -> str:
    """`vllm/x.cpython-310-x86_64-linux-gnu.so` is imported as `vllm.x`."""
    *packages, file = target.split("/")
    return ".".join([*packages, file.partition(".")[0]])
