"""What the last good release could do, a new one must do, and an excuse is as narrow as its cause."""

import json

import pytest

from tests.support.pack_files import refusal, write_files

pytestmark = pytest.mark.slow
WRONG = "thinks drift=0.3"
TEMPLATE = {"tokenizer_config.json": json.dumps({"chat_template": "{{ messages }}"})}


def reverted(run):
    assert run.results == {"node1": "rolled back"}, run.summary("node1")
    return run.data["nodes"]["node1"]["failure"]


def deployed(run):
    assert run.results == {"node1": "deployed"}, run.summary("node1")
    return run.summary("node1")


def test_lost_log_probabilities_revert_and_the_last_numbers_outlive_releases_without_any(fleet):
    first = fleet.deploy(1, "thinks").data["nodes"]["node1"]["release"]
    assert "'log-probabilities' failed" in reverted(fleet.deploy(2, f"{WRONG} no_logprobs=500"))

    fleet.node.variables["vllm_keep_releases"] = 1
    deployed(fleet.deploy(3, "no_logprobs=400", vllm_expect_change=True))
    deployed(fleet.deploy(4, "no_logprobs=400"))
    deployed(fleet.deploy(5, "no_logprobs=500", vllm_agreement=False))
    assert not list(fleet.node.state.glob(f"releases/{first}*"))
    assert f"differ from the earlier release {first}'s" in reverted(fleet.deploy(6, WRONG))


def test_sampling_defaults_a_template_and_a_plain_cache_excuse_no_wrong_numbers(fleet):
    fleet.deploy(1, "thinks")
    write_files(fleet.node.model, {"generation_config.json": '{"temperature": 0.6}', **TEMPLATE})
    args = {"dtype": "float32", "kv_cache_dtype": "bfloat16"}
    assert "'fixed prompts' failed" in reverted(fleet.deploy(2, WRONG, vllm_args=args))


@pytest.mark.parametrize("written", ["generation_config.json", "pytorch_model.bin"])
def test_a_baseline_and_a_record_of_the_earlier_collection_are_used(fleet, written):
    fleet.deploy(1, "thinks")
    for file in [*fleet.node.state.glob("baselines/*"), *fleet.node.state.glob("releases/*")]:
        record = json.loads(file.read_text())
        for name in ("offers", "numbers", "further_contents", "prompting"):
            record.get("numerics", {}).pop(name, None), record.pop(name, None)
        file.write_text(json.dumps(record))
    (fleet.node.model / written).write_text("trained" * 1000 if written.endswith(".bin") else "{}")
    said = "(new weights)" if written.endswith(".bin") else "The probe 'fixed prompts' failed"
    assert said in fleet.deploy(2, WRONG).summary("node1")


def test_a_chat_that_stops_working_reverts_unless_a_new_model_has_no_template(fleet):
    fleet.deploy(1)
    failure = reverted(fleet.deploy(2, "no_chat", vllm_expect_change=True))
    assert "The probe 'a chat' failed" in failure and "the template cannot be used" in failure

    (fleet.node.model / "pytorch_model.bin").write_text("a base model")
    deployed(fleet.deploy(2, "no_chat"))


def test_a_server_that_stops_generating_reverts(fleet):
    fleet.deploy(1, "thinks")
    assert "does not generate, as the last good release did" in reverted(fleet.deploy(2, "embeds"))


def test_a_server_that_dies_of_two_prefills_is_told_the_way_on_and_survives_in_service(fleet):
    fleet.deploy(1, "thinks one_prefill", vllm_agreement=False)
    pid = fleet.node.debug()["pid"]
    assert (
        "It answers alike when asked again, and had no earlier release or reference to match"
        in fleet.play("verify").summary("node1")
        and fleet.node.debug()["pid"] == pid
    )

    run = fleet.deploy(2, "thinks one_prefill")
    assert "'alone and in a batch'" in reverted(run) and "vllm_agreement: serial" in run.summary("node1")
    summary = deployed(fleet.deploy(2, "thinks one_prefill", vllm_agreement="serial", vllm_load=True))
    assert "Its answers match those of the last good release. It answered 2 requests, 1 at a time" in summary
    assert "true, false, serial" in fleet.deploy(2, vllm_agreement="seriel").summary("node1")


@pytest.mark.parametrize(("task", "check"), [("embeds", "embedding"), ("reranks", "reranking")])
def test_the_default_checks_of_other_tasks_send_one_text_at_a_time_too(node, task, check):
    node.deploy(node.pack(f"{task} one_prefill"), vllm_agreement="serial")
    assert check in node.verify()
    assert "vllm_agreement: serial" in refusal(node.deploy, node.pack(f"{task} one_prefill"))


def test_a_far_slower_release_reverts_and_a_new_flag_has_its_slowdown_reported(fleet):
    fleet.node.variables |= {"vllm_checks": ["models"], "vllm_agreement": False, "vllm_request_timeout": 5}
    fleet.deploy(1)
    assert "with the same model and flags" in reverted(fleet.deploy(2, "slow=0.1"))
    run = fleet.deploy(2, "slow=0.03", vllm_args={"dtype": "float32", "enforce_eager": True})
    assert "times as slow as the last good release" in deployed(run) and run.data["nodes"]["node1"]["slowdown"] > 2


def test_a_far_slower_embedding_server_fails_too(node):
    node.variables |= {"vllm_checks": [], "vllm_request_timeout": 2}
    node.deploy(node.pack("embeds"))
    assert "times as slow" in refusal(node.deploy, node.pack("embeds slow=0.6"))


def test_a_comparison_refuses_a_load_that_cannot_be_made_and_fails_if_it_measured_nothing(single, tmp_path):
    pid, file = single.node.debug()["pid"], tmp_path / "requests.jsonl"
    given = {"vllm_packs": [single.pack(1)], "vllm_compare_dir": str(tmp_path), "vllm_variants": {"a": {}}}
    file.write_text('{"prompt": "a"}\n{"input": "a"}\n')
    for load, said in (
        ({"prompt_tokens": 5}, "Raise prompt_tokens"),
        ({"prompt_tokens": 4000}, "max_model_len of 2048"),
        ({"file": str(file)}, "refuses line 2"),
    ):
        run = single.play("compare", vllm_load=load, **given, **single.hooks)
        assert run.failed == ["node1"] and said in run.summary("node1")
    assert single.node.debug()["pid"] == pid and ("node1", "out") not in single.events

    file.write_text('{"prompt": "a", "seconds_per_token": 0.2}\n')
    run = single.play("compare", vllm_load={"file": str(file), "timeout": 1}, **given)
    assert run.failed == ["node1"] and "Nothing was measured: inventory" in run.summary("node1")
    assert single.versions() == ["1"] and single.node.service()["phase"] == "in service"
