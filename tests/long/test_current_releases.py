"""Whole deploys of wrong and harmless releases of the current vLLM, and its references. `-s` prints the sizes."""

import json
import subprocess

import pytest

from tests.support import altered_current
from tests.support.altered_current import HARMLESS, NEED_A_GPU, NEED_COMPARING, SEEDED_CHECKS, WRONG, Change
from tests.support.current_vllm import FLAGS
from tests.support.fleet import Fleet
from tests.support.pack_files import write_pack
from tools import install, runtimes
from tools.layout import CHECKOUT, MODEL

OF_ANY_MODEL = {
    "media_dropped": Change("tokens with it and without", "media_dropped"),
    **{name: WRONG[name] for name in ("space_marks", "prompt_miscounted", "schema_ignored", "stop_string_kept")},
    **{name: WRONG[name] for name in ("eos_ignored", "one_token_more", "stream_without_reason")},
}


def forking(folder, site):
    """On a CPU, vLLM spawns its engine, which then imports everything again."""
    path = "vllm/utils/system_utils.py"
    step = {"append": {"path": path, "content": "\nget_mp_context = lambda: multiprocessing.get_context('fork')\n"}}
    return str(write_pack(folder / "forking", [step], pins={path: (site / path).read_bytes()}))


class Nodes(Fleet):
    def __init__(self, folder, count, model=MODEL, **flags):
        super().__init__(folder, count)
        self.model, self.flags = model, {**FLAGS, "dtype": "bfloat16", **flags}
        site = runtimes.site(runtimes.CURRENT)
        self.packs = ["cpu_current", forking(folder, site), altered_current.pack(folder, site)]
        for host in self.hosts.values():
            install.copy_vllm(host.folder / "real", site)
            host.python = str(runtimes.python(runtimes.CURRENT))
            host.env = {"PYTHONPATH": str(host.folder / "real"), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
            host.env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # one process less has to import vLLM
            host.env["VLLM_CACHE_ROOT"] = str(folder / "cache")  # and the model's class is inspected once
            self.change(host, "good", Change())

    def change(self, host, name, change):
        given = change.applied(self.folder / name, self.model, self.flags, host.env)
        host.variables = {**given, "vllm_roots": "active", "vllm_packs": self.packs, "vllm_request_timeout": 600}

    def play(self, playbook, *words, **variables):
        run = self.run(playbook, *words, **variables)
        assert run.data, run.output
        print(playbook, *words, run.data["nodes"], flush=True)
        return run.data["nodes"]

    def deploy(self, name, change, **variables):
        self.change(self.hosts["node1"], name, change)
        return self.play("deploy", **variables)["node1"]

    def answer(self):
        question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "model": "model"}
        body = {**question, "temperature": 0, "max_tokens": 16}
        (choice,) = json.loads(self.hosts["node1"].http("/v1/chat/completions", body, timeout=600))["choices"]
        return choice["message"]["content"], choice["finish_reason"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    file = tmp_path_factory.mktemp("reference") / "answers.json"
    script = CHECKOUT / "files" / "record_transformers.py"
    subprocess.run([runtimes.python(runtimes.CURRENT), script, MODEL, file, "--tokens=400"], check=True)
    return str(file)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("served"), 1)
    try:
        assert nodes.deploy("good", Change())["result"] == "deployed"
        yield nodes
    finally:
        nodes.stop()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """Its model is seeded, takes images, has a tiny context, and costs far less."""
    folder = tmp_path_factory.mktemp("seeing")
    model = altered_current.seeded(runtimes.python(runtimes.CURRENT), "images", folder / "seeded")
    nodes = Nodes(folder, 1, model, dtype="float32", max_model_len=128)
    try:
        node = nodes.deploy("good", Change(), vllm_checks=SEEDED_CHECKS)
        assert node["result"] == "deployed" and "images" in node["agreement"]["works"], node
        yield nodes
    finally:
        nodes.stop()


@pytest.mark.parametrize("name", OF_ANY_MODEL)
def test_a_release_that_is_wrong_for_any_model_reverts(seeing, name):
    before, change = seeing.answer(), OF_ANY_MODEL[name]
    node = seeing.deploy(name, change, vllm_checks=SEEDED_CHECKS)
    assert node["result"] == "rolled back" and change.says in node["failure"], node
    assert seeing.answer() == before


@pytest.mark.parametrize("name", [each for each in WRONG if each not in (*NEED_A_GPU, *OF_ANY_MODEL)])
def test_a_wrong_release_reverts(served, name):
    """Most are wrong whatever came before, and must revert without the probes of agreement, which take the longest."""
    node = served.deploy(name, WRONG[name], vllm_agreement=name in NEED_COMPARING)
    assert node["result"] == "rolled back" and WRONG[name].says in node["failure"], node
    assert served.answer() == ("The capital of France is Paris.", "stop")


@pytest.mark.parametrize("name", [each for each in HARMLESS if each not in NEED_A_GPU])
def test_a_harmless_change_is_deployed(served, name):
    node = served.deploy(name, HARMLESS[name])
    assert node["result"] == "deployed" and node["agreement"]["matches"] == ["the last good release"], node
    assert served.play("rollback")["node1"]["result"] == "restored"


def test_a_wrong_rotary_base_fails_a_first_deploy_against_transformers(tmp_path, reference):
    nodes = Nodes(tmp_path, 1)
    try:
        other = nodes.deploy("other", WRONG["zeroed_layers"], vllm_reference=reference, vllm_checks=["models"])
        assert "It is for other weights" in other["failure"]
        node = nodes.deploy("rotary", WRONG["rotary_base"], vllm_reference=reference, vllm_checks=["models"])
        assert node["result"] == "stopped" and "differ from those in vllm_reference" in node["failure"], node
    finally:
        nodes.stop()


def test_one_wrong_node_among_four_is_named(tmp_path, reference):
    """The fourth gets into service only because it is expected to differ."""
    nodes = Nodes(tmp_path, 4)
    nodes.change(nodes.hosts["node4"], "odd", WRONG["logit_scale"])
    try:
        given = {"vllm_checks": ["models"], "vllm_batch_size": 2}
        right = nodes.play("deploy", "-l", "node1,node2,node3", vllm_reference=reference, **given)
        assert all("vllm_reference" in each["agreement"]["matches"] for each in right.values())
        new = nodes.play("deploy", "-l", "node4", **given)["node4"]
        assert new["result"] == "stopped" and "node4 answers otherwise than node1, node2 and node3" in new["failure"]
        assert nodes.play("deploy", "-l", "node4", vllm_expect_change=True, **given)["node4"]["result"] == "deployed"
        found = nodes.play("verify", **given)
        assert [each["result"] for each in found.values()] == ["verified"] * 3 + ["failed"]
        assert "node4 answers otherwise than node1, node2 and node3" in found["node4"]["summary"]
    finally:
        nodes.stop()
