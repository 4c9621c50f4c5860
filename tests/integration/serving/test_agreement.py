"""Agreement in a rollout, on the stand-in's toy model. tests/long/test_agreement.py has real vLLM."""

import json
import shutil
import subprocess

import pytest

from tests.support.fleet import wait_for
from tests.support.pack_files import refusal

pytestmark = pytest.mark.slow


def baselines(fleet):
    return sorted(path.stem for path in (fleet.node.state / "baselines").iterdir())


def test_a_release_that_answers_otherwise_reverts_unless_that_is_expected(fleet):
    first = fleet.deploy(1, "thinks")
    assert first.summary("node1").endswith(
        "It answers alike when asked again, and had no earlier release or reference to match"
    )

    run = fleet.deploy(2, "thinks drift=0.2")
    failure = run.data["nodes"]["node1"]["failure"]
    assert (run.results, fleet.versions()) == ({"node1": "rolled back"}, ["1"])
    assert "The probe 'fixed prompts' failed" in run.summary("node1") and "vllm_expect_change=true" in failure
    assert "the last good release expects" in failure and "this one expects" in failure
    assert baselines(fleet) == [first.data["nodes"]["node1"]["release"]]

    run = fleet.deploy(2, "thinks drift=0.2", vllm_expect_change="true")
    assert run.results == {"node1": "deployed"} and "on fixed prompts" in run.summary("node1")
    assert (
        fleet.deploy(3, "thinks drift=0.21")
        .summary("node1")
        .endswith("Its answers match those of the last good release")
    )
    assert fleet.play("rollback", vllm_rollback_to=first.data["label"]).results == {"node1": "restored"}
    assert fleet.play("remove").results == {"node1": "removed"} and not fleet.node.state.exists()


def test_an_old_server_without_a_baseline_is_asked_gently_before_it_stops(fleet):
    fleet.deploy(1, "thinks no_prefixes", vllm_agreement=False)
    assert not (fleet.node.state / "baselines").exists()
    assert "'fixed prompts' failed" in fleet.deploy(2, "thinks drift=0.2").summary("node1")

    shutil.rmtree(fleet.node.state / "baselines")
    fleet.node.stop()
    assert "whose answers are not known" in fleet.deploy(2, "thinks drift=0.2").summary("node1")


def test_a_hand_started_server_is_asked_too_and_its_dtype_is_read_from_its_command(fleet):
    node = fleet.node
    start = (
        f"FAKE_FAULTS='thinks no_prefixes' PYTHONPATH={node.site} {node.python} -B "
        "-m vllm.entrypoints.openai.api_server "
        f"--host 127.0.0.1 --port {node.port} --model {node.model} --dtype=float & echo $! > {node.folder}/pid"
    )
    node.variables |= {"vllm_legacy_start": start, "vllm_legacy_stop": f"kill $(cat {node.folder}/pid)"}
    subprocess.run(start, shell=True, check=True, stdout=subprocess.DEVNULL)
    wait_for(node.listens)
    try:
        assert "'fixed prompts' failed" in fleet.deploy(1, "thinks drift=0.07").summary("node1")
        assert fleet.deploy(1, "thinks drift=0.07", vllm_args={"dtype": "half"}).results == {"node1": "deployed"}
    finally:
        fleet.play("remove")


def test_a_fine_tune_of_the_same_size_behind_the_same_path_is_new_weights(fleet):
    fleet.deploy(1, "thinks")
    (fleet.node.model / "pytorch_model.bin").write_text("trained" * 1000)
    assert "(new weights)" in fleet.deploy(2, "thinks drift=0.3").summary("node1")


def test_a_server_without_log_probabilities_deploys_and_the_summary_says_so(fleet):
    assert "Not compared: any answers, since it gives no log-probabilities" in fleet.deploy(1).summary("node1")
    assert "Its answers match" not in fleet.deploy(2, "embeds").summary("node1")


def test_a_server_in_service_is_compared_with_its_own_baseline(node):
    node.deploy(node.pack("thinks"))
    found = node.play("verify")
    assert "Its answers match those of this release when it was deployed" in found["summary"]
    assert set(found["agreement"]["sizes"]) == {"the same request twice", "fixed prompts", "a chat"}


def as_first_stored(file):
    """The first baselines said less, and counted the tokenizer's mode as a part of the model."""
    record = json.loads(file.read_text())
    numerics = {name: record["numerics"][name] for name in ("dtype", "quantisation", "template")}
    numerics |= {name: record["numerics"][name] + " slow" for name in ("model", "content")}
    return json.dumps({name: record[name] for name in ("format", "fixed", "chat")} | {"numerics": numerics})


def test_a_first_baseline_is_of_the_same_model_as_its_release_in_service(fleet):
    def deploy(*arguments, **variables):
        release = fleet.deploy(*arguments, **variables).data["nodes"]["node1"]["release"]
        return fleet.node.state / "baselines" / f"{release}.json"

    others = as_first_stored(deploy(1, "thinks"))
    own = deploy(2, "thinks drift=0.2", vllm_expect_change=True)
    own.write_text(as_first_stored(own))
    assert "Its answers match those of this release" in fleet.play("verify").summary("node1")
    own.write_text(others)
    assert "The probe 'fixed prompts' failed" in fleet.play("verify").summary("node1")


def test_a_first_baseline_is_of_the_same_model_when_an_interrupted_deploy_is_finished(node):
    node.variables["vllm_args"] = {"dtype": "float32"}
    release, drifting = node.deploy(node.pack("thinks"))["release"], node.pack("thinks drift=0.2")
    node.killed("after", "switch", node.deploy, drifting)
    file = node.state / "baselines" / f"{release}.json"
    file.write_text(as_first_stored(file))
    for file in (node.state / "releases").iterdir():
        record = json.loads(file.read_text())
        file.write_text(json.dumps({name: record[name] for name in record.keys() - {"further_contents", "numbers"}}))
    assert "The probe 'fixed prompts' failed" in refusal(node.deploy, drifting)
