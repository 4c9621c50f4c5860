"""Loads the compiled kernels. csrc/abi.h declares their interface."""

from __future__ import annotations

import ctypes
import os
from typing import Callable

import torch

PATH = os.path.join(os.path.dirname(__file__), "libhot_path.so")

try:
    _library = ctypes.CDLL(PATH, mode=os.RTLD_NOW)
except OSError as error:
    raise ImportError(
        f"hot_path cannot load its kernels: {error}. Run deploy.yml to build them for this node, or remove the pack."
    ) from error


def entry(name: str, arguments: int) -> Callable[..., bytes | None]:
    """Returns a function of the library. All take pointer-sized arguments and return a C string."""
    try:
        function = getattr(_library, f"hot_path_{name}")
    except AttributeError as error:
        raise ImportError(f"{PATH} lacks hot_path_{name}. Run deploy.yml to rebuild it.") from error
    function.argtypes = [ctypes.c_void_p] * arguments
    function.restype = ctypes.c_char_p
    return function  # type: ignore[no-any-return]


DEVICE = (entry("device", 0)() or b"").decode()
VARIANT = (entry("variant", 0)() or b"").decode()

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
