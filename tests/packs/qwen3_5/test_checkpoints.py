"""The layouts and settings that load, and what is said of the others."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.packs.engine_fixes.gpu_engine_on_cpu import CACHING
from tests.packs.qwen3_5.engines import Engine
from tests.support.gpu_node import seeded_prompt as tokens
from tests.support.qwen3_5_reference import DENSE, EXPERTS, SMALL
from tests.support.vllm_process import parse_server_args
from tools.layout import MODEL

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LAYER = "model.language_model.layers.0"
VARIANTS = {
    "dense, tied, bfloat16": ({**DENSE, "tie_word_embeddings": True}, {"dtype": torch.bfloat16}),
    "dense, text only, biases, yarn": (
        {
            **DENSE,
            "attention_bias": True,
            "rope_parameters": {**SMALL["rope_parameters"], **YARN, "partial_rotary_factor": 0.5},
        },
        {"text_only": True},
    ),
    "experts one by one, a wider shared one": ({**EXPERTS, "shared_expert_intermediate_size": 40}, {"fused": False}),
    "experts, text only, the published heads": (
        {**EXPERTS, "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": None},
        {"text_only": True},
    ),
    "in shards, odd sizes, small heads": (
        {
            **EXPERTS,
            **{"hidden_size": 50, "num_experts": 5, "num_experts_per_tok": 1, "moe_intermediate_size": 13},
            **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24, "linear_conv_kernel_dim": 3},
            **{"linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 10},
        },
        {"shard": "100KB"},
    ),
}


def rehearse(process, model, env=None, **options):
    """As far as a deploy's rehearsal goes, with the options of an `Engine`."""
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    process.run(_parse, ["--model", model, *flags], env or {})


def _parse(argv, env):
    with mock.patch.dict(os.environ, env):
        parse_server_args(argv)


early_and_late = pytest.mark.parametrize("start", [rehearse, Engine], ids=["rehearsal", "engine"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(patched, reference, matching, tmp_path, variant):
    settings, options = VARIANTS[variant]
    model = reference.write(tmp_path, {**SMALL, **settings}, **options)
    rehearse(patched, model)
    matching(Engine(patched, model, **CACHING).generate(tokens(1), tokens(150)), model)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.03), ("bfloat16", 0.3)])
def test_16_bits_stay_within_their_rounding(patched, reference, tmp_path, dtype, tolerance):
    """Dense, since a rounding can flip the choice of an expert."""
    model = reference.write(tmp_path, {**SMALL, **DENSE}, dtype=getattr(torch, dtype))
    answers = Engine(patched, model, dtype=dtype).generate(tokens(300), [5] * 300, tokens=8)
    assert reference.distance(model, answers) < tolerance


def changed(model, folder, config=None, text_config=None, tensors=None):
    """A copy of the model. A tensor that is None is left out."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    saved = json.loads(Path(model, "config.json").read_text())
    saved["text_config"].update(text_config or {})
    Path(folder, "config.json").write_text(json.dumps({**saved, **(config or {})}))
    stored = {**load_file(Path(model, "model.safetensors")), **(tensors or {})}
    save_file({name: tensor for name, tensor in stored.items() if tensor is not None}, folder / "model.safetensors")
    return str(folder)


def test_the_extras_of_the_published_checkpoint_are_passed_over(patched, model, matching, tmp_path):
    rope = {**SMALL["rope_parameters"], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
    extras = {"rope_parameters": rope, "mtp_num_hidden_layers": 1, "attn_output_gate": True, "mlp_only_layers": []}
    published = changed(model, tmp_path, text_config=extras, tensors={"mtp.fc.weight": torch.ones(3, 3)})
    rehearse(patched, published)
    matching(Engine(patched, published).generate(tokens(20)))


@pytest.mark.parametrize("scaling", [{"rope_type": "linear", "factor": 2.0}, YARN])
def test_the_rope_scaling_flag_equals_that_setting_in_the_file(patched, model, reference, tmp_path, scaling):
    scaled = changed(model, tmp_path, text_config={"rope_parameters": {**SMALL["rope_parameters"], **scaling}})
    answers = Engine(patched, model, rope_scaling=scaling).generate(tokens(100))
    assert reference.distance(scaled, answers) < 1e-3 < reference.distance(model, answers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"quantization_config": {"quant_method": "fp8"}}}, "quantised with fp8"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "quantised with awq"),
        ({"tensors": {f"{LAYER}.linear_attn.out_proj.weight_scale_inv": torch.ones(1)}}, "quantised: .*scale_inv"),
        ({"tensors": {"lm_head.weight": torch.ones(512, 64, dtype=torch.int8)}}, "quantised: .*(torch.int8|I8)"),
        ({"tensors": {f"{LAYER}.linear_attn.A_log": None}}, r"lacks model.layers.0.linear_attn.A_log\."),
        ({"tensors": {"lm_head.weight": None}}, "lacks lm_head.weight"),
        ({"text_config": {"num_experts": 9}}, r"gate.weight as \[8, 64\], .* implies \[9, 64\]"),
        ({"text_config": {"moe_intermediate_size": 16}}, r"experts.0.down_proj.weight as \[64, 32\], .* \[64, 16\]"),
        ({"tensors": {"model.norm.weight": torch.ones(64)}}, "model.norm.weight twice"),
        ({"tensors": {f"{LAYER}.lora_A.weight": torch.ones(1)}}, "lora_A.weight, for which .* no place"),
        ({"text_config": {"head_dim": None}}, "head_dim is None"),
        ({"text_config": {"layer_types": ["sliding_attention"] * 4}}, "layer_types is .*sliding"),
        ({"text_config": {"rope_parameters": {"rope_type": "longrope"}}}, "rope_type is 'longrope'"),
        ({"text_config": {"hidden_act": "gelu"}}, "hidden_act is 'gelu'"),
        ({"text_config": {"head_dim": 512}}, "head_dim is 512; qwen3_5 expects 8 to 256"),
        ({"text_config": {"head_dim": 20}}, "head_dim is 20; qwen3_5 expects a multiple of 8"),
        ({"text_config": {"head_dim": 8, "rope_parameters": {"partial_rotary_factor": 0.4}}}, "rotary_factor is 0.4"),
        ({"text_config": {"linear_key_head_dim": 256}}, "linear_key_head_dim is 256; qwen3_5 expects 1 to 128"),
        ({"text_config": {"linear_num_value_heads": 6}}, "linear_num_value_heads is 6; .* a multiple of 4"),
        ({"text_config": {"num_experts_per_tok": 9}}, "num_experts_per_tok is 9; qwen3_5 expects 1 to 8"),
    ],
)
@early_and_late
def test_a_checkpoint_that_cannot_be_served_is_refused_by_name(start, patched, model, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        start(patched, changed(model, tmp_path, **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "fp8"}, "with --quantization"),
        ({"enable_lora": True}, "with --enable-lora"),
        ({"num_scheduler_steps": 4}, "with --num-scheduler-steps"),
        ({"speculative_model": "[ngram]", "num_speculative_tokens": 2, "ngram_prompt_lookup_max": 2}, "--speculative"),
        ({"env": {"FLEETOPS_QWEN3_5_SNAPSHOTS": "many"}}, "FLEETOPS_QWEN3_5_SNAPSHOTS is 'many'"),
    ],
)
@early_and_late
def test_an_option_that_would_corrupt_the_states_is_refused(start, patched, model, options, message):
    with pytest.raises(ValueError, match=message):
        start(patched, model, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "num_attention_heads is 4, which 3 ranks cannot share"),
        ({"pipeline_parallel_size": 2}, "with --pipeline-parallel-size"),
        ({"rope_scaling": '{"rope_type": "dynamic", "factor": 2}'}, "rope_type is 'dynamic'"),
    ],
)
def test_the_rehearsal_sees_what_flags_do_to_the_model(patched, model, options, message):
    with pytest.raises(ValueError, match=message):
        rehearse(patched, model, **options)


def test_the_rehearsal_judges_only_the_files_that_vllm_would_load(patched, model, tmp_path):
    folder = changed(model, tmp_path)
    save_file({"lm_head.qweight": torch.ones(1)}, tmp_path / "leftover.safetensors")
    with pytest.raises(ValueError, match="quantised"):
        rehearse(patched, folder)
    rehearse(patched, folder, load_format="dummy")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": "model.safetensors"}}))
    rehearse(patched, folder)


def test_the_rehearsal_leaves_other_models_alone(patched, model, tmp_path):
    for other in (str(MODEL), str(tmp_path / "mounted later")):
        rehearse(patched, other, enable_lora=True)
    with pytest.raises(ValueError, match="--enable-lora"):
        rehearse(patched, model, enable_lora=True)
