"""What clients see, on the stand-in. tests/long/test_current_releases.py has real vLLM."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._engine.client import Client
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import examination

from tests.support.fleet import FAKE_VLLM, free_port, wait_for
from tests.support.probed import probe

TOOLS = {"enable-auto-tool-choice": True}


@pytest.fixture
def tried(tmp_path):
    def run(faults="", old=None, spoil=None, **flags):
        port = free_port()
        argv = [sys.executable, "-B", "-m", "vllm.entrypoints.openai.api_server", "--host=127.0.0.1", f"--port={port}"]
        with subprocess.Popen(argv, env={"PYTHONPATH": FAKE_VLLM, "FAKE_FAULTS": faults}) as server:
            client = Client(SimpleNamespace(host="127.0.0.1", port=port, args={}))
            wait_for(lambda: client.is_healthy(5))
            worker, send = client.send({"path": "/debug"}, 5)["body"]["worker"], client.send
            client.send = lambda request, timeout: (spoil or (lambda _, it: it))(request, send(request, timeout))
            try:
                return probe(client, tmp_path, {**TOOLS, **flags}, old and old.own)
            finally:
                subprocess.run(["kill", str(worker), str(server.pid)], check=True)

    return run


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("ignores_stop", "Check stop_strings failed, on stop strings: with the stop string"),
        ("ignores_schema", "asked for JSON with one key, city, a client gets ' it carries"),
        ("miscounts", "with prompt, completion and total tokens of [7, 6, 13]"),
        ("stream_loses_spaces", "Streamed: 'Parisitcarries"),
        ("no_done", "ends without [DONE]"),
    ],
)
def test_what_is_wrong_whatever_the_model_fails_a_first_deploy(tried, fault, said):
    assert said in "\n".join(tried(fault).found.problems)


@pytest.mark.parametrize(
    ("fault", "name"), [("loses_calls", "tool calls of the model's"), ("rambles", "chats that end")]
)
def test_what_a_model_may_be_unable_to_do_fails_only_after_a_release_that_did_it(tried, fault, name):
    unable = tried(fault)
    assert unable.found.problems == tried(fault, old=unable).found.problems == []
    lost = "\n".join(tried(fault, old=tried()).found.problems)
    assert f"on {name}" in lost and "which the last good release got right" in lost


def test_a_stream_that_tips_over_by_a_rounding_now_and_then_is_no_fault(tried):
    seen = {}

    def tip(request, answer):
        key = json.dumps(request.get("body"))
        seen[key] = seen.get(key, 0) + 1
        if "France" in key and answer["events"] and seen[key] < 3:
            answer["events"][0]["choices"][0]["delta"]["content"] = " Well,"
        return answer

    assert tried(spoil=tip).found.problems == []


def test_a_schema_that_waits_for_the_end_of_reasoning_is_not_shown_by_a_model_that_does_not_think(tried):
    found = tried("ignores_schema", **{"reasoning-parser": "qwen3"}).found
    assert found.problems == [] and "JSON schemas" in found.not_shown


def bodies(request, answer):
    """The request's, and the messages of a chat's plain or streamed answer."""
    parts = (answer["events"] or [answer["body"]]) if request["path"] == "/v1/chat/completions" else []
    choices = [choice for part in parts for choice in part.get("choices", [])]
    return request.get("body") or {}, [each.get("message") or each["delta"] for each in choices]


def test_no_choice_with_a_line_break_leaves_vllm_0_26_with_a_backend_that_fails_named_tools(tried):
    forms = []

    def as_0_26(request, answer):
        forms.extend(filter(None, [bodies(request, answer)[0].get("structured_outputs")]))
        return {**answer, "status": 200, "body": {"version": "0.26.0"}} if request["path"] == "/version" else answer

    assert tried(spoil=as_0_26, **{"tool-call-parser": "hermes"}).found.problems == []
    assert forms and not any("\n" in text for form in forms for each in form.values() for text in each)


@pytest.mark.parametrize("is_thought", [True, False], ids=["in reasoning, as gpt-oss", "past the end of a chat"])
def test_a_stop_string_that_only_a_parsers_text_has_is_no_fault(tried, is_thought):
    def parse(request, answer):
        body, messages = bodies(request, answer)
        if "Count from" in str(body) and (is_thought or body["ignore_eos"]):
            for number, message in enumerate(messages):
                message.clear()
                message["reasoning" if is_thought else "content"] = "One, two, three, user" * (number == 0)
        return answer

    found = tried(spoil=parse).found
    assert found.problems == [] and "stop strings" in found.works


@pytest.mark.parametrize("name", ["the end of reasoning", "tool calls after reasoning"])
def test_speculative_decoding_and_one_endless_thought_lose_no_feature(tried, name):
    def spoil(request, answer):
        body = bodies(request, answer)[0]
        if body.get("prompt") == "</think>":
            return {**answer, "status": 200, "body": {"tokens": [7]}}
        if "logit_bias" in body:
            return {**answer, "status": 400, "body": "not yet supported with speculative decoding"}
        if body.get("max_tokens", 0) > 100 and "France" in str(body) and not body.get("stream"):
            answer["body"]["choices"][0].update(message={"reasoning": "Wait,"}, finish_reason="length")
        return answer

    old = tried(**{"reasoning-parser": "qwen3"})
    old.own.features[name] = "right"
    problems = tried(old=old, spoil=spoil, **{"reasoning-parser": "qwen3"}).found.problems
    assert not [each for each in problems if f"on {name}" in each]


@pytest.mark.parametrize("steps", [1, 8])
def test_an_engine_that_takes_several_steps_at_once_gets_no_logit_bias_of_which_it_would_die(tried, tmp_path, steps):
    fields = set()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2}')
    tried(spoil=lambda request, it: fields.update(request.get("body") or {}) or it, **{"num-scheduler-steps": steps})
    assert ("logit_bias" in fields) == (steps == 1)


def test_vllm_0_6_3_is_said_to_ignore_a_schema(tried):
    def early(request, answer):
        return {**answer, "status": 200, "body": {"version": "0.6.3"}} if request["path"] == "/version" else answer

    found = tried("ignores_schema", spoil=early).found
    assert found.problems == [] and "JSON schemas (this vLLM takes a json_schema and ignores it)" in found.not_shown


@pytest.mark.parametrize(("sense", "config"), [("image", "vision_config"), ("audio", "audio_config")])
def test_a_model_with_a_sense_must_go_on_taking_it_unless_a_flag_turns_it_off(tried, tmp_path, sense, config):
    def refuse(request, answer):
        return {**answer, "status": 400, "body": "no"} if sense in json.dumps(request.get("body")) else answer

    (tmp_path / "config.json").write_text(json.dumps({config: {"depth": 2}}))
    old = tried()
    assert any(each.startswith(sense) and "answered 400: no" in each for each in tried(spoil=refuse).found.not_shown)
    assert f"Check {sense}" in tried(old=old, spoil=refuse).found.problems[0]
    assert tried(old=old, spoil=refuse, **{"limit-mm-per-prompt": {sense: 0}}).found.problems == []


def test_a_feature_cannot_fade_away_over_two_releases(tried):
    def in_words(*cities):
        def spoil(request, answer):
            body, messages = bodies(request, answer)
            if body.get("tool_choice") == "auto" and any(f"in {city}?" in str(body) for city in cities):
                for message in messages:
                    message.clear()
                    message["content"] = "It is sunny."
            return answer

        return spoil

    partly = tried(old=tried(), spoil=in_words("Rome"))
    still = tried(old=partly, spoil=in_words("Rome"))
    assert partly.found.problems == still.found.problems == []
    (lost,) = tried(old=still, spoil=in_words("Rome", "Paris")).found.problems
    assert "own choice, which an earlier release got right: asked 'What is the weather in Paris?" in lost
    never_firm = tried(spoil=in_words("Rome"))
    assert tried(old=never_firm, spoil=in_words("Rome", "Paris")).found.problems == []


def refusing(part):
    return lambda request, answer: {**answer, "status": 400, "body": "no"} if part in json.dumps(request) else answer


def test_what_a_flag_has_offered_is_not_lost_with_that_flag_unseen(tried):
    gone = {"enable-auto-tool-choice": None, "spoil": refusing("tool_choice")}
    lost = tried(old=tried(), **gone).found.problems[0]
    assert "vllm_args no longer has enable_auto_tool_choice, so a client offers a tool, and /v1/chat" in lost
    assert lost.endswith("vllm_expect_change=true.") and tried(**gone).found.problems == []


def test_an_adapter_that_the_flags_name_must_be_served_until_they_drop_it(tried):
    lora = {"enable-lora": True, "lora-modules": ["tuned=/tuned"]}
    old, missing = tried("thinks", **lora), refusing('"tuned"')
    assert "the adapter tuned" in old.found.works
    assert "on the adapter tuned: a client asks for it" in tried("thinks", spoil=missing, **lora).found.problems[0]
    assert "no longer has enable_lora" in tried("thinks", old, missing).found.problems[0]
    assert tried("thinks", old, missing, **{"enable-lora": True}).found.problems == []


def test_a_tools_result_must_be_taken_and_reach_the_model(tried):
    def dropped(request, answer):
        if "tool_call_id" in json.dumps(request):
            answer["body"]["usage"]["prompt_tokens"] = 40
        return answer

    assert "the model never sees a tool's result" in tried(spoil=dropped).found.problems[0]
    assert "a client sends a tool's result, and" in tried(spoil=refusing("tool_call_id")).found.problems[0]


@pytest.mark.parametrize(
    ("part", "left", "said"),
    [
        ("capital of", {"reasoning": "Paris."}, "A model that does not think needs no reasoning_parser"),
        ("tool_choice", {}, "the model writes 8 tokens, and a client gets '' (finish_reason: stop)"),
    ],
)
def test_a_parser_that_swallows_every_answer_fails_a_first_deploy(tried, part, left, said):
    def swallow(request, answer):
        body, messages = bodies(request, answer)
        if part in json.dumps(body) and body.get("max_tokens", 0) > 20 and not body.get("stream") and messages:
            answer["body"]["choices"][0].update(message=left, finish_reason="stop")
            answer["body"]["usage"]["completion_tokens"] = 8
        return answer

    assert said in "\n".join(tried(spoil=swallow).found.problems)


def test_a_detail_that_could_not_be_shown_is_named(tried):
    assert "chats that end" in tried("rambles").found.not_shown


@pytest.mark.slow
def test_a_slow_thought_gets_the_time_that_its_tokens_take(node):
    flags = {"reasoning_parser": "qwen3", "max_model_len": 512}
    deployed = node.deploy(
        node.pack("rambles slow=0.012"), vllm_args=flags, vllm_checks=["thinking"], vllm_request_timeout=2.5
    )
    assert deployed["result"] == "deployed" and deployed["agreement"]["seconds"]["what clients see"] > 2 * 2.5


@pytest.mark.slow
def test_a_tiny_context_fails_no_default_check_at_first_or_later(node):
    for length in (128, 2048, 32):
        flags = {"max_model_len": length, "enable_auto_tool_choice": True}
        deployed = node.deploy(node.pack("thinks keeps_its_length"), vllm_args=flags)
        assert deployed["result"] == "deployed" and ("is too small" in deployed["summary"]) == (length < 2048)


@pytest.mark.slow
def test_a_recorded_request_that_the_last_good_release_refused_too_fails_no_load(node, tmp_path):
    file, pack = tmp_path / "requests.jsonl", node.pack("keeps_its_length")
    file.write_text("\n".join(json.dumps({"prompt": "word " * count, "max_tokens": 4}) for count in (2, 700, 5000)))
    node.deploy(pack)
    load = {"file": str(file)}
    assert node.deploy(pack, vllm_load=load, vllm_args={"max_model_len": 1000})["result"] == "deployed"
    with pytest.raises(FleetError, match=r"Line 2 of \S+ failed: status 400"):
        node.deploy(pack, vllm_load=load, vllm_args={"max_model_len": 600})


@pytest.mark.slow
def test_a_wrong_release_reverts_with_the_way_on_and_each_step_is_told(node, monkeypatch):
    monkeypatch.setattr(examination, "SIGN_OF_PROGRESS", 0)
    first = node.deploy(node.pack("thinks"))
    assert "Works for clients: chats, stop strings, token counts, JSON schemas" in first["summary"]
    assert "[node1] verifying sampling (6 of 8)" in first["lines"] and len(first["agreement"]["sizes"]) == 4

    wrong = node.pack("thinks ignores_stop")
    with pytest.raises(FleetError, match="add -stop_strings to vllm_checks"):
        node.deploy(wrong, vllm_expect_change=True)
    assert node.last["result"] == "rolled back"
    assert "stop strings" not in node.deploy(wrong, vllm_checks=["-stop_strings"])["summary"]


@pytest.mark.slow
def test_the_loads_file_is_compared_by_outcome_and_none_of_its_text_is_kept(node, tmp_path):
    file = tmp_path / "requests.jsonl"
    tools = [{"type": "function", "function": {"name": "get_weather"}}]
    file.write_text(
        json.dumps({"messages": [{"role": "user", "content": "Zarquon"}], "tools": tools, "temperature": 0})
    )
    node.deploy(node.pack())  # so the old server has to be asked
    with pytest.raises(FleetError, match=r"1 of 1 requests no longer call a tool\. Line 1 had"):
        node.deploy(node.pack("loses_calls"), vllm_load={"file": str(file)})
    assert node.deploy(node.pack(), vllm_load={"file": str(file)})["result"] == "deployed"
    assert not [each for each in node.state.rglob("*") if each.is_file() and b"Zarquon" in each.read_bytes()]


@pytest.mark.slow
def test_an_old_server_that_works_and_cannot_be_asked_is_not_replaced_unseen(node):
    node.deploy(node.pack("thinks no_logprobs=503"), vllm_agreement=False)
    pid, new = node.debug()["pid"], node.pack("thinks")
    with pytest.raises(FleetError, match="could not be recorded, so nothing was stopped"):
        node.deploy(new)
    assert node.debug()["pid"] == pid
    assert "whose answers are not known" in node.deploy(new, vllm_expect_change=True)["summary"]


@pytest.mark.slow
def test_an_embedding_model_whose_vectors_have_changed_reverts(node):
    node.deploy(node.pack("embeds"))
    with pytest.raises(FleetError, match="The probe 'fixed texts' failed"):
        node.deploy(node.pack("embeds drift=0.2"))
