import itertools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from files.packs.engine_fixes.engine_fixes import tiled_attention
from files.packs.engine_fixes.engine_fixes.tiled_attention import CachedKeys, FreshKeys, Scoring, attend
from tests.packs.engine_fixes.dense import dense_attention, paged

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture
def small_tiles(monkeypatch):
    """24 keys by 5 queries for four heads, so that no edge falls on the edge of a block."""
    monkeypatch.setattr(tiled_attention, "KEY_TILE", 24)
    monkeypatch.setattr(tiled_attention, "SCORES_PER_TILE", 4 * 24 * 5)
    torch.manual_seed(0)


def tensors(context, new, kv_heads=2, head_size=32, dtype=torch.float32):
    query = torch.randn(new, 4, head_size).to(dtype)
    key, value = torch.randn(2, context + new, kv_heads, head_size).to(dtype)
    return query, key, value


def assert_matches_dense(query, key, value, **options):
    context = len(key) - len(query)
    runs = [CachedKeys(*paged(key[:context], value[:context]), context), FreshKeys(key[context:], value[context:])]
    out = torch.empty_like(query)
    attend(query, runs, Scoring(0.2, **options), out)
    tolerance = TOLERANCE[query.dtype]
    torch.testing.assert_close(out, dense_attention(query, key, value, 0.2, **options), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("window", [None, 1, 7, 30])
@pytest.mark.parametrize("alibi_slopes", [None, torch.tensor([0.5, 0.25, 0.125, 0.01])], ids=["", "alibi"])
def test_every_edge_of_a_tile_and_a_block(small_tiles, window, alibi_slopes):
    for context, new in itertools.product([0, 1, 15, 16, 17, 24, 25, 70], [1, 2, 5, 6, 24, 25, 53]):
        assert_matches_dense(*tensors(context, new), window=window, alibi_slopes=alibi_slopes)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("kv_heads", "head_size"), [(4, 64), (2, 80), (1, 256)])
def test_types_and_heads(small_tiles, dtype, kv_heads, head_size):
    assert_matches_dense(*tensors(50, 33, kv_heads, head_size, dtype))


def test_the_real_tile_sizes():
    assert_matches_dense(*tensors(2 * tiled_attention.KEY_TILE + 3, 40))


def test_without_a_causal_mask(small_tiles):
    assert_matches_dense(*tensors(20, 33), causal=False)


def test_scores_beyond_the_range_of_half_precision(small_tiles):
    query, key, value = tensors(40, 9, dtype=torch.float16)
    assert_matches_dense(query * 300, key * 300, value)


def test_the_inputs_are_left_alone(small_tiles):
    inputs = tensors(0, 1)
    copies = [tensor.clone() for tensor in inputs]
    assert_matches_dense(*inputs)
    assert all(map(torch.equal, inputs, copies))


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_an_fp8_cache(small_tiles, name, dtype):
    query, key, value = tensors(39, 1)
    key, value = key.to(dtype), value.to(dtype)
    cached = CachedKeys(*paged(key.view(torch.uint8), value.view(torch.uint8)), 40, name, 0.5, 3.0)
    out = torch.empty_like(query)
    attend(query, [cached], Scoring(0.2), out)
    torch.testing.assert_close(out, dense_attention(query, key.float() * 0.5, value.float() * 3, 0.2))


def test_a_short_block_table_and_an_unknown_cache_type_are_errors():
    cache = paged(*tensors(31, 1)[1:])
    with pytest.raises(ValueError, match="covers 32 tokens, but the cached context has 33"):
        CachedKeys(*cache, 33)
    with pytest.raises(ValueError, match="'int4'; expected auto, fp8"):
        CachedKeys(*cache, 32, "int4")


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once in storage allocated under it."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._alive = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs = {StorageWeakRef(leaf.untyped_storage()) for leaf in tree_leaves(args) if torch.is_tensor(leaf)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if (reference := StorageWeakRef(storage)) not in inputs:
                self._alive[reference] = storage.nbytes()
        self._alive = {reference: size for reference, size in self._alive.items() if not reference.expired()}
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


def peak_memory(context, new):
    """At the shape of one rank of Qwen3.6-35B-A3B. Meta tensors have sizes and no data."""
    with torch.device("meta"):
        query, out = torch.empty(2, new, 4, 256, dtype=torch.float16)
        key = torch.empty(new, 1, 256, dtype=torch.float16)
        key_cache = torch.empty(16384, 1, 32, 16, 8, dtype=torch.float16)
        table = torch.empty(16384, dtype=torch.int32)
    runs = [CachedKeys(key_cache, key_cache.view(16384, 1, 256, 16), table, context), FreshKeys(key, key)]
    with PeakMemory() as memory:
        attend(query, runs, Scoring(0.2), out)
    return memory.peak


@pytest.mark.slow
def test_memory_does_not_grow_with_the_context_or_the_prompt():
    short = peak_memory(4096, 4096)
    assert 4 * tiled_attention.SCORES_PER_TILE < short < 128 << 20
    assert peak_memory(262144 - 4096, 4096) == short
    assert peak_memory(0, 32768) <= short
