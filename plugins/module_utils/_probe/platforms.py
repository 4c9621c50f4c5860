"""Where each vendor's software lies, and the environment that it needs."""

from __future__ import annotations

import glob
import os
import re
from typing import Mapping, Sequence, TypedDict

from .._base.children import SYSTEM_PATH
from .machine import Torch


def service_environment(*layers: Mapping[str, object]) -> dict[str, str]:
    """A clean base under `layers`, of which later ones win.

    Nothing is inherited, so a login shell, systemd and a container all start the same server. The user site
    is off because it differs between the account that probes and the account that serves.
    """
    merged = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "PYTHONNOUSERSITE": "1"}
    for layer in layers:
        merged.update((str(name), str(value)) for name, value in layer.items())
    return merged


COREX_HOME = "/usr/local/corex"
CUDA_HOME = "/usr/local/cuda"
ROCM_HOME = "/opt/rocm"
_MOUNTED_DRIVER = "/usr/local/nvidia"  # where container platforms put NVIDIA's driver
TOOLCHAINS = {"corex": "corex", "nvidia": "nvcc", "amd": "host", "cpu": "host"}  # each platform's default


class Corex(TypedDict):
    root: str
    real_root: str
    version: str | None
    libraries: list[str]


def corex_version(release_file: str, real_root: str) -> str | None:
    """The version in release-corex.txt, or else in the folder's name."""
    found = re.search(r"\d+(\.\d+)+", release_file) or re.search(r"\d+(\.\d+)+", os.path.basename(real_root))
    return found[0] if found else None


def find_corex(env: Mapping[str, str]) -> Corex | None:
    root = env.get("COREX_HOME", COREX_HOME)
    if not os.path.isdir(root):
        return None
    try:
        with open(os.path.join(root, "release-corex.txt"), encoding="utf-8", errors="replace") as stream:
            release = stream.read()
    except FileNotFoundError:
        release = ""
    real_root = os.path.realpath(root)
    libraries = glob.glob(os.path.join(glob.escape(root), "lib64", "libcorex_*.so"))
    return Corex(
        root=root,
        real_root=real_root,
        version=corex_version(release, real_root),
        libraries=sorted(map(os.path.basename, libraries)),
    )


def _present(*folders: str) -> list[str]:
    return [folder for folder in folders if os.path.isdir(folder)]


def search_path(first: Sequence[str], path: str) -> str:
    """`path`, led by those folders of `first` that it lacks."""
    folders = path.split(os.pathsep)
    return os.pathsep.join([*dict.fromkeys(folder for folder in first if folder not in folders), *folders])


def default_environment(corex: Corex | None, env: Mapping[str, str]) -> dict[str, str]:
    """What the vendor's image sets for a login shell, and a service would otherwise lack."""
    if corex:
        root = corex["root"]
        site = f"{root}/lib64/python3/dist-packages"
        return {
            "PATH": search_path([f"{root}/bin"], SYSTEM_PATH),
            "PYTHONPATH": site,
            "LD_LIBRARY_PATH": f"{root}/lib64:/usr/local/openmpi/lib:{site}/ixformer",
            "VLLM_ENGINE_ITERATION_TIMEOUT_S": "3600",
        }
    programs = _present(f"{env.get('CUDA_HOME', CUDA_HOME)}/bin", f"{_MOUNTED_DRIVER}/bin")
    defaults = {"PATH": search_path(programs, SYSTEM_PATH)}
    if _present(f"{_MOUNTED_DRIVER}/lib64"):
        defaults["LD_LIBRARY_PATH"] = f"{_MOUNTED_DRIVER}/lib64"
    return defaults


def rocm_programs(env: Mapping[str, str]) -> str:
    return os.path.join(env.get("ROCM_PATH", ROCM_HOME), "bin")


def choose(of_tool: str | None, corex_compiler: bool, torch: Torch | None) -> str:
    """`of_tool` is the platform whose GPU tool the node has.

    A CoreX folder alone makes no CoreX node, and a GPU that the installed torch cannot use does not count.
    """
    if corex_compiler or of_tool == "corex":
        return "corex"
    return of_tool if of_tool and not (torch and torch["cpu_only"]) else "cpu"
