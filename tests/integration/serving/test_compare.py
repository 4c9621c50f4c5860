"""The compare playbook. tests/long/test_agreement.py runs it on real vLLM."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.fleet import release_pack, wait_for
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow
HOSTILE = "<script>{{ 1 }}$x^"
QUICK = {"vllm_compare_rounds": 2, "vllm_load": {"prompt_tokens": 100, "max_tokens": 8, "requests": 4}}


def test_variants_take_turns_out_of_service_and_the_node_ends_as_it_was(fleet_of, tmp_path):
    fleet = fleet_of(1, PlayedFleet)
    node, packs = fleet.hosts["node1"], {"vllm_packs": [fleet.pack(1, "thinks")]}
    fleet.play("deploy", **packs)
    before = node.service()
    variants = {
        HOSTILE: {"env": {"FAKE_FAULTS": "drift=1"}},
        "slow": {"add_packs": [], "args": {"max_num_seqs": 2}, "env": {"FAKE_FAULTS": "slow=0.02"}},
        "crashes": {"packs": [fleet.pack(2, "crash")]},
    }
    fleet.before = lambda host, what: what == "endure" and fleet.out != {host} and pytest.fail("in service")
    run = fleet.play("compare", vllm_variants=variants, vllm_compare_dir=str(tmp_path), **packs, **QUICK, **fleet.hooks)

    assert (run.results, run.failed, fleet.out, fleet.versions()) == ({"node1": "compared"}, [], set(), ["1"])
    assert {**node.service(), "started_at": 0, "checkpoint": 0} == {**before, "started_at": 0, "checkpoint": 0}
    turns = [line.partition(" of 2: ")[2] for line in run.lines if "] round " in line]
    assert turns == [HOSTILE, "slow", "crashes", "inventory", HOSTILE, "slow", "inventory"]
    found = json.loads(next(tmp_path.glob("node1-*.json")).read_text())
    other, slow, crashes, _ = found["variants"]
    assert found == run.data["nodes"]["node1"]["comparison"] and "The answers differ by" in other["answers"]
    assert slow["answers"] == "agree" and slow["figures"]["seconds_per_token"]["mean"] > 0.015
    assert "the weights do not fit" in crashes["failure"] and run.report[2].startswith("slow ")
    html = next(tmp_path.glob("node1-*.html")).read_text()
    assert "<script" not in html and "&lt;script&gt;{{ 1 }}$x^" in html and html.count("data:image/svg") == 3
    assert fleet.play("deploy", **packs).results == {"node1": "unchanged"}


def test_what_can_be_refused_is_refused_while_the_node_serves(single, tmp_path):
    pid, given = single.node.debug()["pid"], {"vllm_packs": [single.pack(1)], "vllm_compare_dir": str(tmp_path)}
    for variants, said in (
        ({}, "must map 1 to 12 names"),
        ({"a": {"flags": {}}}, "a has the key flags"),
        ({"a": {"args": {"no_such_flag": 1}}}, "Variant a: "),
    ):
        run = single.play("compare", vllm_variants=variants, **given, **single.hooks)
        assert run.failed == ["node1"] and said in run.summary("node1")
    assert single.play("compare", check_mode=True, vllm_variants={"a": {}}, **given).results == {
        "node1": "would change"
    }
    assert single.node.debug()["pid"] == pid and ("node1", "out") not in single.events

    single.failing_hooks = [("node1", "out")]
    run = single.play("compare", vllm_variants={"a": {}}, **given, **single.hooks)
    assert "The balancer said no" in run.summary("node1") and single.node.debug()["pid"] == pid
    assert single.node.service()["phase"] == "in service"


def test_a_run_that_was_taken_for_dead_starts_no_further_variant(single, tmp_path):
    single.once("after", "node1", "endure", lambda: wait_for((single.node.state / "logs/guard.log").exists))
    given = {"vllm_packs": [single.pack(1)], "vllm_compare_dir": str(tmp_path), "vllm_compare_silence": 3, **QUICK}
    run = single.play("compare", vllm_variants={"a": {"packs": [single.pack(2)]}}, **given)
    assert "has taken this node over" in run.summary("node1") and single.versions() == ["1"]


def test_a_node_that_took_itself_back_is_put_into_its_router_by_the_next_deploy(single, tmp_path):
    single.once("after", "node1", "endure", lambda: wait_for((single.node.state / "logs/guard.log").exists))
    given = {"vllm_packs": [single.pack(1)], "vllm_router_host": "node1", "vllm_router_state_dir": str(tmp_path / "r")}
    asked = {"vllm_variants": {"a": {"packs": [single.pack(2)]}}, "vllm_compare_dir": str(tmp_path), **QUICK}
    single.play("compare", vllm_compare_silence=3, **given, **asked)
    assert single.node.service()["phase"] == "verified"
    assert any("has no router yet" in line for line in single.play("deploy", **given).lines)


def test_it_takes_one_node(trio):
    assert "Add -l NODE" in trio.play("compare", vllm_packs=[], vllm_variants={"a": {}}).summary("node1")


@pytest.mark.long
def test_the_node_returns_by_itself_when_the_controller_is_killed(fleet_of, tmp_path):
    fleet = fleet_of(1)
    node, packs = fleet.hosts["node1"], {"vllm_packs": [release_pack(tmp_path / "one")]}
    found = fleet.run("deploy", **packs).data["nodes"]["node1"]["release"]
    variants = {"slow": {"packs": [release_pack(tmp_path / "two", "slow=0.02")]}}
    endless = {**QUICK, "vllm_compare_rounds": 20, "vllm_compare_silence": 10}
    command = fleet.command("compare", vllm_variants=variants, vllm_compare_dir=str(tmp_path), **endless, **packs)
    with subprocess.Popen(command, start_new_session=True, **fleet.options()) as controller:
        wait_for(lambda: node.service()["release"] != found or controller.poll() is not None, 600)
        os.killpg(controller.pid, signal.SIGKILL)
    wait_for((node.state / "logs/guard.log").exists, 120)  # far less than the rounds would take
    assert "back on the release" in (node.state / "logs/guard.log").read_text()
    assert (node.service()["release"], node.service()["phase"], node.listens()) == (found, "in service", True)
