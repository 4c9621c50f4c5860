"""deploy.yml with default settings, on stock vLLM with SmolLM2 in bfloat16: no false alarm, and no wrong release stays.

Nineteen nodes share the GPU, about 3 GiB each, and live through their stories side by side.
With `-s` every report is printed.
"""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import altered_current, stock_node
from tests.support.altered_current import HARMLESS, WRONG, Change
from tests.support.stock_node import ARGS, ENV, StockNode
from tools.layout import CHECKOUT, MODEL

pytestmark = [pytest.mark.slow, pytest.mark.skipif(stock_node.OPTION not in os.environ, reason=stock_node.MISSING)]

GOOD = Change()
KERNELS = ("triton_attention", "eager")
SETTINGS = (*KERNELS, "speculation", "no_prefix_cache", "sampling_defaults")
REVERTED = [
    ("logit_scale", "eos_ignored"),
    ("rotary_base", "stream_loses_spaces"),
    ("zeroed_layers", "template_without_system"),
    ("logit_scale_and_dtype", "template_without_questions"),
]
# On a server with the tool parser hermes.
BESIDE_TOOLS = [("calls_left_as_text", "stops_ignored"), ("streamed_arguments_cut", "schema_ignored")]


class Story:
    def __init__(self, folder, pack):
        self.node, self.pack, self.reports = StockNode(folder), pack, {}

    def deploy(self, label, change, model=MODEL, **more):
        variables, began = change.applied(self.node.folder / str(label), model, ARGS, ENV), time.monotonic()
        report = self.reports[label] = self.node.play("deploy", **variables, vllm_packs=[self.pack], **more)
        print(f"\n{self.node.folder.name}: {label}: {time.monotonic() - began:.0f} s: {json.dumps(report)}\n", end="")


def back_and_forth(story, name):
    for number, change in enumerate([GOOD, HARMLESS[name]] * 2):
        story.deploy(number, change)


def wrong_releases(story, names):
    story.deploy("good", GOOD)
    for name in names:
        story.deploy(name, WRONG[name])


def eager(change):
    """It starts sooner, for stories in which the compiled graph plays no part."""
    return replace(change, flags={**change.flags, **HARMLESS["eager"].flags})


def with_tools(story, names):
    story.deploy("good", eager(HARMLESS["tool_parser"]))
    for name in names:
        story.deploy(name, eager(replace(WRONG[name], flags=HARMLESS["tool_parser"].flags)))


def with_thinking(story):
    story.deploy("good", eager(HARMLESS["reasoning_parser"]))


def one_among_four(story):
    """Each is deployed alone, with nothing to be compared with."""
    four = {f"node{n}": Story(story.node.folder / f"node{n}", story.pack) for n in (1, 2, 3, 4)}
    changes = map(eager, [GOOD, GOOD, WRONG["logit_scale"], GOOD])
    try:
        with ThreadPoolExecutor(len(four)) as pool:
            list(pool.map(lambda each, change: each.deploy("first", change), four.values(), changes))
        hosts = {name: each.node.given for name, each in four.items()}
        story.reports = stock_node.play("verify", story.node.folder, hosts)
        print(f"\nverify: {json.dumps(story.reports)}\n", end="")
    finally:
        for each in four.values():
            each.node.stop()


def with_a_reference(story):
    file = str(story.node.folder / "reference.json")
    record = [CHECKOUT / "files" / "record_transformers.py", MODEL, file, "--device=cuda"]
    subprocess.run([os.environ[stock_node.OPTION], *record], check=True)
    story.deploy("wrong", WRONG["rotary_base"], vllm_reference=file)
    story.deploy("good", GOOD, vllm_reference=file)


def other_kernels(story, flags, model=MODEL):
    for name in ("good", *KERNELS):
        change = HARMLESS.get(name, GOOD)
        story.deploy(name, replace(change, flags={**change.flags, **flags}), model=model)


def quantised(story):
    story.deploy("bfloat16", GOOD)
    other_kernels(story, {"quantization": "fp8"})


def with_experts(story):
    model = write_mixture(story.node.folder / "mixture")
    other_kernels(story, {}, model)
    story.deploy("rotary_base", eager(WRONG["rotary_base"]), model)


def write_mixture(folder, experts=8, noise=0.1):
    """SmolLM2 as a Mixtral. Each expert is the trained MLP with its own noise, and a seeded router chooses two."""
    shutil.copytree(MODEL, folder, ignore=shutil.ignore_patterns(".*", "*.safetensors"))
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, weight in load_file(MODEL / "model.safetensors").items():
        layer, is_mlp, part = name.partition(".mlp.")
        if not is_mlp:
            weights[name] = weight
            continue
        matrix = {"gate_proj.weight": "w1", "down_proj.weight": "w2", "up_proj.weight": "w3"}[part]
        for expert in range(experts):
            noisy = weight * (1 + noise * torch.randn(weight.shape, generator=generator))
            weights[f"{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight"] = noisy.bfloat16()
        if matrix == "w1":
            router = torch.randn(experts, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
            weights[f"{layer}.block_sparse_moe.gate.weight"] = router.bfloat16()
    save_file(weights, folder / "model.safetensors")
    config = json.loads((MODEL / "config.json").read_text())
    config.update(model_type="mixtral", architectures=["MixtralForCausalLM"], sliding_window=None)
    (folder / "config.json").write_text(json.dumps({**config, "num_local_experts": experts, "num_experts_per_tok": 2}))
    return folder


STORIES = {
    **{name: (back_and_forth, name) for name in SETTINGS},
    **{names[0]: (wrong_releases, names) for names in REVERTED},
    **{names[0]: (with_tools, names) for names in BESIDE_TOOLS},
    **{
        story.__name__: (story,) for story in (with_thinking, one_among_four, with_a_reference, quantised, with_experts)
    },
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Returns what gives the reports of a story, once that has ended."""
    top = tmp_path_factory.mktemp("stock")
    pack = altered_current.pack(top, stock_node.stock_site())

    def tell(name):
        story, (plot, *arguments) = Story(top / name, pack), STORIES[name]
        try:
            plot(story, *arguments)
        finally:
            story.node.stop()
        return story.reports

    with ThreadPoolExecutor(len(STORIES)) as pool:
        told = {name: pool.submit(tell, name) for name in STORIES}
        yield lambda name: told[name].result()


def require_a_match(report, whose="the last good release"):
    assert report["result"] == "deployed", report
    assert any(whose in each for each in report["agreement"]["matches"]), report


def require_a_revert(report, change):
    assert report["result"] == "rolled back", report
    assert change.says in report["failure"]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_harmless_change_agrees_three_times(reports, name):
    for number in 1, 2, 3:
        require_a_match(reports(name)[number])


@pytest.mark.parametrize(("story", "name"), [(names[0], name) for names in REVERTED + BESIDE_TOOLS for name in names])
def test_a_wrong_release_reverts(reports, story, name):
    require_a_revert(reports(story)[name], WRONG[name])


def test_a_server_with_a_tool_parser_deploys(reports):
    report = reports(BESIDE_TOOLS[0][0])["good"]
    assert report["result"] == "deployed" and "the tool parser" in report["agreement"]["works"], report


def test_a_server_with_a_reasoning_parser_deploys_unless_it_streams_the_end_token(reports):
    report = reports("with_thinking")["good"]
    if any(stock_node.stock_site().glob("vllm-0.26.*")):  # whose parser does that
        assert "Streamed: 'The capital of France is Paris.<|im_end|>'" in report["failure"]
    else:
        assert report["result"] == "deployed", report


def test_verify_names_the_wrong_node_among_four(reports):
    found = reports("one_among_four")
    assert [found[name]["result"] for name in sorted(found)] == ["verified", "verified", "failed", "verified"], found
    assert "node3 answers otherwise than node1, node2 and node4" in found["node3"]["failure"]


def test_a_first_deploy_is_held_to_transformers(reports):
    assert "differ from those in vllm_reference" in reports("with_a_reference")["wrong"]["failure"]
    require_a_match(reports("with_a_reference")["good"], "vllm_reference")


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("story", ["quantised", "with_experts"])
def test_other_kernels_agree_within_the_wider_limits(reports, story, name):
    require_a_match(reports(story)[name])


def test_quantising_the_weights_deploys(reports):
    assert reports("quantised")["good"]["result"] == "deployed"


def test_the_limit_for_experts_finds_a_wrong_rotary_base(reports):
    require_a_revert(reports("with_experts")["rotary_base"], WRONG["rotary_base"])
