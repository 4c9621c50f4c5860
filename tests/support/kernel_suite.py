"""What every build of hot_path must do. The CPU and the GPU tests inherit it and supply the fixture `kernels`."""

import math

import pytest
import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# Widths that are and are not whole vectors, that fit a block's registers and that do not; margins that break alignment.
ROWS = [
    {"shape": shape, "margin": margin}
    for shape, margin in [((1, 1), 0), ((0, 64), 0), ((3, 7), 0), ((40, 2048), 0), ((2, 9000), 8), ((2, 3, 1100), 1)]
]
ATTENTION = [
    *({"lengths": (19, 513), "head_size": size} for size in (8, 80, 96, 112, 120, 128, 192, 256)),
    *({"lengths": (600, 5), "block_size": size, "head_size": 32} for size in (8, 32, 128, 512)),
    *({"lengths": (520,), "heads": q, "kv_heads": kv, "alibi": True} for q, kv in [(2, 2), (9, 3), (7, 1), (16, 2)]),
    {"lengths": (0, 1, 7, 8, 9, 255, 256, 257, 511, 512, 1024, 1025), "heads": 2, "kv_heads": 1, "head_size": 16},
    {"lengths": (9000, 3), "heads": 2, "kv_heads": 1, "head_size": 16, "vendor": True, "alibi": True},
    {"lengths": (1500,), "sharpness": 40.0},  # logits past 88, where a plain exp overflows
    # A GPU takes the smallest batches in short partitions, and the largest in none.
    *({"lengths": (70, 0, 33), "head_size": size, "heads": 5, "kv_heads": 1, "alibi": True} for size in (8, 80)),
    *({"lengths": (290,), "head_size": 256, "block_size": size} for size in (8, 128)),
    {"lengths": (1100, *range(1, 70)), "heads": 1, "kv_heads": 1, "head_size": 8},
    # A sequence that keeps pace with its batch is cut less finely, or not at all.
    *({"lengths": (1300, other), "heads": 2, "kv_heads": 1, "head_size": 16} for other in (1290, 900)),
    {"lengths": (0,)},
    {"lengths": ()},
]
SIZES = [{}, {"key_heads": 1, "heads": 2, "key_size": 128, "value_size": 64}]  # the second suits tensor cores
CASES = {
    "rms_norm": ROWS,
    "fused_add_rms_norm": [*ROWS, {"vendor": True}],
    "silu_and_mul": ROWS,
    "rotary_embedding": [
        {"neox": neox, **options}
        for neox in (True, False)
        for options in (
            {"tokens": (0,)},
            {"tokens": (2, 3), "margin": 1},
            {"tokens": (9,), "heads": 32, "kv_heads": 8, "head_size": 128, "rotary_dim": 128},
            {"head_size": 256, "rotary_dim": 64},
            {"head_size": 80, "rotary_dim": 20},
            {"head_size": 6, "rotary_dim": 2},
        )
    ],
    "reshape_and_cache": [
        {"tokens": 0},
        {"tokens": 1, "kv_heads": 1, "head_size": 256},
        {"tokens": 150, "head_size": 120, "block_size": 32},
        {"margin": 1, "block_size": 8},
    ],
    "topk_softmax": [
        {"tokens": 0},
        {"tokens": 70},
        {"experts": 1, "k": 1},
        {"experts": 8, "k": 2, "margin": 1},
        {"experts": 37, "k": 37},
        {"experts": 700, "k": 10},
    ],
    "paged_attention_v1": ATTENTION,
    "paged_attention_v2": ATTENTION,
    "copy_blocks": [{"pairs": 0}, {"layers": 0}, {"layers": 70, "pairs": 2}, {"pairs": 9}],
    "swap_blocks": [
        {"direction": direction, **options}
        for direction in ("in", "out", "within")
        for options in ({"pinned": False}, {"pairs": 150, "size": 2056}, {"size": 7})
    ],
    "prefill_attention": [
        {"tokens": 0},
        {"tokens": 1},
        {"tokens": 1, "cached": 1},
        {"tokens": 129, "cached": 128, "heads": 1, "kv_heads": 1, "head_size": 128},
        {"tokens": 45, "cached": 300, "heads": 7, "kv_heads": 1, "head_size": 80, "block_size": 8},
        {"tokens": 20, "cached": 200, "heads": 6, "kv_heads": 3, "head_size": 192, "block_size": 128},
        {"tokens": 9, "cached": 4090, "heads": 2, "kv_heads": 1, "head_size": 16, "block_size": 32},
        {"tokens": 9, "cached": 4100, "heads": 2, "kv_heads": 1, "head_size": 8, "window": 10},
        # Few tokens over a long prefix, which a GPU splits.
        {"tokens": 70, "cached": 1537, "heads": 6, "kv_heads": 2, "head_size": 200, "block_size": 512},
        {"tokens": 3, "cached": 12288, "heads": 4, "kv_heads": 2, "head_size": 8, "sharpness": 40.0},
        {"tokens": 30, "cached": 50, "sharpness": 40.0},
        {"tokens": 30, "alibi": True, "margin": 1},
        {"tokens": 30, "window": 1},
    ],
    "project": [
        {"tokens": 0},
        {"tokens": 1, "width": 1, "depth": 1},
        {"tokens": 3, "width": 70, "depth": 2048},
        {"tokens": 4, "depth": 1100, "margin": 1},
    ],
    "route_experts": [
        {"tokens": 0},
        {"tokens": 70},
        {"experts": 1, "k": 1},
        {"experts": 32, "k": 32, "shared": False},
        {"experts": 512, "k": 10},
    ],
    "routed_experts": [
        {"tokens": 0},
        {"tokens": 2, "experts": 40, "k": 9, "hidden": 8, "size": 600},
        {"experts": 8, "k": 2, "hidden": 2056, "size": 8},
        {"tokens": 3, "hidden": 1, "size": 1},
        {"tokens": 30, "hidden": 21, "size": 13, "margin": 1},
        {"tokens": 30, "experts": 1, "k": 1},
        {"tokens": 60, "experts": 50, "k": 2, "crowd": 2},
        {"tokens": 193, "experts": 30, "crowd": 1, "hidden": 328, "size": 136},
    ],
    "delta_rule_decode": [
        {"slots": ()},
        {"slots": (-1, -1)},
        {"key_heads": 1, "heads": 3, "key_size": 128, "value_size": 256, "width": 8},
        {"key_heads": 1, "heads": 1, "key_size": 100, "value_size": 255, "width": 2},
        {"key_size": 1, "value_size": 1, "width": 5},
    ],
    "delta_rule_prefill": [
        {"spans": ()},
        {"spans": [(0, 20, -1, -1)]},
        {"spans": [(18, 1, 0, 2), (1, 17, 0, 1), (19, 3, 3, 3), (22, 33, 4, -1)], "width": 8, "heads": 2},
        {"key_heads": 1, "heads": 3, "key_size": 7, "value_size": 41, "width": 2},
        {"spans": [(0, 18, 0, 0)], "key_heads": 1, "heads": 1, "key_size": 100, "value_size": 256},
        {"spans": [(1, 81, 0, -1), (82, 1, -1, 1)], "key_heads": 1, "heads": 1, "key_size": 128, "value_size": 64},
    ],
}


def make(kernels, name, dtype=torch.float32, **options):
    return getattr(kernels.samples.Samples(kernels.device, dtype), name)(**options)


def check(kernels, name, build, dtype=torch.float32):
    """Compares an op with its reference on the arguments that build(samples) returns."""
    found, expected = (build(kernels.samples.Samples(device, dtype)) for device in (kernels.device, "cpu"))
    kernels.op[name](*found)
    getattr(kernels.reference, name)(*expected)
    kernels.self_test.assert_same(name, found, expected)


class KernelSuite:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("name", CASES)
    def test_matches_the_reference(self, kernels, name, dtype):
        for options in (*kernels.self_test.ALL_CASES[name], *CASES[name]):
            try:
                kernels.self_test.compare(kernels.op[name], name, kernels.device, dtype, **options)
            except AssertionError as error:
                pytest.fail(f"{options}: {error}")

    def test_norm_takes_the_heads_of_a_fused_projection(self, kernels):
        def build(samples):
            return [samples.blank(5, 3, 64), samples.random(5, 192, margin=64).view(5, 3, 64), samples.random(64), 1e-6]

        check(kernels, "rms_norm", build)

    def test_silu_takes_rows_with_two_strides(self, kernels):
        check(kernels, "silu_and_mul", lambda s: [s.blank(5, 3, 64), s.random(5, 384, margin=64).view(5, 3, 128)])

    def test_norm_squares_do_not_overflow_float16(self, kernels):
        check(
            kernels, "rms_norm", lambda s: [s.blank(2, 64), s.random(2, 64) * 9000, s.random(64), 1e-6], torch.float16
        )

    def test_rotary_takes_separate_heads(self, kernels):
        def build(samples):
            positions, _, _, *rest = samples.rotary_embedding()
            return [positions, samples.random(7, 4, 64, margin=8), samples.random(7, 2, 64, margin=16), *rest]

        check(kernels, "rotary_embedding", build)

    def test_silu_is_accurate_element_by_element(self, kernels):
        gate = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e30, -200, 200, 1e30, math.inf, math.nan])])
        out = torch.empty_like(gate, device=kernels.device)
        kernels.ops.silu_and_mul(out, torch.cat([gate, torch.ones_like(gate)]).to(kernels.device))
        expected = torch.nn.functional.silu(gate.double()).float()
        torch.testing.assert_close(out.cpu(), expected, rtol=2e-5, atol=1e-30, equal_nan=True)

    @pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
    def test_every_narrow_value_rounds_as_torch_does(self, kernels, dtype):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(16, -1)
        for addend in (values, values.roll(1), values.roll(1031), -values.roll(3)):
            x, residual = addend.to(kernels.device, copy=True), values.to(kernels.device, copy=True)
            kernels.ops.fused_add_rms_norm(x, residual, torch.ones_like(x[0]), 1e-6)
            torch.testing.assert_close(residual.cpu(), values + addend, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("experts", [12, 300])
    def test_topk_breaks_ties_by_index_and_takes_masked_experts_last(self, kernels, experts):
        def build(samples):
            *outputs, logits = samples.topk_softmax(tokens=3, experts=experts)
            logits[0], logits[1, :-3], logits[2] = 0.25, -math.inf, logits[2].round() + 500
            return [*outputs, logits]

        check(kernels, "topk_softmax", build)

    def test_topk_chooses_valid_experts_from_nan(self, kernels):
        weights, ids, rows, logits = make(kernels, "topk_softmax")
        logits[:] = math.nan
        kernels.ops.topk_softmax(weights, ids, rows, logits)
        assert weights.isnan().all()
        assert ids.tolist() == [list(range(8))] * 5

    def test_attention_reads_what_reshape_and_cache_wrote(self, kernels):
        """Against PyTorch's own attention, so that a mistake about the layout cannot hide in the reference."""
        samples = kernels.samples.Samples(kernels.device, torch.float32)
        out, query, keys, values, *rest = samples.paged_attention_v1(lengths=(70,), heads=4, kv_heads=2)
        key, value, tokens = samples.random(70, 2, 64), samples.random(70, 2, 64), torch.arange(70).to(kernels.device)
        slots = rest[2][0, tokens // 16] * 16 + tokens % 16
        kernels.ops.reshape_and_cache(key, value, keys, values, slots, "auto", 1.0, 1.0)
        kernels.ops.paged_attention_v1(out, query, keys, values, *rest)
        key, value = (tensor.cpu().transpose(0, 1).repeat_interleave(2, 0) for tensor in (key, value))
        expected = torch.nn.functional.scaled_dot_product_attention(query.cpu()[0, :, None], key, value, scale=rest[1])
        torch.testing.assert_close(out.cpu()[0], expected[:, 0], rtol=1e-4, atol=1e-5)

    def test_prefill_in_many_tiles_and_bands(self, kernels, monkeypatch):
        for name, value in ("KEY_TILE", 32), ("SCORE_BYTES", 4096), ("BAND_ELEMENTS", 1600):
            monkeypatch.setattr(kernels.blas_attention, name, value)
        for options in {"alibi": True}, {"window": 20}:
            check(kernels, "prefill_attention", lambda s, o=options: s.prefill_attention(70, 45, head_size=16, **o))

    @pytest.mark.parametrize("cached", [64, 250, 256])
    def test_prefill_takes_several_tiles_of_the_cache_at_once(self, kernels, monkeypatch, cached):
        """Three at a time, so that the longer prefixes take several rounds and leave a rest."""
        for name, value in ("KEY_TILE", 32), ("SPLIT_ELEMENTS", 3 * 2 * 32 * 16):
            monkeypatch.setattr(kernels.blas_attention, name, value)
        for options in {}, {"alibi": True}, {"window": cached}:
            check(kernels, "prefill_attention", lambda s, o=options: s.prefill_attention(7, cached, head_size=16, **o))

    def test_prefill_keeps_large_scores_exact_in_float16(self, kernels):
        """Every score is near 200, where float16 has steps of an eighth."""

        def build(samples):
            out, query, key, *rest = samples.prefill_attention(tokens=40)
            query[:, :, 0], key[:, :, 0] = 20, 27
            return [out, query, key, *rest]

        check(kernels, "prefill_attention", build, torch.float16)

    @pytest.mark.parametrize("tokens", [2, 40])
    def test_nan_in_one_token_reaches_no_other_through_the_experts(self, kernels, tokens):
        def build(samples):
            out, x, *rest = samples.routed_experts(tokens)
            x[0] = math.nan
            return [out, x, *rest]

        check(kernels, "routed_experts", build, torch.float16)

    def test_delta_rule_gives_the_same_however_a_sequence_is_cut(self, kernels):
        whole, cut = (make(kernels, "delta_rule_prefill", spans=[(0, 40, -1, 1)]) for _ in range(2))
        kernels.delta_rule.prefill(*whole)
        for span in (0, 1, -1, 0), (1, 20, 0, 1), (21, 17, 1, 1):
            kernels.delta_rule.prefill(*cut[:-1], kernels.spans.Spans([span], kernels.device))
        slot = torch.ones(1, dtype=torch.int32, device=kernels.device)
        for row in 38, 39:
            kernels.delta_rule.decode(*(tensor[row : row + 1] for tensor in cut[:5]), *cut[5:7], slot)
        found, expected = ([call[0], *(part[1] for part in call[6])] for call in (cut, whole))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    @pytest.mark.parametrize("name", ["delta_rule_decode", "delta_rule_prefill"])
    @pytest.mark.parametrize("std", [0.0, 2000.0])
    @pytest.mark.parametrize("sizes", SIZES, ids=str)
    def test_delta_rule_is_finite_at_the_ends_of_float16(self, kernels, name, std, sizes):
        """Keys of length zero; and keys whose squares overflow, with decays of exactly zero and one."""
        out, qkv, z, *rest = make(kernels, name, torch.float16, std=std, **sizes)
        kernels.op[name](out, qkv, z.clamp(-9, 9), *rest)
        assert all(tensor.isfinite().all() for tensor in (out, *rest[3]))

    @pytest.mark.parametrize("sizes", SIZES, ids=str)
    def test_delta_rule_takes_one_token_repeated(self, kernels, sizes):
        """Equal keys, with no decay and a beta of one, are the worst case for a chunk's triangular system."""

        def build(samples):
            out, qkv, z, b, a, *rest = samples.delta_rule_prefill(spans=[(0, 70, -1, 0)], **sizes)
            qkv[:], b[:], a[:] = qkv[0].clone(), 20, -20
            return [out, qkv, z, b, a, *rest]

        check(kernels, "delta_rule_prefill", build, torch.float16)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_a_delta_rule_layer_decodes_as_its_ops_do(self, kernels, dtype):
        samples = kernels.samples.Samples(kernels.device, dtype)
        (*_, weights, pool, slots), (*_, other_pool, _) = (make(kernels, "delta_rule_decode", dtype) for _ in range(2))
        widths, linear = [160, 96, 4, 4, 3], kernels.projection.linear
        project_in, project_out = samples.random(sum(widths), 40, std=0.2), samples.random(40, 96, std=0.1)
        for tokens in 3, 1, 3:
            x, out = samples.random(tokens, 40), samples.blank(tokens, 96)
            inputs = linear(x, project_in).split(widths, 1)[:4]
            kernels.delta_rule.decode(out, *inputs, weights, other_pool, slots[:tokens])
            program = kernels.decoding.Program(x)
            program.delta_rule(project_in, project_out, weights, pool, slots)
            program()
            torch.testing.assert_close([x, *pool], [linear(out, project_out), *other_pool], rtol=0, atol=0)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("shared", [True, False])
    def test_a_mixture_decodes_as_its_ops_do(self, kernels, dtype, shared):
        samples = kernels.samples.Samples(kernels.device, dtype)
        router, (_, _, gate_up, down, *_) = samples.random(32, 136, std=0.1), samples.routed_experts(experts=30)
        for tokens in 4, 1:
            (x, residual), scale = samples.random(2, tokens, 136), samples.random(136)
            program, rows, sums = kernels.decoding.Program(x), x.clone(), residual.clone()
            program.add_and_normalise(residual, scale, 1e-6)
            program.mixture(router, gate_up, down, 3, shared)
            for _ in range(2):
                kernels.ops.fused_add_rms_norm(rows, sums, scale, 1e-6)
                chosen = kernels.experts.route(kernels.projection.linear(rows, router)[:, :30], 3, shared)
                rows = kernels.experts.apply(rows, gate_up, down, *chosen)
                program()
                torch.testing.assert_close([x, residual], [rows, sums], rtol=0, atol=0)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_the_inputs_of_attention_are_those_of_the_ops(self, kernels, dtype):
        samples, ops = kernels.samples.Samples(kernels.device, dtype), kernels.ops
        weight, (query_norm, key_norm), widths = samples.random(384, 40), samples.random(2, 32), [128, 128, 64, 64]
        for tokens in 3, 1, 3:
            x, (positions, *_, table, _) = samples.random(tokens, 40), samples.rotary_embedding((tokens,), rotary_dim=8)
            query, gate, key, value = kernels.projection.linear(x, weight).split(widths, 1)
            normed = [samples.blank(tokens, width // 32, 32) for width in widths[::2]]
            for out, rows, scale in zip(normed, (query, key), (query_norm, key_norm)):
                ops.rms_norm(out, rows.view(out.shape), scale, 1e-6)
            ops.rotary_embedding(positions, *normed, 32, table, True)
            expected = normed[0].flatten(1), gate, normed[1].flatten(1), value
            program = kernels.decoding.Program(x)
            found = program.attention_inputs(weight, widths, (query_norm, key_norm), 1e-6, positions, table)
            program()
            torch.testing.assert_close(found, expected, rtol=0, atol=0)

    def test_swap_refuses_a_block_outside_the_cache(self, kernels):
        src, dst, _ = make(kernels, "swap_blocks")
        before = dst.clone()
        with pytest.raises(RuntimeError, match="swap_blocks: block_mapping names a block outside the cache"):
            kernels.ops.swap_blocks(src, dst, torch.tensor([[0, 1], [7, 0]]))
        assert torch.equal(dst, before)
