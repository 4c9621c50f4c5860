import pytest
import torch

from tests.support import kernel_builds, kernel_suite

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kernels():
    return kernel_builds.load("cpu")


@pytest.fixture(scope="module")
def op():
    return kernel_builds.load_v2().binding.python_backend("torch")


@pytest.mark.parametrize("dtype", kernel_suite.DTYPES, ids=str)
def test_matches_the_reference(kernels, op, dtype):
    for options in kernel_suite.ATTENTION:
        kernels.self_test.compare(op, "paged_attention_v2", "cpu", dtype, **options)


@pytest.mark.parametrize("partitions", [1, 2, 7])
def test_works_in_steps_of_bounded_size(kernels, op, monkeypatch, partitions):
    backend, sizes = kernel_builds.load_v2().torch_backend, []
    gather = backend._gather
    monkeypatch.setattr(backend, "STEP_ELEMENTS", partitions * 512 * 2 * 64)
    monkeypatch.setattr(backend, "_gather", lambda *args: sizes.append(gather(*args).numel()) or gather(*args))
    kernels.self_test.compare(op, "paged_attention_v2", "cpu", torch.float32, lengths=(1100, 3, 600), alibi=True)
    assert max(sizes) <= backend.STEP_ELEMENTS


def test_the_longest_context(kernels, op):
    options = {"lengths": (262144, 9), "heads": 2, "kv_heads": 1, "head_size": 8, "vendor": True}
    kernels.self_test.compare(op, "paged_attention_v2", "cpu", torch.float16, **options)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (3, lambda t: t[:, :, :1], r"tmp_out is .* expected torch.float32 \[3, 4, 2, 64\]"),
        (4, lambda t: t[0], "query has 2 dimensions; expected 3"),
        (4, torch.Tensor.double, "query is torch.float64"),
        (4, lambda t: t.repeat(1, 1, 5), "the head size is 320"),
        (4, lambda t: t.repeat_interleave(2, -1)[..., ::2], "query is .* contiguous from dimension 2"),
        (7, lambda _: 4, "num_kv_heads is 4; expected 2"),
        (7, lambda _: torch.tensor([0, 1, 0, 1]), r"mapping is \[0, 1, 0, 1\]; expected \[0, 0, 1, 1\]"),
        (10, lambda t: t + 31, "longer than block_tables or the partitions hold"),
        (11, lambda _: 24, "block_size is 24; expected a divisor of 512"),
        (12, lambda _: 1025, "exp_sum has 2 partitions"),
        (14, lambda _: "fp8", "kv_cache_dtype and its scales are .'fp8'"),
        (19, lambda _: 4, "blocksparse_vert_stride is 4"),
    ],
)
def test_a_bad_argument_raises(kernels, op, index, spoil, message):
    arguments = kernel_suite.make(kernels, "paged_attention_v2")
    arguments[index] = spoil(arguments[index])
    with pytest.raises((ValueError, RuntimeError), match=message):
        op(*arguments)
