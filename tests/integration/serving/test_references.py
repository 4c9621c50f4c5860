"""The record playbook, vllm_reference, and nodes as each other's reference, on the stand-in's toy model."""

import json

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError

from tests.support.pack_files import write_files
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow
SHAPE = {"model_type": "toy", "num_hidden_layers": 2, "hidden_size": 8}


@pytest.fixture
def four(tmp_path, monkeypatch):
    fleet = PlayedFleet(tmp_path, 4, monkeypatch)
    fleet.hosts["node4"].env["FAKE_FAULTS"] = "drift=0.3"
    yield fleet
    fleet.stop()


def test_a_new_node_is_compared_with_those_that_serve_and_verify_names_the_odd_one(four):
    run = four.deploy(1, "thinks", limit=["node1", "node2", "node3"])
    assert run.summary("node3").endswith("Its answers match those of node1 and node2")

    run = four.deploy(1, "thinks")
    assert run.failed == ["node4"] and "node4 answers otherwise than node1, node2 and node3" in run.summary("node4")

    assert four.deploy(1, "thinks", limit=["node4"], vllm_expect_change=True).results == {"node4": "deployed"}
    run = four.play("verify")
    assert run.failed == ["node4"] and "node4 computes wrongly" in run.data["nodes"]["node4"]["failure"]
    assert run.summary("node1").endswith(
        "Its answers match those of this release when it was deployed and of node2 and node3"
    )
    assert "Add -l NODE" in four.play("record", vllm_reference="unwritten.json").summary("node1")


def test_a_node_that_is_added_with_limit_is_compared_with_those_that_the_run_leaves_out(four):
    four.deploy(1, "thinks", limit=["node1", "node2"])
    four.unreachable.add("node1")
    run = four.deploy(1, "thinks", limit=["node3"])
    assert run.results == {"node3": "deployed"} and run.summary("node3").endswith("Its answers match those of node2")
    assert "[node3] node1 cannot be compared with: No route to host" in run.lines
    assert not four.hosts["node4"].state.exists()

    four.unreachable.clear()
    run = four.deploy(1, "thinks", limit=["node4"])
    assert run.results == {"node4": "stopped"} and "otherwise than node1, node2 and node3" in run.summary("node4")

    four.events.clear()
    assert four.deploy(2, "thinks", limit=["node1"]).results == {"node1": "deployed"}
    assert {host for host, _ in four.events} == {"node1"}


def test_every_release_must_match_a_recorded_file_which_ends_a_slow_drift(node, tmp_path):
    file = tmp_path / "git" / "answers.json"
    node.variables["vllm_reference"] = str(file)
    write_files(node.model, {"config.json": json.dumps(SHAPE)})
    with pytest.raises(FleetError, match="The record playbook writes such a file"):
        node.deploy(node.pack("thinks"))
    node.deploy(node.pack("thinks"), vllm_reference=None)
    assert [node.play("record")["result"] for _ in range(2)] == ["recorded", "unchanged"]

    step = node.deploy(node.pack("thinks drift=0.08"))
    assert step["agreement"]["matches"] == ["the last good release", "vllm_reference"]
    assert "a long prompt, against vllm_reference" in step["agreement"]["sizes"]
    with pytest.raises(FleetError, match="differ from those in vllm_reference"):
        node.deploy(node.pack("thinks drift=0.16"), vllm_expect_change=True)

    pid = node.debug()["pid"]
    other = write_files(tmp_path / "other", {"config.json": json.dumps({**SHAPE, "hidden_size": 9})})
    write_files(other, {"tokenizer.json": "{}", "pytorch_model.bin": "weights" * 1000})
    with pytest.raises(FleetError, match="for a model of the kind 'toy, 2 layers of 8'"):
        node.deploy(node.pack("thinks"), vllm_model=str(other))
    assert node.debug()["pid"] == pid


def test_an_address_is_recorded_with_its_own_key_and_its_tokens_tell_another_tokenizer(node, tmp_path):
    node.key, file = "s3cret-key", tmp_path / "answers.json"
    node.deploy(node.pack("thinks"))
    node.variables["vllm_reference"], url = str(file), f"http://127.0.0.1:{node.port}/v1"
    with pytest.raises(FleetError, match="wants a key"):
        node.play("record", vllm_record_from=url)
    node.play("record", vllm_record_from={"url": url, "key": node.key})
    assert node.key not in file.read_text() and "vllm_reference" in node.play("verify")["agreement"]["matches"]

    write_files(node.model, {"tokenizer.json": json.dumps({"model": {"vocab": {"\u0120bal": 0}}})})
    with pytest.raises(FleetError, match="It is for another tokenizer"):
        node.deploy(node.pack("thinks"))

    file.write_text("notes")
    with pytest.raises(FleetError, match="holds no recorded answers"):
        node.play("record")
    with pytest.raises(FleetError, match="is no file of recorded answers"):
        node.play("verify")
    assert file.read_text() == "notes"
