"""An argument that the kernels cannot take raises, says why, and changes nothing."""

import pickle

import pytest
import torch

from tests.support import kernel_builds
from tests.support.kernel_suite import make

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kernels():
    return kernel_builds.load("cpu")


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


UNSUPPORTED = [
    ("rms_norm", 0, torch.Tensor.double, "out is torch.float64 .* expected float32, float16 or bfloat16"),
    ("rms_norm", 0, lambda t: t.to("meta"), "on meta; expected a cpu tensor"),
    ("rms_norm", 1, torch.Tensor.half, "input is torch.float16 .* expected torch.float32 on cpu"),
    ("rms_norm", 1, lambda t: t[:4], r"expected the shape \[5, 576\]"),
    ("rms_norm", 1, every_other, "expected contiguous elements from dimension 1"),
    ("rms_norm", 2, lambda t: t[:1].expand(576), "weight is .* expected contiguous"),
    ("fused_add_rms_norm", 4, lambda _: 0.5, "residual_alpha is 0.5; expected 1.0"),
    ("silu_and_mul", 1, lambda t: t[:, 1:], r"expected the shape \[5, 3072\]"),
    ("rotary_embedding", 0, torch.Tensor.int, "positions is torch.int32 .* expected torch.int64"),
    ("rotary_embedding", 0, lambda t: t[1:], r"query is .* expected the shape \[6, any\]"),
    ("rotary_embedding", 2, lambda t: t[:, 1:], "key is .* expected whole heads of 64"),
    ("rotary_embedding", 3, lambda _: 32, "expected an even width up to the head size, 32"),
    ("reshape_and_cache", 2, lambda t: t[1:], "key_cache is .* expected the shape"),
    ("reshape_and_cache", 3, lambda t: t[..., :12].contiguous(), "a block size in"),
    ("reshape_and_cache", 4, lambda t: t[1:], r"slot_mapping is .* expected the shape \[21\]"),
    ("reshape_and_cache", 5, lambda _: "fp8", "kv_cache_dtype is 'fp8'"),
    ("topk_softmax", 1, torch.Tensor.long, "topk_ids is torch.int64 .* expected torch.int32"),
    ("topk_softmax", 3, lambda t: t[:, :7], "between 1 and 7 experts"),
    ("paged_attention_v1", 1, lambda t: t.repeat(1, 1, 5), "a head size up to 256"),
    ("paged_attention_v1", 1, lambda t: t[:, :3], "a multiple of 2 heads"),
    ("paged_attention_v1", 4, lambda _: 4, r"value_cache is .* expected the shape \[any, 4, any, 16\]"),
    ("paged_attention_v1", 4, lambda _: torch.tensor([0, 1, 0, 1]), r"the head mapping is \[0, 1, 0, 1\]"),
    ("paged_attention_v1", 7, torch.Tensor.long, "seq_lens is torch.int64"),
    ("paged_attention_v1", 10, lambda _: torch.ones(3), r"alibi_slopes is .* expected the shape \[4\]"),
    ("paged_attention_v1", 12, lambda _: 2.0, "with the scales 2.0 and 1.0"),
    ("paged_attention_v1", 16, lambda _: 4, "blocksparse_vert_stride is 4; expected dense attention"),
    ("paged_attention_v2", 3, lambda t: t[:, :, :1], "tmp_out is .* expected the shape"),
    ("paged_attention_v2", 12, lambda _: 1025, "exp_sum has 2 partitions; expected one for every 512 of 1025 tokens"),
    ("copy_blocks", 0, lambda caches: [caches[0][1:]], "like the other caches"),
    ("copy_blocks", 2, torch.Tensor.int, "block_mapping is torch.int32"),
    ("swap_blocks", 1, lambda t: t[:, 1:].contiguous(), "expected blocks of 4096 bytes"),
]
OUT_OF_RANGE = [
    ("rotary_embedding", 0, 100, "a position lies outside cos_sin_cache"),
    ("rotary_embedding", 0, -1, "a position lies outside cos_sin_cache"),
    ("reshape_and_cache", 4, 64, "a slot outside the cache"),
    ("paged_attention_v1", 6, 41, "block_tables names a block outside the cache"),
    ("paged_attention_v1", 7, 561, "more than block_tables or the partitions hold"),
    ("paged_attention_v2", 10, -1, "length is negative"),
    ("copy_blocks", 2, 8, "a block outside the cache"),
]


@pytest.mark.parametrize(("name", "index", "spoil", "message"), UNSUPPORTED)
def test_unsupported(kernels, name, index, spoil, message):
    arguments = make(kernels, name, **({"vendor": True} if name == "fused_add_rms_norm" else {}))
    getattr(kernels.ops, name)(*arguments)  # a cached plan must not let the next call through
    arguments[index] = spoil(arguments[index])
    with pytest.raises(ValueError, match=f"hot_path {name}: .*{message}.*FLEETOPS_HOT_PATH_OPS"):
        getattr(kernels.ops, name)(*arguments)


@pytest.mark.parametrize(("name", "index", "value", "message"), OUT_OF_RANGE)
def test_an_index_out_of_range(kernels, name, index, value, message):
    arguments, untouched = make(kernels, name), make(kernels, name)
    for call in arguments, untouched:
        call[index][-1] = value
    with pytest.raises(RuntimeError, match=f"hot_path {name}: .*{message}"):
        getattr(kernels.ops, name)(*arguments)
    kernels.self_test.assert_same(name, arguments, untouched)


def test_the_error_survives_the_trip_from_a_worker(kernels):
    error = kernels.layouts.UnsupportedArgument("rms_norm", "this", "that")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
