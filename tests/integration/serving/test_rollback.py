"""Where a rollback ends, and how two runs keep out of each other's way."""

import os
import time

import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import link, runs

from tests.support.simulated_fleet import Killed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("second", [None, ["node2", "node3"]], ids=["everywhere", "the others"])
def test_one_rollback_undoes_a_deploy_that_took_two_runs(trio, second):
    for host in trio.hosts.values():
        host.env["NODE"] = str(host.port)  # so that not even the configurations are equal
    trio.deploy(1)
    first = trio.deploy(2, limit=["node1"])
    later = trio.deploy(2, limit=second)
    assert second or later.data["label"] == first.data["label"]
    assert set(trio.play("rollback").results.values()) == {"restored"}
    assert trio.versions() == ["1"] * 3


def test_another_change_to_other_nodes_is_another_deploy(trio):
    trio.deploy(2, limit=["node1"], vllm_label="same")
    trio.deploy(3, limit=["node2"], vllm_label="same")
    assert trio.play("rollback").results == {"node1": "unchanged", "node2": "restored", "node3": "unchanged"}
    assert trio.versions() == ["2", "1", "1"]


def test_repeating_a_rollback_that_failed_finishes_it(trio):
    trio.deploy(2), trio.deploy(3, vllm_label="three")
    trio.unreachable = {"node2"}
    for _ in range(2):
        run = trio.play("rollback", vllm_failure_budget=1)
        assert (run.failed, trio.versions()) == (["node2"], ["2", "3", "2"])
    assert "only finishes the rollback of three" in run.summary("node1")
    trio.unreachable = set()
    assert trio.play("rollback").results == {"node1": "unchanged", "node2": "restored", "node3": "unchanged"}
    trio.play("rollback")
    assert trio.versions() == ["1"] * 3


def test_two_deploys_under_one_label_are_two_deploys(trio):
    trio.deploy(2, vllm_label="nightly"), trio.deploy(3, vllm_label="nightly")
    assert "its label now names a later deploy" in trio.play("status").report[-2]
    trio.play("rollback")
    assert trio.versions() == ["2"] * 3


@pytest.mark.parametrize("clock", ["controller_skew", "node_skew"])
def test_a_clock_that_is_behind_does_not_change_the_order(trio, clock):
    trio.deploy(2)
    setattr(trio, clock, -300)
    trio.deploy(3)
    setattr(trio, clock, 0)
    assert set(trio.play("rollback").results.values()) == {"restored"}
    assert trio.versions() == ["2"] * 3


def test_a_controllers_clock_does_not_order_deploys_that_share_no_node(trio):
    trio.deploy(2, limit=["node1"])
    trio.controller_skew = -300
    trio.deploy(3, limit=["node2"])
    trio.play("rollback")
    assert trio.versions() == ["2", "1", "1"]


def test_another_run_that_stages_during_a_rollback_does_not_bring_back_what_it_undid(trio):
    trio.deploy(2), trio.deploy(3)
    trio.once("after", "node1", "switch", lambda: trio.deploy(4, vllm_rehearse_only=True, vllm_failure_budget=1))
    assert not trio.play("rollback").failed
    trio.play("rollback")
    assert trio.versions() == ["1"] * 3


def test_a_rollback_to_what_a_dead_node_has_starts_it(trio):
    del trio.servers["node2"]
    run = trio.play("rollback", vllm_rollback_to="one")
    assert (run.results["node2"], trio.versions()) == ("restored", ["1"] * 3)


def test_a_named_rollback_goes_forward_too_and_status_shows_where(trio):
    trio.deploy(2, vllm_label="two"), trio.deploy(3, vllm_label="three"), trio.play("rollback")
    table = [line.split("  ")[0] + ": " + line.rpartition("  ")[2] for line in trio.play("status").report[-3:]]
    assert table == ["three: undone, possible", "two: current", "one: possible"]
    trio.play("rollback", vllm_rollback_to="three")
    assert trio.versions() == ["3"] * 3
    assert "The labels are: as-found, one, two, three" in trio.play("rollback", vllm_rollback_to="x").summary("node1")


def test_a_restored_server_that_dies_reverts_and_the_deploy_stands_again(trio):
    trio.deploy(2, vllm_label="two")
    trio.once("after", "node2", "switch", lambda: trio.servers.pop("node1"))
    assert trio.play("rollback").results == {"node1": "rolled back", "node2": "restored", "node3": "held"}
    assert (trio.versions(), trio.slot("node1").latest.label) == (["2", "1", "2"], "two")
    trio.play("rollback")
    assert trio.versions() == ["1"] * 3


def test_a_deploy_that_died_before_it_was_verified_is_the_one_to_undo(trio):
    trio.deploy(2)
    trio.once("after", "node1", "switch", trio.die)
    with pytest.raises(Killed):
        trio.deploy(3)
    assert trio.play("rollback").results == {"node1": "restored", "node2": "unchanged", "node3": "unchanged"}
    assert trio.versions() == ["2"] * 3


@pytest.mark.parametrize("what", ["leave", "switch", "accept"])
def test_a_second_operator_is_told_who_holds_the_node(trio, what):
    others = []
    trio.once("after", "node1", what, lambda: others.append(trio.deploy(2, **trio.hooks)))
    first = trio.deploy(2, **trio.hooks)
    assert (first.failed, trio.versions(), trio.out) == ([], ["2"] * 3, set())
    assert others[0].results == {"node1": "failed", "node2": "held", "node3": "held"}
    assert "holds this node" in others[0].summary("node1") and "The run of operator" in others[0].summary("node1")


def test_an_operator_who_was_overtaken_is_told_and_reverts_nothing(trio):
    trio.once("after", "node3", "rehearse", lambda: trio.deploy(3))
    run = trio.deploy(2, **trio.hooks)
    assert (run.results["node1"], trio.versions(), trio.out) == ("failed", ["3"] * 3, set())
    assert "The run of operator" in run.summary("node1")


def test_a_run_on_another_controller_keeps_the_node_until_it_has_been_silent_for_long(trio, monkeypatch):
    trio.once("after", "node1", "switch", trio.die)
    with pytest.raises(Killed):
        trio.deploy(2)
    monkeypatch.setattr(runs, "is_alive", lambda run: None)
    lease = trio.hosts["node1"].state / "holder.json"
    trio.after = lambda host, what: os.utime(lease, (time.time() + 1,) * 2)  # as each of its calls would
    assert "holds this node" in trio.deploy(2).summary("node1")

    trio.after = lambda host, what: None
    os.utime(lease, (time.time() - link.LEASE_SECONDS + 0.3,) * 2)
    run = trio.deploy(2)
    assert (run.failed, trio.versions()) == ([], ["2"] * 3)
    assert any("taking over from the run of operator" in line for line in run.lines)


def test_a_run_that_was_taken_for_dead_leaves_the_node_to_its_successor(trio, monkeypatch):
    monkeypatch.setattr(runs, "is_alive", lambda run: False)
    trio.once("after", "node1", "switch", lambda: trio.deploy(3))
    assert "has taken this node over" in trio.deploy(2).summary("node1")
    assert trio.versions() == ["3"] * 3


def test_a_rollback_puts_back_a_node_that_a_dead_deploy_had_only_taken_out(trio):
    trio.once("after", "node2", "out", trio.die)
    with pytest.raises(Killed):
        trio.deploy(2, **trio.hooks)
    untouched = trio.servers["node2"]
    assert not trio.play("rollback", **trio.hooks).failed
    assert (trio.versions(), trio.out, trio.servers["node2"]) == (["1"] * 3, set(), untouched)


def test_two_changes_that_leave_the_configuration_alone_are_still_two_deploys(trio):
    trio.deploy(1, limit=["node1"], vllm_stop_timeout=7)
    trio.deploy(1, limit=["node2"], vllm_env={**trio.hosts["node2"].env, "CUDA_VISIBLE_DEVICES": "1"})
    assert trio.play("rollback").results == {"node1": "unchanged", "node2": "restored", "node3": "unchanged"}


@pytest.mark.parametrize("options", [{"vllm_rehearse_only": True}, {"check_mode": True}])
def test_a_rollback_that_only_looks_undoes_nothing(trio, options):
    trio.deploy(2), trio.deploy(1)
    trio.play("rollback", vllm_rollback_to="one", **options)
    assert not trio.play("rollback", **options).failed and trio.versions() == ["1"] * 3
    trio.play("rollback")
    assert trio.versions() == ["2"] * 3
