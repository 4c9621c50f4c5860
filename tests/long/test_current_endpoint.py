"""The current vLLM, behind the real HAProxy and beside a server of another model."""

import json
from contextlib import closing

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._router.membership import Membership, Move
from ansible_collections.fleetops.vllm.plugins.module_utils._router.roster import Member

from tests.support.altered_current import adapter
from tests.support.current_vllm import FLAGS, CurrentVllm
from tests.support.endpoint import KEY, SCRIPT, endpoint
from tests.support.traffic import PROMPT, traffic
from tools.layout import CHECKOUT, MODEL

UPGRADE = CHECKOUT / "molecule" / "current" / "packs" / "greeting"
WAIT = 1800
SHORT = {"model": "model", "temperature": 0, "max_tokens": 4}
CHAT = {**SHORT, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    node = CurrentVllm(tmp_path_factory.mktemp("node"))
    node.key, node.env["VLLM_ENABLE_RESPONSES_API_STORE"] = KEY, "1"
    node.variables.update(vllm_agreement=False, vllm_checks=["models", "known_answer"], vllm_max_slowdown=100)
    try:
        with endpoint() as made:
            flags = adapter(node.folder / "adapter", 0.005)
            node.started(MODEL, **flags)
            made.node, made.given = node, {"vllm_model": str(MODEL), "vllm_args": {**FLAGS, **flags}}
            made.member = Member(f"http://127.0.0.1:{node.port}")
            other = made.server("other", ["other"])
            made.proved = made.install(
                members={"real": made.member, "other": other.member}, request_timeout=WAIT
            ).proved
            yield made
    finally:
        node.close()


def test_its_model_and_its_adapter_are_listed_and_answer(gate):
    assert "model answers" in gate.proved
    assert [card["id"] for card in gate.ask(path="/v1/models")[1]["data"]] == ["other", "model", "tuned"]
    assert gate.ask({**SHORT, "model": "tuned", "prompt": "Hello"})[1]["model"] == "tuned"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/chat/completions",
            {**CHAT, "tool_choice": "none", "tools": [{"type": "function", "function": {"name": "f"}}]},
        ),
        ("/v1/completions", {**SHORT, "prompt": "One two three four five", "truncate_prompt_tokens": 2}),
    ],
)
def test_it_answers_as_it_does_by_itself(gate, path, body):
    (status, routed), direct = gate.ask(body, path), gate.node.post(path, body)[1]
    assert (status, routed["choices"], routed["usage"]) == (200, direct["choices"], direct["usage"])


def test_a_stored_response_is_found_without_a_model(gate):
    asked = {"model": "model", "input": "Hello", "max_output_tokens": 4}
    made = gate.ask(asked, "/v1/responses")[1]
    assert {gate.ask(path=f"/v1/responses/{made['id']}")[1]["id"] for __ in range(4)} == {made["id"]}


def test_as_its_models_only_server_it_is_upgraded_and_rekeyed_and_no_stream_fails(gate):
    node, keys = gate.node, [KEY]
    body = {**SHORT, "prompt": PROMPT, "stream": True}

    def router():
        return Membership(gate.store, Move("gate", "real", gate.member, 60), SCRIPT, node.key, False)

    def hook(host, word):
        outcome = router().take_out() if word == "out" else router().put_back()
        if outcome.has_other_keys:
            router().keep_keys()
        return {}

    def deploy(*listed):
        node.key = list(listed)
        assert node.deploy("cpu_current", str(UPGRADE), **gate.given, **node.fleet.hooks)["result"] == "deployed"
        return node.status()["pid"]

    def stream():
        with closing(gate.connect()) as connection:
            connection.timeout = WAIT
            headers = {"Authorization": f"Bearer {keys[-1]}", "Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            text = connection.getresponse().read().decode()
        return ("Paris" in text and text.endswith("data: [DONE]\n\n")) or text

    node.fleet.hook, before = hook, node.status()["pid"]
    with traffic(stream, clients=2, pause=3) as outcomes:
        upgraded = deploy(KEY)
        assert deploy(KEY, "the-next-key") == upgraded != before
        keys.append("the-next-key")
        assert deploy("the-next-key") == upgraded
    assert len(outcomes) >= 10 and set(outcomes) == {True}
    assert gate.ask(path="/v1/models", key=keys[-1])[1]["data"][1]["owned_by"] == "the upgrade"
    node.key = KEY
    assert gate.ask({**SHORT, "prompt": "Hello"})[0] == node.post("/v1/completions", body)[0] == 401
    print(f"{len(outcomes)} streams")
