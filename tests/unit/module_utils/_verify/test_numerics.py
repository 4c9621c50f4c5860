"""Which limit a model gets, and which changes excuse other numbers."""

import json

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import numerics

from tests.support.pack_files import write_files

FP8 = {"quantization_config": {"quant_method": "fp8"}}


def model(folder, **files):
    return str(write_files(folder, {f"{name}.json": json.dumps(content) for name, content in files.items()}))


@pytest.mark.parametrize(
    ("files", "flags", "limit"),
    [
        ({"config": {"num_experts": 1, "num_local_experts": 0, "num_experts_per_tok": 2}}, {}, 0.006),
        ({"config": {"moe_num_experts": [64, 64]}}, {}, 0.018),
        ({"config": {"thinker_config": {"text_config": {"num_experts": 128}}}}, {}, 0.018),
        ({"config": {"block_configs": [{"n_routed_experts": 8}]}}, {}, 0.018),
        ({"params": {"moe": {"num_experts": 8}}}, {}, 0.018),
        ({"config": {}, "hf_quant_config": {"quantization": {"quant_algo": "NVFP4"}}}, {}, 0.05),
        ({"config": {}, "quantize_config": {"bits": 4}}, {}, 0.05),
        ({"config": {"compression_config": {"format": "int-quantized"}}}, {}, 0.05),
        ({"config": {}}, {"hf-overrides": json.dumps(FP8)}, 0.05),
        ({"config": {"num_experts": 8, **FP8}}, {}, 0.1),
        ({"config": {"torch_dtype": "float16"}}, {"kv-cache-dtype": "float16"}, 0.001),
        ({"config": {"torch_dtype": "float16"}}, {"kv-cache-dtype": "bfloat16"}, 0.006),
    ],
)
def test_experts_and_quantisation_are_found_under_each_of_their_names(tmp_path, files, flags, limit):
    assert numerics.of(model(tmp_path, **files), None, flags, "nvidia").limit(0) == pytest.approx(limit)


@pytest.mark.parametrize(
    ("env", "hub"),
    [({}, ".cache/huggingface/hub"), ({"HF_HOME": "~/hf"}, "hf/hub"), ({"HF_HOME": "/no", "HF_HUB_CACHE": "~/c"}, "c")],
)
@pytest.mark.parametrize("revision", [None, "v2", "abc"])
def test_a_model_on_a_hub_is_read_from_the_servers_cache(tmp_path, env, hub, revision):
    repository = write_files(tmp_path / hub / "models--org--name", {"refs/main": "abc", "refs/v2": "abc"})
    model(repository / "snapshots/abc", config={"num_experts": 8, **FP8})
    folder = numerics.model_folder("org/name", {"revision": revision}, {"HOME": str(tmp_path), **env})
    assert numerics.of("org/name", None, {}, "nvidia", folder).limit(0) == numerics.MOST


@pytest.mark.parametrize(
    ("before", "now", "changes"),
    [
        ({}, {"kv-cache-dtype": "bfloat16"}, []),
        ({"kv-cache-dtype": "fp8"}, {"kv-cache-dtype": "fp8_e4m3"}, []),
        ({"quantization": "awq"}, {"quantization": "awq_marlin"}, []),
        ({}, {"revision": "v2", "tokenizer-mode": "auto", "dtype": "bfloat16"}, []),
        ({}, {"kv-cache-dtype": "fp8"}, ["quantisation"]),
        ({}, {"tokenizer": "org/other"}, ["model"]),
    ],
)
def test_another_spelling_of_the_same_numbers_is_no_change(tmp_path, before, now, changes):
    path = model(tmp_path, config={"quantization_config": {"quant_method": "awq"}})
    old, new = (numerics.of(path, "one", flags, "nvidia") for flags in (before, now))
    assert new.changes_since(old) == changes


def test_the_models_own_template_changes_only_its_chats(tmp_path):
    old, new = (
        numerics.of(model(tmp_path, tokenizer_config={"chat_template": text}), "one", {}, "cpu") for text in "ab"
    )
    assert (new.has_template, new.prompts_otherwise(old), new.prompts_otherwise(new)) == (True, True, False)
    assert new.changes_since(old) == []
