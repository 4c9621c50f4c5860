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
    ("prefill_attention", 1, lambda t: t[..., :60], "a head size that 8 divides"),
    ("prefill_attention", 2, lambda t: t[1:], r"key is .* expected the shape \[70, any, 64\]"),
    ("prefill_attention", 4, lambda _: 0.0, "the scale is 0.0"),
    ("prefill_attention", 5, lambda prefix: (*prefix[:3], 49), "a block of 16 for all of 49 cached tokens"),
    ("prefill_attention", 6, lambda _: 0, "the window 0; expected positive numbers"),
]
UNSUPPORTED_MODELS = [
    ("project", 0, lambda t: t[:, 1:], r"out is .* expected the shape \[2, 21\]"),
    ("project", 1, lambda t: t.repeat(3, 1), "at most 4 tokens"),
    ("project", 2, lambda t: t[:, 1:], r"weight is .* expected the shape \[any, 136\]"),
    ("route_experts", 2, lambda t: t[:, :5], "between 1 and 4 experts"),
    ("routed_experts", 2, lambda t: t[:, 1:], r"gate_up is .* expected the shape \[12, 80, 136\]"),
    ("routed_experts", 3, lambda t: t.mT.contiguous().mT, "down is .* expected contiguous"),
    ("routed_experts", 5, torch.Tensor.long, "ids is torch.int64"),
    ("delta_rule_decode", 1, lambda t: t[:, 8:], "queries and keys of size 16 for a divisor of 4 heads"),
    ("delta_rule_decode", 5, lambda w: w._replace(a_log=w.a_log.half()), "weights.a_log is torch.float16"),
    ("delta_rule_decode", 5, lambda w: w._replace(conv=w.conv.repeat(1, 3)), "a width from 2 to 8"),
    ("delta_rule_decode", 6, lambda p: p._replace(recurrent=p.recurrent.repeat(1, 1, 9, 1)), "a key size up to 128"),
    ("delta_rule_decode", 7, lambda t: t[1:], r"slots is .* expected the shape \[3\]"),
    ("delta_rule_prefill", 6, lambda p: type(p)(*(part[:3] for part in p)), "the spans need 56 rows and 4 slots"),
]
OPTIONS = {"fused_add_rms_norm": {"vendor": True}, "prefill_attention": {"cached": 20}}
OUT_OF_RANGE = [
    ("rotary_embedding", 0, 100, "a position lies outside cos_sin_cache"),
    ("rotary_embedding", 0, -1, "a position lies outside cos_sin_cache"),
    ("reshape_and_cache", 4, 64, "a slot outside the cache"),
    ("paged_attention_v1", 6, 41, "block_tables names a block outside the cache"),
    ("paged_attention_v1", 7, 561, "more than block_tables or the partitions hold"),
    ("paged_attention_v2", 10, -1, "length is negative"),
    ("copy_blocks", 2, 8, "a block outside the cache"),
    ("routed_experts", 5, 12, "an expert that does not exist"),
    ("delta_rule_decode", 7, 5, "a slot outside the pool"),
]


@pytest.mark.parametrize(("name", "index", "spoil", "message"), UNSUPPORTED + UNSUPPORTED_MODELS)
def test_unsupported(kernels, name, index, spoil, message):
    arguments = make(kernels, name, **OPTIONS.get(name, {}))
    kernels.op[name](*arguments)  # a cached plan must not let the next call through
    arguments[index] = spoil(arguments[index])
    advice = "config.json" if name in kernels.layouts.MODEL_OPS else "FLEETOPS_HOT_PATH_OPS"
    with pytest.raises(ValueError, match=f"hot_path {name}: .*{message}.*{advice}"):
        kernels.op[name](*arguments)


@pytest.mark.parametrize(("name", "index", "value", "message"), OUT_OF_RANGE)
def test_an_index_out_of_range(kernels, name, index, value, message):
    arguments, untouched = make(kernels, name), make(kernels, name)
    for call in arguments, untouched:
        call[index][-1] = value
    with pytest.raises(RuntimeError, match=f"hot_path {name}: .*{message}"):
        kernels.op[name](*arguments)
    kernels.self_test.assert_same(name, arguments, untouched)


@pytest.mark.parametrize("expert", [-1, 12])
def test_an_unknown_expert_among_many_tokens(kernels, expert):
    *arguments, ids = make(kernels, "routed_experts", tokens=40)
    ids[7, 1] = expert
    with pytest.raises(RuntimeError, match="an expert that does not exist"):
        kernels.op["routed_experts"](*arguments, ids)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 5, 0, 0), (4, 2, 1, 1)], "expected rows of its own"),
        ([(0, 0, 0, 0)], "at least one"),
        ([(0, 1, -2, 0)], "slots from -1"),
        ([(0, 5, 0, 1), (5, 2, 1, 2)], "writes the slot 1.*two calls"),
        ([(0, 5, -1, 1), (5, 2, -1, 1)], "writes the slot 1.*two calls"),
    ],
)
def test_spans_that_cannot_run_side_by_side(kernels, spans, message):
    with pytest.raises(ValueError, match=message):
        kernels.spans.Spans(spans, "cpu")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:, 8:].contiguous(), r"expected the shape \[any, 128, any\]"),
        (lambda x: x.repeat(3, 1), "at most 4 tokens"),
        (lambda x: x.repeat(1, 2)[:, :136], "expected contiguous"),
        (torch.Tensor.half, "expected torch.float16"),
    ],
)
def test_a_part_of_a_layer_checks_its_layout(kernels, spoil, message):
    _, x, gate_up, down, *_ = make(kernels, "routed_experts", tokens=2, margin=0)
    kernels.decoding.Program(x).mixture(gate_up[0], gate_up, down, 3, shared=True)
    with pytest.raises(ValueError, match=message):
        kernels.decoding.Program(spoil(x)).mixture(gate_up[0], gate_up, down, 3, shared=True)


def test_a_delta_rule_layer_needs_a_slot_for_each_row(kernels):
    *_, weights, pool, slots = make(kernels, "delta_rule_decode")
    program = kernels.decoding.Program(torch.ones(4, 8))
    with pytest.raises(ValueError, match=r"slots is .* expected the shape \[4\]"):
        program.delta_rule(torch.ones(264, 8), torch.ones(8, 96), weights, pool, slots)


def test_the_error_survives_the_trip_from_a_worker(kernels):
    error = kernels.layouts.UnsupportedArgument("rms_norm", "this", "that")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
