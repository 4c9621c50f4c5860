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
kernels = kernel_builds.load(sys.argv[1])
for name, cases in kernels.self_test.CASES.items():
    for dtype in kernel_suite.DTYPES:
        for options in cases + (kernel_suite.CASES[name] if dtype == torch.float16 else []):
            kernels.self_test.compare(getattr(kernels.ops, name), name, "cuda", dtype, **options)
print("workload finished")
"""


@pytest.mark.parametrize("variant", ["cuda", "cuda-portable"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_is_clean(tool, variant):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    kernel_builds.library(variant)
    ours = [] if tool == "initcheck" else ["--kernel-name", "kns=hot_path"]  # initcheck must see torch's writes
    run = subprocess.run(
        ["compute-sanitizer", "--tool", tool, *ours, "--error-exitcode", "9", sys.executable, "-c", WORKLOAD, variant],
        cwd=kernel_builds.ROOT,
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # gives each tensor bounds of its own
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout[:4000] + run.stderr[-2000:]
    assert "workload finished" in run.stdout
    assert "SUMMARY: 0 " in run.stdout
