"""Checks judge a release, and are no part of it."""

import sys

import pytest

from tests.support.pack_files import refusal

MINE = {"name": "mine", "request": {"path": "/health"}, "expect": ["status == `200`"]}
FAILING = {**MINE, "expect": ["status == `418`"]}


def test_new_checks_verify_the_running_server_again_and_nothing_else(trio):
    servers, history = dict(trio.servers), trio.slot("node1").service.history
    assert "would be verified again" in trio.deploy(1, vllm_checks=[MINE], check_mode=True).summary("node1")

    run = trio.deploy(1, vllm_checks=[MINE], vllm_min_available=3, **trio.hooks)
    assert "verified again without a restart (check known_answer removed, check mine added)" in run.summary("node3")
    assert [what for host, what in trio.events if host == "node1"][-3:] == ["stage", "recheck", "rechecked"]
    assert (run.failed, trio.servers, trio.slot("node1").service.history) == ([], servers, history)

    trio.events.clear()
    trio.deploy(1, vllm_checks=[MINE])
    assert {what for host, what in trio.events} == {"stage"}


def test_a_new_check_that_fails_leaves_the_server_alone_and_fails_every_time(trio):
    servers = dict(trio.servers)
    for _ in range(2):
        run = trio.deploy(1, vllm_checks=[FAILING], vllm_on_failure="undo")
        assert (set(run.results.values()), trio.servers, trio.starts) == ({"failed"}, servers, [])
        assert "Check mine failed" in run.summary("node1") and "It serves release" in run.summary("node1")
    assert "verified again" not in trio.deploy(1).summary("node1")


def test_a_rollback_is_verified_by_the_checks_that_its_release_passed_last(trio):
    trio.deploy(1, vllm_checks=[MINE]), trio.deploy(2)
    assert "[node1] verified: mine" in trio.play("rollback").lines


@pytest.mark.slow
def test_a_release_that_failed_for_a_harmless_line_deploys_once_that_is_allowed(single):
    assert "vllm_allow_log" in single.deploy(2, "fallback").data["nodes"]["node1"]["failure"]
    allowed = {"vllm_allow_log": ["topk_softmax"]}
    assert single.deploy(2, "fallback", **allowed).results == {"node1": "deployed"}
    assert "lacks the text 'fast path'" in single.deploy(
        2, "fallback", **allowed, vllm_require_log=["fast path"]
    ).summary("node1")


@pytest.mark.slow
def test_a_packs_required_line_and_new_checks_restart_nothing(node):
    pack = node.pack(require_log=["loading the model"])
    pid = node.deploy(pack) and node.debug()["pid"]
    assert "verified again without a restart" in node.deploy(pack, vllm_checks=[MINE])["summary"]
    assert "verified again" not in node.deploy(pack, vllm_checks=[MINE])["summary"]
    assert (node.verify(vllm_checks=[MINE]), node.debug()["pid"]) == (["mine"], pid)
    assert "lacks the text 'fast path'" in refusal(node.deploy, node.pack(require_log="fast path"))


@pytest.mark.slow
def test_a_server_that_only_embeds_is_deployed_with_the_checks_that_suit_it(single):
    embeds = {"name": "vector", "request": {"path": "/v1/embeddings", "body": {}}, "expect": ["status == `200`"]}
    run = single.deploy(2, "embeds", vllm_checks=["default", {**embeds, "when": "task == 'embed'"}])
    assert run.results == {"node1": "deployed"}
    (verified,) = (line for line in run.lines if "verified" in line)
    assert "vector" in verified and "known_answer" not in verified


@pytest.mark.slow
def test_a_check_can_be_a_command_that_gets_the_address_and_the_key(node, monkeypatch):
    node.key = "s3cret $(key)"
    node.deploy(node.pack())
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    code = (
        "import os, urllib.request as u; e = os.environ; key = {'Authorization': 'Bearer ' + e['OPENAI_API_KEY']}; "
        "print(u.urlopen(u.Request(e['OPENAI_BASE_URL'] + '/models', headers=key)).read())"
    )
    asks = {"name": "asks", "command": [sys.executable, "-c", code], "expect": ["contains(output, 'fake')"]}
    shell = {"name": "shell", "command": "test $FLEETOPS_VLLM_MODEL = fake"}
    assert {"asks", "shell"} <= set(node.verify(vllm_checks=[asks, shell]))

    message = refusal(node.verify, vllm_checks=[{"name": "tells", "command": 'echo "$FLEETOPS_VLLM_API_KEY"; exit 3'}])
    assert "exit status 3\n  ********" in message
    assert "ran past its timeout" in refusal(
        node.verify, vllm_checks=[{"name": "a", "command": "sleep 9", "timeout": 1}]
    )
    assert "Cannot run /no/such" in refusal(node.verify, vllm_checks=[{"name": "a", "command": ["/no/such"]}])
