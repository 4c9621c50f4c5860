"""Both paths of the CUDA kernels, and the Python backends of paged_attention_v2, on a real GPU."""

import subprocess
import sys

import pytest
import torch

from tests.support import kernel_builds, kernel_suite

pytestmark = pytest.mark.slow

GRAPHABLE = [
    name for name in kernel_suite.CASES if name not in ("swap_blocks", "prefill_attention", "delta_rule_prefill")
]
LONG = [
    {"lengths": (262144, 8193, 1), "heads": 4, "kv_heads": 1, "head_size": 256, "vendor": True},
    {"lengths": (9000, 700, 12345), "heads": 32, "kv_heads": 8, "head_size": 128, "alibi": True},
]
QWEN_DELTA = {"key_heads": 16, "heads": 32, "key_size": 128, "value_size": 128}
MODEL_SIZES = [
    ("prefill_attention", {"tokens": 2100, "cached": 20005, "heads": 4, "kv_heads": 1, "head_size": 256}),
    ("prefill_attention", {"tokens": 2100, "cached": 5003, "heads": 32, "kv_heads": 8, "head_size": 128}),
    ("prefill_attention", {"tokens": 256, "cached": 131072, "heads": 16, "kv_heads": 2, "head_size": 256}),
    ("prefill_attention", {"tokens": 250, "cached": 130003, "heads": 4, "kv_heads": 1, "head_size": 256}),
    ("project", {"tokens": 1, "width": 12352, "depth": 2048}),
    ("project", {"tokens": 4, "width": 2048, "depth": 4096}),
    ("routed_experts", {"tokens": 1, "experts": 40, "k": 9, "hidden": 2048, "size": 128}),
    ("routed_experts", {"tokens": 1000, "experts": 20, "k": 9, "hidden": 2048, "size": 512, "crowd": 1}),
    ("routed_experts", {"tokens": 4096, "experts": 257, "k": 9, "hidden": 256, "size": 128, "crowd": 1}),
    ("delta_rule_decode", {"slots": (2, 0, -1, 5), **QWEN_DELTA}),
    ("delta_rule_prefill", {"spans": [(0, 1500, 0, 0), (1500, 77, -1, 1)], **QWEN_DELTA}),
]


@pytest.fixture(scope="module", params=["cuda", "cuda-portable"])
def kernels(request):
    kernels = kernel_builds.load(request.param)
    assert {"cuda": "nvidia", "cuda-portable": "portable"}[request.param] == kernels.library.VARIANT
    return kernels


class TestKernels(kernel_suite.KernelSuite):
    pass


def tensors(arguments):
    flat = [item for each in arguments for item in (each if isinstance(each, (list, tuple)) else [each])]
    return [item for item in flat if isinstance(item, torch.Tensor)]


def assert_graph_replays(kernels, op, name, **options):
    """Capture runs on a stream of its own, so this also shows that an op takes the current stream."""
    options = options or kernels.self_test.ALL_CASES[name][-1]
    found, fresh, expected = (
        getattr(kernels.samples.Samples(device, torch.float16, seed), name)(**options)
        for device, seed in (("cuda", 0), ("cuda", 1), ("cpu", 1))
    )
    op(*found)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(*found)
    for old, new in zip(tensors(found), tensors(fresh)):
        (old if old._base is None else old._base).copy_(new if new._base is None else new._base)
    graph.replay()
    getattr(kernels.reference, name)(*expected)
    kernels.self_test.assert_same(name, found, expected)


@pytest.mark.parametrize("name", GRAPHABLE)
def test_a_captured_graph_replays_on_new_values(kernels, name):
    assert_graph_replays(kernels, kernels.op[name], name)


def test_a_graph_captures_the_experts_of_a_large_batch(kernels):
    assert_graph_replays(kernels, kernels.op["routed_experts"], "routed_experts", tokens=256)


@pytest.mark.parametrize(("name", "options"), MODEL_SIZES, ids=str)
def test_the_models_own_sizes(kernels, name, options):
    """The reference runs on the GPU too: on the host it would take minutes."""
    found, expected = (kernel_suite.make(kernels, name, torch.float16, **options) for _ in range(2))
    kernels.op[name](*found)
    getattr(kernels.reference, name)(*expected)
    kernels.self_test.assert_same(name, found, expected)


def test_prefill_memory_does_not_grow_with_the_context(kernels):
    peaks = []
    for cached in 8192, 65536:
        options = {"tokens": 8192, "cached": cached, "kv_heads": 1, "head_size": 256}
        arguments = kernel_suite.make(kernels, "prefill_attention", torch.float16, **options)
        peaks.append(peak_bytes(lambda: kernels.op["prefill_attention"](*arguments)))  # noqa: B023
    assert peaks[1] <= peaks[0] < 192 * 2**20


@pytest.mark.parametrize("options", LONG, ids=["262144", "ragged"])
@pytest.mark.parametrize("name", ["paged_attention_v1", "paged_attention_v2"])
def test_long_contexts(kernels, name, options):
    kernels.self_test.compare(getattr(kernels.ops, name), name, "cuda", torch.float16, **options)


@pytest.mark.parametrize("multiprocessors", [1, 3, 100], ids=["many waves", "long partitions", "one wave"])
def test_the_attention_kernels_of_larger_batches_take_every_shape(kernels, monkeypatch, multiprocessors):
    """The suite's batches are so small that they would all be given short partitions."""
    monkeypatch.setattr(kernels.plans, "SHORT_THREADS", 0)
    monkeypatch.setattr(kernels.plans, "paged_attention", kernels.plans.paged_attention.__wrapped__)
    monkeypatch.setattr(kernels.library, "multiprocessors", lambda _: multiprocessors)
    for name in "paged_attention_v1", "paged_attention_v2":
        for dtype in torch.float16, torch.bfloat16:
            for options in kernel_suite.ATTENTION:
                kernels.self_test.compare(kernels.op[name], name, "cuda", dtype, **options)


@pytest.mark.parametrize("shape", [(70000, 8), (70000, 2, 8), (2, 70000, 8)], ids=str)
@pytest.mark.parametrize("name", ["rms_norm", "silu_and_mul"])
def test_more_rows_than_one_dimension_of_a_grid_holds(kernels, name, shape):
    def build(samples):
        out, x, *rest = getattr(samples, name)(shape=(shape[0], *(size + 1 for size in shape[1:-1]), 8))
        return [out, x, *rest] if len(shape) == 2 else [out[:, 1:], x[:, 1:], *rest]

    kernel_suite.check(kernels, name, build, torch.float16)


def test_blocks_more_than_2_31_elements_into_the_cache(kernels):
    out, query, keys, values, *rest = kernel_suite.make(kernels, "paged_attention_v1", torch.float16, lengths=(100,))
    kernels.ops.paged_attention_v1(out, query, keys, values, *rest)
    step = 2**29
    room = torch.empty(len(keys) * step, dtype=torch.float16, device="cuda")
    far = [room[i * 4096 :].as_strided(c.shape, (step, *c.stride()[1:])).copy_(c) for i, c in enumerate((keys, values))]
    again = torch.empty_like(out)
    kernels.ops.paged_attention_v1(again, query, *far, *rest)
    assert torch.equal(again, out)


def peak_bytes(work):
    torch.ones(8, 8, device="cuda").mm(torch.ones(8, 8, device="cuda"))  # the BLAS takes its workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def test_the_self_test_needs_little_memory(kernels):
    def work():
        for name, cases in kernels.self_test.ALL_CASES.items():
            for options in cases:
                kernels.self_test.compare(kernels.op[name], name, "cuda", torch.float32, **options)

    assert peak_bytes(work) < 8 * 2**20


def test_host_tensors_are_refused(kernels):
    with pytest.raises(ValueError, match="on cpu; expected a cuda tensor"):
        kernels.ops.silu_and_mul(torch.empty(1, 8), torch.empty(1, 16))


@pytest.mark.parametrize(
    ("name", "options", "indices", "message"),
    [
        ("rotary_embedding", {}, "a[0]", "outside cos_sin_cache"),
        ("reshape_and_cache", {}, "a[4]", "slot outside the cache"),
        ("paged_attention_v1", {}, "a[6]", "leads outside the cache"),
        ("paged_attention_v1", {"lengths": (900,) * 70}, "a[6]", "leads outside the cache"),
        ("prefill_attention", {"cached": 20}, "a[5][2]", "Assertion"),
        ("routed_experts", {"tokens": 40}, "a[5]", "an expert that does not exist"),
        ("copy_blocks", {}, "a[2]", "block outside the cache"),
        ("routed_experts", {}, "a[5]", "an expert that does not exist"),
        ("delta_rule_decode", {}, "a[7]", "slot outside the pool"),
    ],
)
def test_a_bad_index_stops_the_kernel(name, options, indices, message):
    """In a child, since a failed assertion ends the process's use of the GPU."""
    code = (
        "import torch; from tests.support import kernel_builds as b; k = b.load('cuda');"
        f"a = k.samples.Samples('cuda', torch.float16).{name}(**{options}); {indices}.fill_(10**6);"
        f"k.op[{name!r}](*a); torch.cuda.synchronize()"
    )
    child = subprocess.run(
        [sys.executable, "-c", code], cwd=kernel_builds.ROOT, capture_output=True, text=True, check=False
    )
    assert child.returncode != 0
    assert message in child.stdout + child.stderr


@pytest.mark.parametrize("backend", ["torch", "triton"])
class TestPythonBackends:
    @pytest.mark.parametrize(
        ("dtype", "options"),
        [
            *((torch.float16, options) for options in (*kernel_suite.ATTENTION, *LONG)),
            *((dtype, {"head_size": 256, "alibi": True}) for dtype in (torch.float32, torch.bfloat16)),
        ],
    )
    def test_matches_the_reference(self, backend, dtype, options):
        op = kernel_builds.load_v2().binding.python_backend(backend)
        kernel_builds.load("cuda").self_test.compare(op, "paged_attention_v2", "cuda", dtype, **options)

    def test_a_captured_graph_replays_on_new_values(self, backend):
        op = kernel_builds.load_v2().binding.python_backend(backend)
        assert_graph_replays(kernel_builds.load("cuda"), op, "paged_attention_v2")
