"""SmolLM2 from the hub onto three nodes, which have no route to it."""

import re

import pytest

from tests.support import lab
from tests.support.lab import NODES, STATE, Node
from tools import install
from tools.lab import network

WEIGHTS = "/models/SmolLM2-135M-Instruct/model.safetensors"  # the copy that the lab has downloaded by itself
SOURCE = {
    "vllm_model": None,
    "vllm_model_source": {"hub": install.MODEL_NAME},
    "vllm_model_peers": True,
    "vllm_address": "{{ haproxy_address }}",
    "vllm_agreement": False,
}


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    yield tmp_path
    lab.run_playbook("remove.yml").expect(True, **dict.fromkeys(NODES, "removed"))


def test_the_controller_sends_one_copy_and_all_three_serve_it(empty_cache):
    before = network.bytes_sent()
    run = lab.run_playbook("deploy.yml", **SOURCE).expect(True, **dict.fromkeys(NODES, "deployed"))
    sent = network.bytes_sent() - before
    assert len(re.findall(r"receiving .* from node\d", run.output)) == 2, run.output

    for node in map(Node, NODES):
        stored = node.host.check_output(f"sha256sum {STATE}/fleet-models/wanted/model.safetensors {WEIGHTS}").split()
        assert stored[0] == stored[2]
        assert f"{STATE}/fleet-models/" in node.host.process.get(pid=node.pid()).args
        answer = node.client().completions.create(
            model="smollm2",
            prompt="The capital of Italy is Rome. The capital of France is",
            max_tokens=2,
            temperature=0,
        )
        assert "Paris" in answer.choices[0].text
        assert not node.host.file(f"{STATE}/fleet-models/offer").exists
    size = node.host.file(WEIGHTS).size
    print(f"The controller sent {sent / size:.2f} times the size of the weights, modules included")
    assert 0.7 * size < sent < 1.2 * size  # SSH compresses weights by a fifth

    lab.run_playbook("deploy.yml", **SOURCE).expect(True, **dict.fromkeys(NODES, "unchanged"))
