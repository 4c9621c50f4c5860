"""One server over several nodes, on the stand-in. molecule/current has real vLLM under systemd."""

import os
import signal
from contextlib import suppress

import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import runs

from tests.support.fleet import free_port, release_pack, wait_for
from tests.support.pack_files import write_files
from tests.support.played_fleet import PlayedFleet
from tests.support.player import run_module
from tools import environments

pytestmark = pytest.mark.slow
BOTH = ("node1", "node2")


def join(fleet, name, *members):
    port = free_port()
    for member in members:
        host = fleet.hosts[member]
        write_files(host.site, {"vllm/engine/arg_utils.py": 'FLAGS = ["--nnodes"]\n'})
        host.variables |= {"vllm_replica": name, "vllm_replica_port": port, "vllm_address": "127.0.0.1"}
        host.variables["vllm_args"] = {"pipeline_parallel_size": len(members), "dtype": "float32"}


@pytest.fixture
def fresh(fleet_of):
    fleet = fleet_of(2, PlayedFleet)
    fleet.head, fleet.rank = fleet.hosts.values()
    join(fleet, "a", *BOTH)
    return fleet


@pytest.fixture
def pair(fresh):
    run = fresh.deploy(1, "thinks", **fresh.hooks)
    assert run.results == both("deployed"), run.report
    fresh.events.clear()
    return fresh


@pytest.fixture
def earlier_runs_are_dead(monkeypatch):
    """All runs here are one process."""
    monkeypatch.setattr(runs, "is_alive", lambda run: False)


def both(result):
    return dict.fromkeys(BOTH, result)


def pids(fleet):
    return [host.launcher("status").stdout.split()[-1] for host in fleet.hosts.values()]


def versions(fleet):
    return [fleet.version_on_disk(name) for name in fleet.hosts]


def hooks(fleet):
    return [event for event in fleet.events if event[1] in ("out", "in")]


def has_logged(host, text):
    """Each start begins a new file."""
    with suppress(FileNotFoundError):
        return text in (host.state / "logs/server.log").read_text()
    return False


def is_whole(fleet):
    nodes = [node["status"] for node in fleet.play("status").data["nodes"].values()]
    answer = fleet.hosts["node1"].http("/v1/completions", {"prompt": "France"})
    in_service = all((node["phase"], node["health"]) == ("in service", "answers") for node in nodes)
    return in_service and "Paris" in answer and not fleet.out


def test_a_life_of_deploy_upgrade_rollback_and_removal(pair):
    started = pair.head.debug()
    argv = " ".join(started["argv"])
    assert "--nnodes 2 --node-rank 0" in argv and "--master-addr 127.0.0.1" in argv and "--headless" not in argv
    assert started["env"]["GLOO_SOCKET_IFNAME"] == "lo" and not pair.rank.listens()
    assert pair.deploy(1, "thinks").results == both("unchanged")
    assert pair.events == [("node1", "stage"), ("node2", "stage")]
    assert "answers, rank 1 of a" in "\n".join(pair.play("status").report)

    seen = []
    pair.once("before", "node2", "switch", lambda: seen.append((pair.head.listens(), set(pair.out))))
    assert pair.deploy(2, "thinks", **pair.hooks).results == both("deployed")
    assert seen == [(False, {"node1"})] and hooks(pair) == [("node1", "out"), ("node1", "in")]

    assert pair.play("rollback").results == both("restored") and versions(pair) == ["1", "1"] and is_whole(pair)
    assert pair.play("remove", **pair.hooks).results == both("removed")
    assert not (pair.head.state.exists() or pair.rank.state.exists() or pair.head.listens())


@pytest.mark.parametrize(
    ("fault", "by_head", "by_rank"),
    [
        ("crash", "node2, rank 1 of its replica, has gone", "its process has ended"),
        ("drift=0.2", "The probe 'fixed prompts' failed", "failed on node1"),
        ("foreign_worker", "failed on node2", "and should run"),
        ("log_text", "failed on node2", "forbidden text"),
    ],
)
def test_a_bad_release_on_one_rank_reverts_both(pair, fault, by_head, by_rank):
    before = [host.service()["release"] for host in pair.hosts.values()]
    pair.rank.env |= {"FAKE_FAULTS": fault, "FAKE_FOREIGN_SITE": str(pair.head.site), "FAKE_LOG": "CUDA out of memory"}
    run = pair.deploy(1, "thinks", **pair.hooks)
    assert run.results == both("rolled back"), run.report
    assert by_head in run.summary("node1") and by_rank in run.summary("node2"), run.report
    assert run.data["nodes"]["node1"]["differences"] == ["a change on node2"]
    assert [host.service()["release"] for host in pair.hosts.values()] == before
    assert hooks(pair) == [("node1", "out"), ("node1", "in")] and is_whole(pair)


def test_a_run_that_would_split_it_stops_nothing(pair):
    before = pids(pair)
    for playbook, host, other in (("deploy", *BOTH), ("rollback", *BOTH), ("remove", *reversed(BOTH))):
        run = pair.play(playbook, limit=[host], vllm_packs=[pair.pack(2)])
        assert run.results == {host: "failed"}
        assert playbook == "rollback" or f"one server with {other}, which this run leaves out" in run.summary(host)
    assert "which this run leaves out" in pair.deploy(2, limit=["node2"], vllm_replica="", vllm_args={}).summary(
        "node2"
    )
    run = pair.play("compare", limit=["node1"], vllm_packs=[], vllm_variants={"x": {}})
    assert "a rank of a replica" in run.summary("node1")
    assert pids(pair) == before


@pytest.mark.parametrize("lost", [0, 1])
def test_it_forms_again_when_a_lost_rank_returns(pair, lost):
    gone, left = list(pair.hosts.values())[:: 1 if lost == 0 else -1]
    before = pids(pair)
    os.kill(int(before[lost]), signal.SIGKILL)
    wait_for(lambda: pids(pair)[1 - lost] not in (before[1 - lost], "stopped"))
    wait_for(lambda: has_logged(left, "launcher: waiting for"))
    assert not pair.head.listens()
    gone.launcher("start")
    wait_for(pair.head.listens)
    assert is_whole(pair)


def test_a_rank_that_is_down_restarts_the_replica_and_a_check_says_so(pair):
    pair.rank.stop()
    assert pair.deploy(1, "thinks", check_mode=True).results == both("would change")
    run = pair.deploy(1, "thinks", **pair.hooks)
    assert run.results == both("deployed") and "its replica restarts" in run.summary("node1") and is_whole(pair)
    assert len(pair.head.service()["history"]) == len(pair.rank.service()["history"]) == 2


@pytest.mark.parametrize("recovery", ["deploy", "rollback"])
def test_after_a_run_that_died_between_the_ranks_no_mixed_replica_forms(pair, recovery, earlier_runs_are_dead):
    def die():
        raise KeyboardInterrupt

    pair.once("after", "node2", "switch", die)
    with pytest.raises(KeyboardInterrupt):
        pair.deploy(2, "thinks", **pair.hooks)
    pair.head.launcher("start")
    wait_for(lambda: has_logged(pair.head, "node2 has another release"))
    assert versions(pair) == ["1", "2"] and not pair.head.listens()

    run = pair.play(recovery, vllm_packs=[pair.pack(2, "thinks")], **pair.hooks)
    assert not run.failed, run.report
    assert versions(pair) == [{"deploy": "2", "rollback": "1"}[recovery]] * 2 and is_whole(pair)


def test_no_rank_accepts_a_release_before_all_are_verified(fleet_of):
    fleet = fleet_of(3, PlayedFleet)
    join(fleet, "a", *fleet.hosts)
    assert not fleet.deploy(1).failed
    assert [what for __, what in fleet.events if what in ("examine", "accept")][-4:] == ["examine", *["accept"] * 3]


@pytest.mark.parametrize(("word", "version"), [("out", "1"), ("in", "2")])
def test_a_failed_hook_restarts_nothing_more(pair, word, version):
    before = pids(pair)
    pair.failing_hooks.append(("node1", word))
    run = pair.deploy(2, "thinks", **pair.hooks)
    assert run.results == both("failed"), run.report
    assert versions(pair) == [version] * 2 and (pids(pair) == before) == (word == "out") and is_whole(pair)


def test_a_rank_that_refuses_after_the_head_has_stopped_brings_the_old_replica_back(pair):
    pair.once("before", "node2", "switch", (pair.rank.state / "staged.json").unlink)
    run = pair.deploy(2, "thinks", **pair.hooks)
    assert run.results == both("rolled back"), run.report
    assert versions(pair) == ["1", "1"] and is_whole(pair)


@pytest.mark.parametrize(("when", "result"), [("leave", "failed"), ("switch", "broken")])
def test_a_rank_that_cannot_be_reached(pair, when, result, earlier_runs_are_dead):
    pair.once("before", "node2", when, lambda: pair.unreachable.add("node2"))
    run = pair.deploy(2, "thinks", **pair.hooks)
    assert run.results == {"node1": result, "node2": "unreachable"}, run.report
    assert (pair.head.listens(), pair.out) == ((True, set()) if when == "leave" else (False, {"node1"}))
    pair.unreachable.clear()
    run = pair.deploy(2, "thinks", **pair.hooks)
    assert run.results == both("deployed") and is_whole(pair), run.report


def test_a_failed_first_deploy_leaves_no_rank_running(fresh):
    fresh.head.env["FAKE_FAULTS"] = "nonsense"
    assert fresh.deploy(1).results == both("stopped")
    assert versions(fresh) == [None, None] and not any(
        (host.state / "process.json").exists() for host in (fresh.head, fresh.rank)
    )


def test_two_servers_become_one_and_a_rollback_parts_them(fresh):
    assert fresh.deploy(1, vllm_replica=None, vllm_args={}, **fresh.hooks).results == both("deployed")
    run = fresh.deploy(2, **fresh.hooks)
    assert run.results == both("deployed") and "vllm_replica unset -> a (node1 node2)" in run.summary("node2")
    assert (fresh.versions(), fresh.out) == (["2", None], {"node2"})
    assert fresh.play("rollback", **fresh.hooks).results == both("restored")
    assert (fresh.versions(), fresh.out) == (["1", "1"], set())


def test_a_head_that_refuses_keeps_the_replica_running_and_its_edit(pair):
    before, file = pids(pair), pair.head.site / "vllm/__init__.py"
    pair.once("before", "node1", "leave", lambda: file.write_text(file.read_text() + "# a hotfix\n"))
    run = pair.deploy(2, "thinks", **pair.hooks)
    assert run.results == both("failed") and "nothing was stopped" in run.summary("node1"), run.report
    assert (pids(pair), "a hotfix" in file.read_text(), pair.out) == (before, True, set())


def test_a_failed_release_on_a_new_host_returns_to_the_host_that_it_replaces(fleet_of):
    fleet = fleet_of(3, PlayedFleet)
    join(fleet, "a", *fleet.hosts)
    everyone, options = fleet.hosts, {"vllm_args": {"pipeline_parallel_size": 2}, **fleet.hooks}
    try:
        fleet.hosts = {name: everyone[name] for name in BOTH}
        assert fleet.deploy(1, **options).results == both("deployed")
        fleet.hosts = {name: everyone[name] for name in ("node1", "node3")}
        run = fleet.deploy(2, "nonsense", **options)
    finally:
        fleet.hosts = everyone
    assert run.results == {"node1": "rolled back", "node3": "stopped"}, run.report
    assert (fleet.versions(), fleet.out) == (["1", None, None], set())


def test_the_router_follows_the_head_that_runs(pair, monkeypatch):
    moves = []

    def on_node(host, module, args, check_mode):
        if not module.endswith("router") or args["step"] == "locate":
            return run_module(module, args, check_mode)
        moves.append((args["step"], args["call"]["name"]))
        return {"changed": True, "msg": ""}

    monkeypatch.setattr(pair, "on_node", on_node)
    pair.hosts = dict(reversed(pair.hosts.items()))
    routed = {"vllm_router_host": "node1", "vllm_replica_port": free_port()}
    assert pair.deploy(1, "thinks", **routed).results == both("deployed")
    assert pair.play("rollback", **routed).results == both("restored")
    out = [("take_out", "node2"), ("take_out", "node1")]
    assert moves == [*out, ("put_back", "node2"), *out, ("put_back", "node1")]


def test_removing_a_replica_that_is_down_runs_no_hook_for_a_rank(pair):
    pair.head.stop()
    wait_for(lambda: has_logged(pair.rank, "launcher: waiting for"))
    assert pair.play("remove", **pair.hooks).results == both("removed") and hooks(pair) == [("node1", "out")]


def test_a_rollout_counts_replicas_and_undoes_them_whole(fleet_of):
    fleet = fleet_of(5, PlayedFleet)
    join(fleet, 0, "node1", "node3")
    join(fleet, 1, "node2", "node4")
    assert not fleet.deploy(1).failed
    assert "vllm_min_available is 3" in fleet.deploy(2, vllm_min_available=3).summary("node3")

    fleet.hosts["node4"].env["FAKE_FAULTS"] = "crash"
    run = fleet.deploy(2, vllm_on_failure="undo", vllm_min_available=2, **fleet.hooks)
    assert run.results == {**dict.fromkeys(fleet.hosts, "rolled back"), "node5": "held"}, run.report
    assert "1 node failed" in run.summary("node5")
    assert versions(fleet) == ["1"] * 5 and is_whole(fleet)

    run = fleet.deploy(2, vllm_failure_budget=1)
    assert run.failed == ["node2", "node4"] and versions(fleet) == ["2", "1", "2", "1", "2"]


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        (
            {"vllm_args": {"pipeline_parallel_size": 2, "node_rank": 1}},
            "vllm_replica sets node-rank from the inventory",
        ),
        ({"vllm_args": {"pp": 2, "distributed_executor_backend": "ray"}}, "take Ray out"),
        ({"vllm_args": {"tensor_parallel_size": 3}}, "3 workers cannot be shared evenly among 2 nodes"),
        ({"vllm_address": "192.0.2.1"}, "192.0.2.1 is no address of this node. Set vllm_address"),
        ({"vllm_address": "localhost"}, "localhost stands for the loopback address"),
        ({"vllm_replica": True}, "vllm_replica is true. Give a text"),
        ({"vllm_replica_port": "many"}, 'vllm_replica_port is "many"'),
        ({"vllm_replica_port": 65535}, "vllm_replica_port is 65535"),
        ({"vllm_service_manager": "baked"}, "A baked server cannot be a rank"),
    ],
)
def test_what_cannot_work_is_refused(fresh, variables, said):
    run = fresh.deploy(1, **variables)
    assert run.results == both("failed") and said in run.summary("node2"), run.report


def test_an_old_vllm_or_a_taken_port_on_one_rank_holds_both(fresh):
    fresh.head.variables["vllm_port"] = fresh.head.variables["vllm_replica_port"] + 1
    assert "failed on node1: vllm_port is" in fresh.deploy(1).summary("node2")
    del fresh.head.variables["vllm_port"]
    (fresh.rank.site / "vllm/engine/arg_utils.py").unlink()
    assert "failed on node2: This vLLM spans nodes only through Ray" in fresh.deploy(1).summary("node1")
    assert versions(fresh) == [None, None]


@pytest.mark.parametrize("core", [None, pytest.param("core-oldest", marks=pytest.mark.long)])
def test_under_ansible_itself_with_fewer_forks_than_ranks(fleet_of, tmp_path, core):
    fleet = fleet_of(4)
    if core:
        fleet.programs = environments.programs(core)
    join(fleet, "a", "node1", "node2", "node4")
    targets = tmp_path / "targets.json"
    good = {"vllm_packs": [release_pack(tmp_path / "good")], "vllm_prometheus_file": str(targets)}
    run = fleet.run("deploy", "--forks=2", vllm_batch_size=2, **good)
    assert set(run.results.values()) == {"deployed"}, run.output
    assert [name in targets.read_text() for name in ('"node1"', '"node2"', '"node3"')] == [True, False, True]

    fleet.hosts["node4"].env["FAKE_FAULTS"] = "crash"
    run = fleet.run("deploy", **good)
    assert run.results == {**dict.fromkeys(fleet.hosts, "rolled back"), "node3": "unchanged"}, run.output
    assert "it runs as rank 2" in fleet.run("verify").data["nodes"]["node4"]["summary"]
    assert "which this run leaves out" in fleet.run("deploy", "-l", "node1,node2", **good).output
