import ctypes
from pathlib import Path

import torch

_kernel = ctypes.CDLL(str(Path(__file__).with_name("libwrapping_silu.so"))).silu_and_mul
_kernel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]


def silu_and_mul(out, x):
    x, width = x.contiguous(), out.shape[-1]
    _kernel(out.data_ptr(), x.data_ptr(), out.numel() // width, width)


if __name__ == "__main__":
    sample, found = torch.randn(4, 128), torch.empty(4, 64)
    silu_and_mul(found, sample)
    torch.testing.assert_close(found, torch.nn.functional.silu(sample[:, :64]) * sample[:, 64:])
