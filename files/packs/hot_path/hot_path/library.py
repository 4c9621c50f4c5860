"""Loads the compiled kernels. csrc/abi.h declares their interface."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Callable, Optional

import torch

PATH = os.path.join(os.path.dirname(__file__), "libhot_path.so")
HOPPER_PATH = os.path.join(os.path.dirname(__file__), "libhot_path_hopper.so")

Entry = Callable[..., Optional[bytes]]

try:
    _library = ctypes.CDLL(PATH, mode=os.RTLD_NOW)
except OSError as error:
    raise ImportError(
        f"hot_path cannot load its kernels: {error}. Run deploy.yml to build them for this node, or remove the pack."
    ) from error


def entry(name: str, arguments: int, library: ctypes.CDLL = _library) -> Entry:
    """Returns a function of the library. All take pointer-sized arguments and return a C string."""
    try:
        function = getattr(library, f"hot_path_{name}")
    except AttributeError as error:
        raise ImportError(f"{library._name} lacks hot_path_{name}. Run deploy.yml to rebuild it.") from error
    function.argtypes = [ctypes.c_void_p] * arguments
    function.restype = ctypes.c_char_p
    return function  # type: ignore[no-any-return]


DEVICE = (entry("device", 0)() or b"").decode()
VARIANT = (entry("variant", 0)() or b"").decode()
IS_FOR_GPU = DEVICE != "cpu"


def failure(op: str, error: bytes) -> RuntimeError:
    return RuntimeError(f"hot_path {op}: {error.decode()}")


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def suits_hopper(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels of libhot_path_hopper.so are the ones for such tensors."""
    return VARIANT == "nvidia" and dtype != torch.float32 and torch.cuda.get_device_capability(device) == (9, 0)


@functools.lru_cache(maxsize=None)
def hopper_entry(name: str, arguments: int) -> Entry:
    try:
        return entry(name, arguments, ctypes.CDLL(HOPPER_PATH, mode=os.RTLD_NOW))
    except OSError as error:
        raise ImportError(
            f"hot_path cannot load its kernels for this Hopper GPU: {error}. "
            "They need CUDA 12 or later: set CUDA_HOME in vllm_env, and run deploy.yml."
        ) from error


# From a device's index to what its kernels run on: the current stream, or the number of threads.
executor: Callable[[int], int]
if DEVICE == "cpu":

    def executor(_device: int) -> int:
        return int(torch.get_num_threads())

elif hasattr(torch._C, "_cuda_getCurrentRawStream"):
    executor = torch._C._cuda_getCurrentRawStream  # the public way builds an object, which costs as much as a launch
else:
    raise ImportError(
        f"{PATH} was built for a GPU, but torch {torch.__version__} has no GPU support. "
        "Set vllm_toolchain to host, or vllm_python to an interpreter with a GPU build of torch."
    )
