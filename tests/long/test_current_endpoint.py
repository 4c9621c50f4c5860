"""One start of the current vLLM, behind the real HAProxy and beside a server of another model."""

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._router.membership import Membership, Move
from ansible_collections.fleetops.vllm.plugins.module_utils._router.roster import Member

from tests.support.altered_current import adapter
from tests.support.current_vllm import FLAGS, CurrentVllm
from tests.support.endpoint import KEY, SCRIPT, endpoint
from tools.layout import MODEL

SHORT = {"model": "model", "temperature": 0, "max_tokens": 4}
CHAT = {**SHORT, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    node = CurrentVllm(tmp_path_factory.mktemp("node"))
    node.key, node.env["VLLM_ENABLE_RESPONSES_API_STORE"] = KEY, "1"
    try:
        with endpoint() as made:
            flags = adapter(node.folder / "adapter", 0.005)
            node.started(MODEL, **flags)
            made.node, made.given = node, {"vllm_model": str(MODEL), "vllm_args": {**FLAGS, **flags}}
            made.member = Member(f"http://127.0.0.1:{node.port}")
            other = made.server("other", ["other"])
            made.proved = made.install(members={"real": made.member, "other": other.member}, request_timeout=600).proved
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


def test_a_key_is_replaced_while_it_runs(gate):
    node, pid = gate.node, gate.node.status()["pid"]
    node.key = "the-next-key"
    assert node.deploy("cpu_current", **gate.given)["result"] == "deployed"
    Membership(gate.store, Move("gate", "real", gate.member, 60), SCRIPT, [node.key], False).put_back()
    body = {**SHORT, "prompt": "Hello"}
    assert gate.ask(body, key=node.key)[0] == 200 and node.status()["pid"] == pid
    node.key = KEY
    assert node.post("/v1/completions", body)[0] == 401
