"""Every op against its reference: the CPU kernels on both instruction sets, and the CUDA source run on the CPU."""

import pytest
import torch

from tests.support import kernel_builds, kernel_suite

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["cpu", "cpu-portable", "cuda-emulated"])
def kernels(request):
    return kernel_builds.load(request.param)


class TestKernels(kernel_suite.KernelSuite):
    pass


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rms_norm", {"shape": (300, 576)}),
        ("silu_and_mul", {"shape": (300, 576)}),
        ("rotary_embedding", {"tokens": (300,)}),
        ("reshape_and_cache", {"tokens": 300}),
        ("topk_softmax", {"tokens": 300}),
        ("paged_attention_v1", {}),
        ("prefill_attention", {"tokens": 300, "cached": 99}),
        ("routed_experts", {"tokens": 8, "hidden": 600, "size": 200}),
        ("delta_rule_prefill", {"key_size": 128, "value_size": 128}),
        ("paged_attention_v2", {"lengths": (262144, 9), "heads": 2, "kv_heads": 1, "head_size": 8}),
    ],
)
def test_work_shared_between_threads(name, options):
    kernels, before = kernel_builds.load("cpu"), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        kernels.self_test.compare(kernels.op[name], name, "cpu", torch.float32, **options)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("counts", "capacity"),
    [([120, 128, 140, 0] * 64, 140), ([128] * 255 + [4096], 128), ([4096] * 8 + [0] * 248, 0)],
    ids=["even", "a shared expert", "all tokens alike"],
)
def test_padding_stays_in_proportion_to_the_tokens(counts, capacity):
    assert kernel_builds.load("cpu").blas_experts.capacity_for(counts) == capacity
