"""stop, start and restart. molecule/systemd/tests/test_maintenance.py has a reboot."""

import itertools
import threading

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import visit
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import node

from tests.integration.serving.test_replicas import BOTH, both, hooks, is_whole, join
from tests.support.played_fleet import PlayedFleet
from tests.support.simulated_fleet import Killed, SimulatedFleet

pytestmark = pytest.mark.slow

ALL = ["node1", "node2", "node3"]


@pytest.fixture
def stopped(trio):
    """With node2 stopped."""
    run = trio.play("stop", ["node2"], vllm_reason="a new\ndriver", **trio.hooks)
    assert (run.results, trio.versions(), trio.out) == ({"node2": "stopped"}, ["1", None, "1"], {"node2"})
    trio.events.clear()
    return trio


def test_status_shows_a_stop_as_intended(stopped):
    run = stopped.play("status")
    found = run.data["nodes"]["node2"]["status"]
    assert (run.failed, found["phase"], found["stop"]["reason"]) == ([], "stopped", "a new driver")
    (line,) = (line for line in run.report if line.startswith("node2: "))
    assert line.startswith("node2: stopped by operator") and line.endswith("UTC (a new driver)")
    assert stopped.play("stop", ["node2"], **stopped.hooks).results == {"node2": "unchanged"}


def test_every_other_playbook_passes_over_it_and_runs_no_hook_for_it(stopped):
    for run, result in (
        (stopped.deploy(2, vllm_force_restart=True, **stopped.hooks), "deployed"),
        (stopped.play("restart", **stopped.hooks), "restarted"),
        (stopped.play("rollback", **stopped.hooks), "restored"),
    ):
        assert (list(run.results.values()), run.failed) == ([result, "skipped", result], [])
        assert "stopped by operator" in run.summary("node2")
    assert (stopped.versions(), stopped.out) == (["1", None, "1"], {"node2"})


def test_they_pass_over_it_too_while_it_is_switched_off(stopped):
    stopped.unreachable.add("node2")
    for run, result in (
        (stopped.deploy(2, **stopped.hooks), "deployed"),
        (stopped.play("restart"), "restarted"),
        (stopped.play("rollback"), "restored"),
        *((stopped.play(playbook), "ok") for playbook in ("status", "history", "logs")),
    ):
        assert (list(run.results.values()), run.failed) == ([result, "skipped", result], [])
        assert "it cannot be reached, stopped by operator" in run.summary("node2")
    assert stopped.play("history").report[-1].startswith("node2  skipped  it cannot be reached")
    assert stopped.play("stop", ["node2", "node3"]).results == {"node2": "unchanged", "node3": "stopped"}
    for run in (stopped.play("start"), stopped.deploy(3, vllm_start_stopped=True), stopped.play("remove")):
        assert (run.results["node2"], run.failed) == ("unreachable", ["node2"])


def test_verify_passes_over_a_node_that_is_off_only_if_it_is_stopped(fleet_of):
    fleet = fleet_of(2)
    assert fleet.run("deploy").status == fleet.run("stop", "-l", "node2").status == 0
    off = {"ansible_connection": "ssh", "ansible_host": "127.0.0.1", "ansible_port": fleet.hosts["node2"].port}
    fleet.hosts["node2"].variables = off
    run = fleet.run("verify")
    assert (run.status, run.results) == (0, {"node1": "verified", "node2": "skipped"}), run.output
    fleet.hosts["node1"].variables, fleet.hosts["node2"].variables = off, {}
    assert fleet.run("verify").results == {"node1": "unreachable", "node2": "skipped"}


@pytest.mark.parametrize(
    "end",
    [
        lambda fleet: fleet.play("start", ["node2"]),
        lambda fleet: fleet.deploy(1, limit=["node2"], vllm_start_stopped=True),
        lambda fleet: fleet.play("remove", ["node2"]),
    ],
)
def test_once_its_stop_has_ended_it_may_not_be_off_although_a_node_has_missed_that(stopped, end):
    stopped.unreachable = {"node1"}
    assert not end(stopped).failed
    stopped.unreachable = {"node2"}
    assert stopped.deploy(2).results == {"node1": "held", "node2": "unreachable", "node3": "held"}


def test_a_node_that_has_missed_a_stop_is_told_by_the_next_deploy_and_only_once(trio):
    trio.unreachable = {"node1"}
    assert not trio.play("stop", ["node2"]).failed
    trio.unreachable = set()
    trio.deploy(1), trio.events.clear(), trio.deploy(1)
    assert trio.events == [(host, "stage") for host in ALL]
    trio.unreachable = {"node2"}
    assert trio.deploy(2, limit=["node1", "node2"]).results == {"node1": "deployed", "node2": "skipped"}


def test_it_gets_no_model_until_it_is_deployed(stopped):
    source = {"vllm_model": None, "vllm_model_source": {"controller": str(stopped.hosts["node1"].model)}}
    assert list(stopped.deploy(2, **source).results.values()) == ["deployed", "skipped", "deployed"]
    assert [what for host, what in stopped.events if host == "node2"] == ["standing"]
    stopped.unreachable.add("node2")
    assert stopped.deploy(2, **source).results["node2"] == "skipped"
    stopped.unreachable.clear()
    assert stopped.deploy(2, vllm_start_stopped=True, **source).results["node2"] == "deployed"


def test_a_deploy_does_not_even_probe_it(stopped, monkeypatch):
    monkeypatch.setattr(node, "observe", lambda *arguments: pytest.fail("probed"))
    assert stopped.deploy(2, limit=["node2"]).results == {"node2": "skipped"}
    assert stopped.events == [("node2", "stage")]


def test_a_deploy_that_was_staged_before_the_stop_does_not_start_it(trio):
    trio.once("after", "node2", "rehearse", lambda: trio.play("stop", ["node2"]))
    assert trio.deploy(2, limit=["node2"]).results == {"node2": "failed"}
    assert trio.versions()[1] is None


def test_start_brings_it_back_verified_and_leaves_the_others_alone(stopped):
    run = stopped.play("start", **stopped.hooks)
    assert list(run.results.values()) == ["unchanged", "started", "unchanged"]
    assert (stopped.starts, stopped.out) == ([("node2", "1")], set())
    assert (
        "moved on" not in run.summary("node2") and "stop" not in stopped.play("status").data["nodes"]["node2"]["status"]
    )
    assert stopped.deploy(2).results["node2"] == "deployed"


@pytest.mark.parametrize("limit", [None, ["node2"]])
def test_start_says_that_the_fleet_has_moved_on(stopped, limit):
    stopped.deploy(2, vllm_label="two")
    run = stopped.play("start", limit)
    assert "moved on: node1 serves the deploy two, and this node one" in run.summary("node2")
    assert (run.failed, stopped.versions()) == ([], ["2", "1", "2"])


def test_and_that_it_has_rolled_back(trio):
    trio.deploy(2, vllm_label="two"), trio.play("stop", ["node2"]), trio.play("rollback")
    assert "node1 serves the deploy one, and this node two" in trio.play("start", ["node2"]).summary("node2")


def test_a_server_that_answers_wrongly_after_the_stop_stays_down(stopped):
    answer = stopped.answer
    stopped.answer = lambda port, request: {**answer(port, request), "text": "!!!"}
    run = stopped.play("start", **stopped.hooks)
    assert run.results["node2"] == "failed" and "It stays stopped by operator" in run.summary("node2")
    assert ("node2" in stopped.servers, stopped.out, stopped.play("status").failed) == (False, {"node2"}, [])
    del stopped.answer
    assert stopped.play("start", **stopped.hooks).results["node2"] == "started"


def test_a_server_that_has_become_far_slower_stays_down_and_a_restart_lowers_no_mark(stopped):
    answer, speeds = stopped.answer, stopped.slot("node1").service.speeds
    stopped.answer = lambda port, request: {**answer(port, request), "times": [10, 20], "seconds": 20}
    assert "times as slow" in stopped.play("start").summary("node2") and "node2" not in stopped.servers
    assert not stopped.play("restart").failed and stopped.slot("node1").service.speeds == speeds
    assert stopped.play("start", vllm_max_slowdown=100).results["node2"] == "started"


def test_a_server_that_had_died_starts_with_todays_secrets_and_says_that_it_is_behind(trio):
    trio.servers.pop("node2")
    trio.deploy(2, limit=["node1", "node3"], vllm_label="two")
    run = trio.play("start", ["node2"], vllm_secret_env={"TOKEN": "today's"})
    assert "moved on: node1 serves the deploy two" in run.summary("node2")
    assert trio.servers["node2"].secrets == {"TOKEN": "today's"}


def test_a_deploy_may_be_told_to_start_it_and_a_bad_one_leaves_it_stopped(stopped):
    run = stopped.deploy(2, "nonsense", limit=["node2"], vllm_start_stopped=True)
    assert (run.results, "node2" in stopped.servers) == ({"node2": "failed"}, False)
    assert stopped.play("start").results["node2"] == "started" and stopped.versions() == ["1"] * 3
    stopped.play("stop", ["node2"])
    assert stopped.deploy(3, vllm_start_stopped=True, **stopped.hooks).results["node2"] == "deployed"
    assert (stopped.versions(), stopped.out) == (["3"] * 3, set())


@pytest.mark.parametrize(("again", "version"), [("start", "1"), ("stop", None)])
def test_a_start_that_was_cut_short_is_seen_and_can_be_finished_either_way(stopped, again, version):
    stopped.once("after", "node2", "switch", stopped.die)
    with pytest.raises(Killed):
        stopped.play("start", **stopped.hooks)
    assert "has not finished" in stopped.play("status").summary("node2")
    assert not stopped.play(again, ["node2"], **stopped.hooks).failed
    assert (stopped.versions()[1], stopped.play("status").failed, len(stopped.starts)) == (version, [], 1)


@pytest.mark.parametrize("minimum", [2, "60%"])
def test_the_minimum_counts_the_servers_that_the_limit_leaves_out(trio, minimum):
    assert trio.play("stop", ["node2", "node3"], vllm_min_available=minimum).failed == ["node2", "node3"]
    assert trio.play("restart", ["node1"], vllm_min_available=minimum).results == {"node1": "restarted"}
    assert trio.play("stop", ["node1"], vllm_min_available=minimum).results == {"node1": "stopped"}
    for playbook in ("stop", "restart"):
        run = trio.play(playbook, ["node2"], vllm_min_available=minimum)
        assert "would leave 1 of these nodes serving" in run.summary("node2")
    assert trio.versions() == [None, "1", "1"]


def test_a_server_that_cannot_be_reached_or_has_another_model_does_not_count(trio):
    trio.unreachable.add("node3")
    assert trio.play("stop", ["node1"], vllm_min_available=2).failed == ["node1"]
    trio.unreachable.clear()
    (trio.hosts["node3"].model / "pytorch_model.bin").write_text("other weights")
    assert not trio.deploy(1, limit=["node3"]).failed
    assert trio.play("stop", ["node1"], vllm_min_available=2).failed == ["node1"]


def test_the_minimum_holds_for_each_model(trio):
    (trio.hosts["node3"].model / "pytorch_model.bin").write_text("other weights")
    trio.deploy(1, limit=["node3"]), trio.starts.clear()
    assert trio.play("stop", ["node1", "node3"], vllm_min_available=1).failed == ["node1", "node3"]
    assert trio.play("restart", vllm_min_available=1).failed == ["node3"] and ("node3", "1") not in trio.starts
    assert trio.play("stop", ["node1"], vllm_min_available="50%").results == {"node1": "stopped"}


def test_a_hook_that_fails_keeps_the_server_in_service(trio):
    trio.failing_hooks = [("node1", "out")]
    assert trio.play("stop", ["node1"], **trio.hooks).results == {"node1": "failed"}
    assert (trio.versions(), trio.out, trio.starts, trio.slot("node1").service.stop) == (["1"] * 3, set(), [], None)


@pytest.mark.parametrize("playbook", ["stop", "restart"])
def test_check_mode_changes_nothing(trio, playbook):
    before = {file: file.read_bytes() for file in trio.folder.glob("*/state/*.json*")}
    assert set(trio.play(playbook, check_mode=True).results.values()) == {"would change"}
    assert (trio.starts, {file: file.read_bytes() for file in trio.folder.glob("*/state/*.json*")}) == ([], before)


def test_a_restart_rolls_and_changes_neither_secrets_nor_what_a_rollback_undoes(trio):
    trio.deploy(2, vllm_secret_env={"TOKEN": "kept"})
    fewest = []
    trio.starts.clear()
    trio.after = lambda host, what: fewest.append(3 - len(trio.out))
    assert set(trio.play("restart", **trio.hooks).results.values()) == {"restarted"}
    assert (trio.starts, min(fewest), trio.out) == ([(name, "2") for name in ALL], 2, set())
    assert [server.secrets for server in trio.servers.values()] == [{"TOKEN": "kept"}] * 3
    assert not trio.play("rollback").failed and trio.versions() == ["1"] * 3


def test_a_restart_does_not_take_an_unfinished_deploy_for_what_runs(trio):
    trio.once("after", "node1", "switch", trio.die)
    with pytest.raises(Killed):
        trio.deploy(2)
    assert "An earlier run has not finished" in trio.play("restart").summary("node1")


def test_a_stopped_server_keeps_its_key_and_can_be_removed(stopped):
    secrets = stopped.hosts["node2"].state / "secrets.json"
    secrets.unlink()
    secrets.write_text('{"VLLM_API_KEY": "k"}')
    assert "The server has a key" in stopped.play("start").summary("node2")
    assert stopped.play("remove").results["node2"] == "removed" and not stopped.hosts["node2"].state.exists()


def test_a_stop_drains_says_how_far_it_is_and_the_launcher_keeps_it(single, monkeypatch):
    monkeypatch.setattr(visit, "DRAIN_NEWS", 0.5)
    answers, slow = [], {"prompt": "France", "max_tokens": 1, "seconds_per_token": 6}
    asking = threading.Thread(target=lambda: answers.append(single.node.http("/v1/completions", slow)))
    asking.start()
    run = single.play("stop")
    asking.join()
    assert "Paris" in answers[0] and not single.node.listens()
    assert any("draining" in line and "1 request still running" in line for line in run.lines)
    assert "was stopped by" in single.node.launcher("start").stderr
    assert "was stopped by" in single.node.launcher("serve").stderr
    assert single.play("start").results == {"node1": "started"} and single.node.listens()


def test_a_replica_stops_and_starts_as_one(fleet_of):
    pair = fleet_of(2, PlayedFleet)
    join(pair, "a", *BOTH)
    pair.deploy(1)
    assert "which this run leaves out" in pair.play("stop", ["node2"]).summary("node2")
    assert pair.play("stop", **pair.hooks).results == both("stopped")
    assert not any((host.state / "process.json").exists() for host in pair.hosts.values())
    assert pair.deploy(2).results == both("skipped") and not pair.play("status").failed
    assert "which this run leaves out" in pair.play("start", ["node1"]).summary("node1")
    assert pair.play("start", **pair.hooks).results == both("started") and is_whole(pair)
    assert pair.play("restart", **pair.hooks).results == both("restarted") and is_whole(pair)
    assert {host for host, __ in hooks(pair)} == {"node1"}


def test_a_stop_and_a_start_that_are_killed_at_any_write_are_finished_by_the_next(fleet_of):
    fleet = fleet_of(1, SimulatedFleet)
    fleet.deploy(1)
    for after in itertools.count():
        were_killed = []
        for playbook, version, out in (("stop", None, {"node1"}), ("start", "1", set())):
            were_killed.append(fleet.killed(after, fleet.play, playbook, **fleet.hooks))
            assert not fleet.play(playbook, **fleet.hooks).failed, (playbook, after)
            assert (fleet.versions(), fleet.out, fleet.play("status").failed) == ([version], out, []), (playbook, after)
        if not any(were_killed):
            break
    assert after > 10


def test_a_start_finds_numbers_that_have_changed_under_the_same_release(fleet):
    """A secret is no part of a release, so here one stands for the driver."""
    fleet.deploy(1, "thinks"), fleet.play("stop")
    run = fleet.play("start", vllm_secret_env={"FAKE_FAULTS": "drift=0.2"})
    assert "The probe 'fixed prompts' failed" in run.summary("node1") and not fleet.node.listens(), run.report
    assert fleet.play("start").results == {"node1": "started"}
