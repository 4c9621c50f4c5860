"""How the pack hooks into vLLM's XFormers backend and its imports."""

import importlib.util
import itertools
import os
import sys
import types
from unittest import mock

import pytest
import torch

from files.packs.engine_fixes.engine_fixes import optional_xformers
from tests.packs.engine_fixes.dense import dense_attention, paged
from tests.packs.engine_fixes.gpu_engine_on_cpu import install
from tests.support import kernel_builds

pytestmark = pytest.mark.slow


def fresh(name):
    """A new copy of a module, without the attention that the untouched tree is lent for other tests."""
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_backend():
    fresh("vllm.attention.backends.xformers")
    assert importlib.util.find_spec("xformers") is None


def prefill_over_a_prefix():
    forward_prefix = fresh("vllm.attention.ops.paged_attn").PagedAttention.forward_prefix
    query, key, value = torch.randn(3, 25, 2, 64)
    key_cache, value_cache, table = paged(key[:20], value[:20])
    lengths = torch.tensor([0, 5]), torch.tensor([25]), torch.tensor([20]), 5
    new = query[20:], key[20:], value[20:]
    out = forward_prefix(*new, "auto", key_cache, value_cache, table[None], *lengths, None, None, 1, 1)
    torch.testing.assert_close(out, dense_attention(query[20:], key, value, 0.125))


def import_tensor_parallel_executor():
    from vllm.executor.multiproc_gpu_executor import maybe_set_triton_cache_manager

    maybe_set_triton_cache_manager()


@pytest.mark.parametrize(
    ("scenario", "error", "message"),
    [
        (import_backend, ModuleNotFoundError, "xformers"),
        (prefill_over_a_prefix, NameError, "context_attention_fwd"),
        (import_tensor_parallel_executor, ImportError, "maybe_set_triton_cache_manager"),
    ],
)
def test_passes_only_with_the_pack(patched, untouched, scenario, error, message):
    patched.run(scenario)
    with pytest.raises(error, match=message):
        untouched.run(scenario)


def import_beside_triton(folder):
    """Runs `vllm/__init__.py` and `paged_attn.py` again, now with this Triton installed."""
    import vllm  # noqa: F401

    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [folder, *sys.path]):
        for name in [name for name in sys.modules if name.startswith("vllm.triton_utils")]:
            del sys.modules[name]
        fresh("vllm")
        return fresh("vllm.attention.ops.paged_attn").HAS_TRITON


def test_a_triton_that_is_too_new_is_set_aside(patched, untouched, tmp_path):
    (tmp_path / "triton" / "runtime").mkdir(parents=True)
    (tmp_path / "triton" / "runtime" / "cache.py").write_text("class FileCacheManager: ...")  # as in Triton 3.6
    assert patched.run(import_beside_triton, str(tmp_path)) is False
    with pytest.raises(ImportError, match="cannot import name 'default_cache_dir'"):
        untouched.run(import_beside_triton, str(tmp_path))


def metadata(lengths, **fields):
    from vllm.attention.backends.xformers import XFormersMetadata

    defaults = {
        "num_prefills": len(lengths),
        "num_prefill_tokens": sum(lengths),
        "num_decode_tokens": 0,
        "slot_mapping": None,
        "seq_lens": lengths,
        "seq_lens_tensor": torch.tensor(lengths),
        "max_prefill_seq_len": max(lengths),
        "max_decode_seq_len": 0,
        "block_tables": torch.empty(len(lengths), 0),
        "use_cuda_graph": False,
    }
    return XFormersMetadata(**{**defaults, **fields})


def two_chunks_through_a_layer(window, slopes):
    """Head size 256, and a scale that is not the usual one."""
    from vllm.attention.backends.xformers import XFormersImpl

    install()
    layer = XFormersImpl(4, 256, 0.02, 1, slopes, window, "auto")
    query, (key, value) = torch.randn(40, 4, 256), torch.randn(2, 40, 1, 256)
    cache = torch.full((2, 3, 16 * 256), torch.nan)
    outs = []
    for start, stop in [(0, 21), (21, 40)]:
        chunk = metadata(
            [stop],
            num_prefill_tokens=stop - start,
            max_query_len=stop - start,
            query_start_loc=torch.tensor([0, stop - start]),
            context_lens_tensor=torch.tensor([start]),
            slot_mapping=torch.arange(start, stop),
            block_tables=torch.arange(3 if start else 0)[None],
        )
        outs.append(layer.forward(*(tensor[start:stop].flatten(1) for tensor in (query, key, value)), cache, chunk))
    expected = dense_attention(query, key, value, 0.02, window=window, alibi_slopes=layer.alibi_slopes)
    torch.testing.assert_close(torch.cat(outs), expected.flatten(1))


@pytest.mark.parametrize(("window", "slopes"), [(None, None), (9, None), (None, [0.5, 0.25, 0.125, 0.0625])])
def test_both_paths_use_the_layers_settings(patched, window, slopes):
    patched.run(two_chunks_through_a_layer, window, slopes)


def two_chunks_with_hot_path(option, *settings):
    """Returns the cached tokens of each call that the kernel got."""
    from vllm import _custom_ops

    kernel = mock.Mock(wraps=kernel_builds.load("cpu").op["prefill_attention"])
    bound = mock.patch.object(_custom_ops, "prefill_attention", kernel, create=True)
    with bound, mock.patch.dict(os.environ, FLEETOPS_ENGINE_FIXES_PREFILL=option):
        two_chunks_through_a_layer(*settings)
        ragged_batch("ENCODER", [7, 2], [7, 2])
    return [call.args[5] and call.args[5][3] for call in kernel.call_args_list]


def test_hot_paths_kernel_takes_both_paths_of_a_decoder(patched):
    for settings in (None, None), (9, [0.5, 0.25, 0.125, 0.0625]):
        assert patched.run(two_chunks_with_hot_path, "auto", *settings) == [None, 21]
    assert patched.run(two_chunks_with_hot_path, "torch", None, None) == []


def head_sizes(*ops):
    from vllm import _custom_ops

    plans = mock.patch.dict(sys.modules, {"vllm.hot_path.plans": kernel_builds.load("cpu").plans})
    with plans, mock.patch.object(_custom_ops, "HOT_PATH_RECORD", {"ops": ops}, create=True):
        return fresh("vllm.attention.ops.paged_attn").PagedAttention.get_supported_head_sizes()


def test_other_head_sizes_are_taken_only_where_hot_path_has_the_whole_cache(patched):
    attention = "paged_attention_v1", "paged_attention_v2"
    assert patched.run(head_sizes, *attention) == [64, 80, 96, 112, 120, 128, 192, 256]
    assert patched.run(head_sizes, *attention, "reshape_and_cache") == list(range(8, 257, 8))


def ragged_batch(kind, query_lengths, key_lengths):
    from vllm.attention import AttentionType
    from vllm.attention.backends.xformers import XFormersImpl

    query, (key, value) = torch.randn(sum(query_lengths), 2, 64), torch.randn(2, sum(key_lengths), 2, 64)
    batch = metadata(
        [3, 6],
        encoder_seq_lens=key_lengths,
        encoder_seq_lens_tensor=torch.tensor(key_lengths),
        max_encoder_seq_len=max(key_lengths),
        num_encoder_tokens=sum(key_lengths),
        cross_slot_mapping=torch.empty(0),
        cross_block_tables=torch.empty(0),
    )
    layer = XFormersImpl(2, 64, 0.1, 2, None, None, "auto")
    out = layer.forward(query, key, value, torch.empty(0), batch, attn_type=AttentionType[kind])
    sequences = zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths))
    expected = torch.cat([dense_attention(*each, 0.1, causal=kind == "DECODER") for each in sequences])
    torch.testing.assert_close(out, expected.flatten(1))


@pytest.mark.parametrize(
    "case", [("DECODER", [3, 6], [3, 6]), ("ENCODER", [7, 2], [7, 2]), ("ENCODER_DECODER", [3, 6], [7, 2])]
)
def test_each_kind_of_attention(patched, case):
    patched.run(ragged_batch, *case)


def chosen(option, has_kernel, head_size):
    from vllm.attention import AttentionType
    from vllm.engine_fixes import prefill

    class Layer:
        scale, sliding_window, alibi_slopes, forward = 1.0, None, None, print

        def _run_memory_efficient_xformers_forward(self, query, key, value, attn_metadata, attn_type):
            return None

    Layer.head_size = head_size
    with mock.patch.dict(os.environ, {prefill.OPTION: option}):
        prefill.bind_backend(Layer, has_kernel)
    inputs = torch.ones(3, 1, 1, head_size)
    out = Layer()._run_memory_efficient_xformers_forward(*inputs, metadata([1]), attn_type=AttentionType.DECODER)
    return "xformers" if out is None else "torch"


def test_the_choice_of_attention(patched):
    cases = itertools.product(["auto", "torch", "xformers"], [True], [128, 192])
    found = [patched.run(chosen, *case) for case in cases]
    assert found == ["xformers", "torch", "torch", "torch", "xformers", "xformers"]
    assert patched.run(chosen, "auto", False, 64) == "torch"
    with pytest.raises(ValueError, match="'xformers', which is not installed"):
        patched.run(chosen, "xformers", False, 64)
    with pytest.raises(ValueError, match="FLEETOPS_ENGINE_FIXES_PREFILL is 'sdpa'; expected one of auto, hot_path"):
        patched.run(chosen, "sdpa", True, 64)
    with pytest.raises(ValueError, match="'hot_path', but that pack has not bound prefill_attention"):
        patched.run(chosen, "hot_path", True, 64)


@pytest.mark.parametrize(("imports", "has_kernel"), [("from xformers import ops", False), ("import json", True)])
def test_a_backend_that_needs_no_placeholder_has_its_own_kernel(imports, has_kernel):
    optional_xformers.add_placeholders()
    exec(imports, {})
    assert optional_xformers.remove_placeholders() is has_kernel


def bind_to_a_fork():
    from vllm.engine_fixes.prefill import bind_cached_prefix

    bind_cached_prefix(types.SimpleNamespace(forward_prefix=lambda query, key, value, head_mapping: None))


def test_a_fork_with_other_arguments_fails_on_import(patched):
    with pytest.raises(ImportError, match=r"head_mapping.*engine_fixes expects"):
        patched.run(bind_to_a_fork)
