"""compute-sanitizer finds nothing in either path of the CUDA kernels."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import kernel_builds

pytestmark = pytest.mark.slow

WORKLOAD = """
import sys, torch
from tests.support import kernel_builds, kernel_suite
torch.set_num_threads(1)

# On Hopper, cuBLAS's own 16-bit kernels crash under racecheck, and initcheck does not see what they write.
def in_float32(a, b, out=None):
    product = a.float() @ b.float()
    return product.to(a.dtype) if out is None else out.copy_(product)

torch.mm = torch.bmm = in_float32
torch.Tensor.baddbmm_ = lambda out, a, b, beta, alpha: in_float32(a.float() * alpha, b, out)

kernels = kernel_builds.load(sys.argv[1])
for name, cases in kernels.self_test.ALL_CASES.items():
    for dtype in kernel_suite.DTYPES:
        for options in cases + (kernel_suite.CASES[name] if dtype == torch.float16 else []):
            kernels.self_test.compare(kernels.op[name], name, "cuda", dtype, **options)
kernels.plans.SHORT_THREADS = 0  # gives the same batches to the attention kernels of larger ones
kernels.plans.paged_attention.cache_clear()
for options in kernel_suite.ATTENTION:
    kernels.self_test.compare(kernels.ops.paged_attention_v1, "paged_attention_v1", "cuda", torch.float16, **options)
suite = kernel_suite.KernelSuite()
suite.test_a_delta_rule_layer_decodes_as_its_ops_do(kernels, torch.float16)
suite.test_a_mixture_decodes_as_its_ops_do(kernels, torch.float16, shared=True)
suite.test_the_inputs_of_attention_are_those_of_the_ops(kernels, torch.float16)
print("workload finished")
"""


# Past the validation: a plan for four rows, on tensors of two.
OVERRUN = """
import sys, torch
from tests.support import kernel_builds
kernels = kernel_builds.load(sys.argv[1])
out, x = kernels.samples.Samples("cuda", torch.float16).silu_and_mul(shape=(4, 1024), margin=0)
plan, _ = kernels.ops.plans.silu_and_mul(kernels.layouts.layout(out), kernels.layouts.layout(x))
short = out[:2].clone()
kernels.ops._silu_and_mul(plan, short.data_ptr(), x.data_ptr(), 0)
torch.cuda.synchronize()
"""


def sanitize(tool, variant, code):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    kernel_builds.load(variant)
    ours = [] if tool == "initcheck" else ["--kernel-name", "kns=hot_path"]  # initcheck must see torch's writes
    return subprocess.run(
        ["compute-sanitizer", "--tool", tool, *ours, "--error-exitcode", "9", sys.executable, "-c", code, variant],
        cwd=kernel_builds.ROOT,
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # gives each tensor bounds of its own
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("variant", ["cuda", "cuda-portable"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_is_clean(tool, variant):
    run = sanitize(tool, variant, WORKLOAD)
    assert run.returncode == 0, run.stdout[:4000] + run.stderr[-2000:]
    assert "workload finished" in run.stdout
    assert "SUMMARY: 0 " in run.stdout


def test_it_watches_these_kernels():
    assert "Invalid __global__ write" in sanitize("memcheck", "cuda", OVERRUN).stdout
