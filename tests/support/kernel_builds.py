"""Builds each variant of hot_path with the flags of its pack.yml, and imports the pack's Python beside it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import yaml

ROOT = Path(__file__).resolve().parents[2]
PACKS = ROOT / "files" / "packs"
PACK = PACKS / "hot_path"
EMULATION = Path(__file__).with_name("cuda_on_cpu")
CACHE = ROOT / ".local" / "kernel-builds"


def _recipe(variant: str) -> tuple[list[Path], list[str], list[str]]:
    """Returns the sources, the compile command and the link command."""
    kernels = {kernel["name"]: kernel for kernel in yaml.safe_load((PACK / "pack.yml").read_text())["kernels"]}
    kernel = kernels[f"hot_path_{variant.partition('-')[0]}"]
    sources = sorted(path for pattern in kernel["sources"] for path in PACK.glob(pattern))
    portable = ["-DHOT_PATH_PORTABLE"] if variant.endswith("-portable") else []
    if variant.startswith("cpu"):
        return sources, ["g++", "-fPIC", *kernel["flags"], *portable], ["g++", *kernel["link_flags"]]
    if variant == "cuda-emulated":
        flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fvisibility=hidden"]
        traps = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
        return sources, ["g++", "-fPIC", *flags, *traps, f"-I{EMULATION}", "-xc++"], ["g++"]
    nvcc = ["nvcc", "-gencode=arch=compute_{0}{1},code=sm_{0}{1}".format(*torch.cuda.get_device_capability())]
    flags = kernel["flags"] if variant == "hopper" else kernel["flags"]["nvcc"]
    return sources, [*nvcc, "-Xcompiler=-fPIC", "-lineinfo", *flags, *portable], nvcc


def library(variant: str, *flags: str) -> Path:
    """`variant` is cpu, cpu-portable, cuda, cuda-portable, cuda-emulated or hopper. Builds are kept by their inputs."""
    sources, compiler, linker = _recipe(variant)
    inputs = sorted(path for folder in (PACK / "csrc", EMULATION) for path in folder.rglob("*") if path.is_file())
    digest = hashlib.sha256(repr([compiler, flags, [path.read_bytes() for path in inputs]]).encode()).hexdigest()
    built = CACHE / f"{variant}-{digest[:16]}.so"
    if not built.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work, ThreadPoolExecutor(os.cpu_count()) as pool:
            run = functools.partial(subprocess.run, cwd=work, check=True)
            list(pool.map(run, ([*compiler, *flags, "-c", source, "-o", f"{source.stem}.o"] for source in sources)))
            run([*linker, "-shared", *(f"{source.stem}.o" for source in sources), "-o", "built.so"])
            os.replace(Path(work, "built.so"), built)
    return built


def import_package(name: str, folder: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


@functools.lru_cache(maxsize=None)
def load(variant: str, *flags: str) -> SimpleNamespace:
    """Returns the pack's modules, each `op` by its name, and the `device` that their tensors go on."""
    name = f"hot_path_{load.cache_info().misses}"
    with tempfile.TemporaryDirectory() as work:
        shutil.copy(library(variant, *flags), Path(work, "libhot_path.so"))
        shutil.copy(PACK / "hot_path" / "library.py", work)
        import_package(name, PACK / "hot_path").__path__.insert(0, work)
        no_stream = mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True)
        with no_stream if variant == "cuda-emulated" else contextlib.nullcontext():
            loaded = importlib.import_module(f"{name}.library")
    if variant == "cuda-emulated":
        vars(loaded).update(DEVICE="cpu", multiprocessors=lambda _: 12)
    elif variant == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        vars(loaded).update(HOPPER_PATH=str(library("hopper", *flags)))
    names = [path.stem for path in (PACK / "hot_path").glob("[a-z]*.py")]
    modules = {module: importlib.import_module(f"{name}.{module}") for module in names}
    return SimpleNamespace(device=loaded.DEVICE, op=modules["binding"].FUNCTIONS, **modules)


@functools.lru_cache(maxsize=None)
def load_v2() -> SimpleNamespace:
    """Returns the modules of the pack paged_attention_v2 that need no Triton."""
    name = import_package("paged_attention_v2_pack", PACKS / "paged_attention_v2" / "paged_attention_v2").__name__
    modules = "binding", "calls", "record", "torch_backend", "triton_guard"
    return SimpleNamespace(**{module: importlib.import_module(f"{name}.{module}") for module in modules})
