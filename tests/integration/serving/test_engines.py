"""What depends on the kind of server: its routes, its task, its cluster, and what its version can read."""

import shutil

import pytest

from tests.support.nodes import nvidia_smi
from tests.support.pack_files import refusal
from tools.layout import VENDOR_SITE

pytestmark = pytest.mark.slow


def test_a_route_that_needs_no_key_fails_and_is_named(node):
    node.key = "s3cret-one"
    assert "these routes do not ask for it: POST /my/completions. " in refusal(node.deploy, node.pack("open_route"))


def test_a_second_port_on_loopback_is_no_warning(node, capfd):
    node.deploy(node.pack("second_port"))
    assert "also listens" not in capfd.readouterr().err


@pytest.mark.parametrize(("task", "check"), [("embeds", "embedding"), ("reranks", "reranking")])
def test_the_default_checks_suit_a_server_that_does_not_generate(node, task, check):
    node.deploy(node.pack(task))
    assert node.verify() == ["models", check]
    assert f"Check {check} failed" in refusal(node.deploy, node.pack(f"{task} nonsense"))


@pytest.mark.parametrize("text", ["Failed to load plugin x", "vllm.v1.engine.exceptions.EngineDeadError: It died."])
def test_current_vllms_fatal_lines_fail(node, text):
    node.env["FAKE_LOG"] = text
    assert "The log has the forbidden text" in refusal(node.deploy, node.pack("log_text"))


def test_a_server_that_spans_nodes_is_not_tied_to_loopback(node):
    def any_staged_is_tied(**args):
        node.killed("after", "stage", node.deploy, vllm_args=args)
        return '"VLLM_HOST_IP"' in (node.state / "staged.json").read_text()

    assert not any_staged_is_tied(distributed_executor_backend="ray")
    assert not any_staged_is_tied(nnodes=2)
    assert any_staged_is_tied(distributed_executor_backend="mp")


def test_a_gpus_uuid_is_refused_where_vllm_reads_only_numbers(node):
    nvidia_smi(node, 5)
    node.env["CUDA_VISIBLE_DEVICES"] = "0,GPU-4abc"
    assert node.predict()["result"] == "would change"
    shutil.copytree(VENDOR_SITE / "vllm" / "platforms", node.site / "vllm" / "platforms")
    assert "names GPU-4abc, and this vLLM reads only numbers" in refusal(node.predict)
