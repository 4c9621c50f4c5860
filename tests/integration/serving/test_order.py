"""Which nodes move, in what order, and when a rollout stops."""

from dataclasses import replace

import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import moving

from tests.support.simulated_fleet import Killed, SimulatedFleet

ALL = ["node1", "node2", "node3"]


def started(fleet, version):
    return [name for name, started_version in fleet.starts if started_version == str(version)]


def kill(fleet, name):
    return lambda: fleet.servers.pop(name)


def test_a_deploy_with_nothing_to_do_is_one_call_and_a_change_is_five(trio):
    assert set(trio.deploy(1).results.values()) == {"unchanged"}
    assert trio.events == [(name, "stage") for name in ALL]
    trio.events.clear()
    trio.deploy(2, limit=["node1"])
    assert [what for _, what in trio.events] == ["stage", "stage", "rehearse", "switch", "settle"]


def test_a_node_that_dies_after_its_turn_halts_the_rollout_and_reverts(trio):
    trio.once("after", "node2", "switch", kill(trio, "node1"))
    run = trio.deploy(2, **trio.hooks)
    assert run.results == {"node1": "rolled back", "node2": "deployed", "node3": "held"}
    assert "has ended since it was verified" in run.summary("node1")
    assert (trio.versions(), trio.out, run.failed) == (["1", "2", "1"], set(), ["node1"])
    assert [deploy.label for deploy in trio.slot("node1").service.history] == ["as-found", "one"]


def test_a_node_that_restarts_during_the_last_batch_is_not_taken_for_well(trio):
    def restart():
        server = trio.servers["node1"]
        server.process = server.process._replace(start=1)

    trio.once("after", "node3", "switch", restart)
    run = trio.deploy(2, vllm_failure_budget=1)
    assert run.results == {"node1": "rolled back", "node2": "deployed", "node3": "deployed"}
    assert "has restarted" in run.summary("node1")
    assert trio.versions() == ["1", "2", "2"]


def test_only_a_canary_soaks_and_one_that_dies_meanwhile_goes_no_further(trio, monkeypatch):
    monkeypatch.setattr(moving, "SIGN_OF_LIFE", 0.01)
    trio.deploy(2, vllm_soak_seconds=0.035, vllm_batch_size=2)
    assert [trio.events.count((name, "settle")) for name in ALL] == [4 + 1, 1, 1]

    trio.once("after", "node1", "settle", kill(trio, "node1"))
    assert trio.deploy(3, vllm_soak_seconds=0.035).results == {"node1": "rolled back", "node2": "held", "node3": "held"}
    assert started(trio, 3) == ["node1"]


def test_nodes_that_are_down_go_first(trio):
    del trio.servers["node2"], trio.servers["node3"]
    healthy = trio.servers["node1"]
    assert trio.deploy(2, "nonsense").results == {"node1": "held", "node2": "rolled back", "node3": "held"}
    assert trio.servers["node1"] is healthy
    trio.deploy(3)
    assert started(trio, 3) == ["node3", "node1", "node2"]


@pytest.mark.parametrize("differing", ["vllm_packs", "vllm_args", "vllm_env"])
def test_each_configuration_has_its_own_canary(trio, differing):
    for name, host in trio.hosts.items():
        host.variables["vllm_packs"] = [trio.pack(2)]
        other = {"vllm_packs": [trio.pack(2, "slow")], "vllm_args": {"device": "x"}, "vllm_env": {**host.env, "A": "1"}}
        host.variables.update({differing: other[differing]} if name != "node1" else {})
    run = trio.play("deploy", vllm_batch_size=2)
    assert [line[1:6] for line in run.lines if "as a canary" in line] == ["node1", "node2"]


def test_a_bad_pack_on_some_nodes_meets_only_one_of_them(trio):
    for name, host in trio.hosts.items():
        host.variables["vllm_packs"] = [trio.pack(2) if name == "node1" else trio.pack(3, "nonsense")]
    assert trio.play("deploy", vllm_batch_size=2).results == {
        "node1": "deployed",
        "node2": "rolled back",
        "node3": "held",
    }
    assert started(trio, 3) == ["node2"]


def test_failures_add_up_across_batches(fleet_of):
    fleet = fleet_of(5, SimulatedFleet)
    fleet.failing_hooks = [("node2", "out"), ("node4", "out")]
    run = fleet.deploy(1, vllm_failure_budget="30%", **fleet.hooks)
    assert list(run.results.values()) == ["deployed", "failed", "deployed", "failed", "held"]
    assert "2 nodes failed, and vllm_failure_budget allows 1" in run.summary("node5")


def test_batches_shrink_to_keep_enough_nodes_serving(trio):
    fewest = []
    trio.after = lambda host, what: fewest.append(3 - len(trio.out))
    assert not trio.deploy(2, vllm_batch_size=3, vllm_min_available="50%", **trio.hooks).failed
    assert min(fewest) == 2


@pytest.mark.parametrize("check_mode", [False, True])
def test_a_step_below_the_minimum_is_refused_before_anything_is_rehearsed(trio, check_mode):
    run = trio.deploy(2, vllm_min_available=3, vllm_failure_budget=3, check_mode=check_mode)
    assert "would leave 2 of these nodes serving, and vllm_min_available is 3" in run.summary("node1")
    assert ({what for _, what in trio.events} - {"note"}, run.failed) == ({"stage"}, ["node1"])


def test_a_node_that_dies_while_it_waits_counts_for_the_minimum(trio):
    trio.once("after", "node1", "switch", kill(trio, "node3"))
    assert not trio.deploy(2, vllm_min_available=2).failed
    assert started(trio, 2) == ["node1", "node3", "node2"]


def test_undo_takes_a_failed_deploy_back_everywhere_with_its_secrets(trio):
    trio.deploy(2, limit=["node1"], vllm_secret_env={})
    trio.hosts["node3"].variables["vllm_secret_env"] = {"FAKE_FAULTS": "crash"}
    trio.hosts["node2"].variables["vllm_secret_env"] = {"TOKEN": "new-token"}
    run = trio.deploy(2, vllm_on_failure="undo", **trio.hooks)
    assert (set(run.results.values()), run.failed) == ({"rolled back"}, ["node3"])
    assert (trio.versions(), trio.out) == (["1"] * 3, set())
    assert [server.secrets for server in trio.servers.values()] == [{}] * 3
    assert all(trio.slot(name).latest.label == "one" for name in ALL)


def test_undo_of_a_first_deploy_leaves_no_server(fleet_of):
    fleet = fleet_of(2, SimulatedFleet)
    fleet.hosts["node2"].variables["vllm_secret_env"] = {"FAKE_FAULTS": "crash"}
    assert set(fleet.deploy(1, vllm_on_failure="undo").results.values()) == {"stopped"}
    assert (fleet.servers, fleet.version_on_disk("node1")) == ({}, None)


def test_old_secrets_are_gone_once_the_run_has_ended(trio):
    for token in ("s3cret-one", "s3cret-two"):
        run = trio.deploy(1, vllm_secret_env={"TOKEN": token})
    assert "(secret TOKEN changed)" in run.summary("node1")
    assert not any(b"s3cret-one" in file.read_bytes() for file in trio.folder.rglob("*.json"))


def test_an_after_hook_that_fails_once_leaves_the_new_release_and_the_report_says_so(trio):
    trio.failing_hooks = [("node1", "in")]
    run = trio.deploy(2, **trio.hooks)
    assert (run.results["node1"], trio.versions(), trio.out) == ("failed", ["2", "1", "1"], set())
    assert run.summary("node1").endswith(f"It serves release {trio.servers['node1'].release}.")
    assert run.data["nodes"]["node1"]["release"] == trio.servers["node1"].release


def test_a_node_that_no_hook_could_put_back_is_not_said_to_be_in_service(trio):
    trio.failing_hooks = [("node1", "in")] * 2
    assert "is not back in service" in trio.deploy(2, **trio.hooks).summary("node1")
    assert not trio.deploy(2, **trio.hooks).failed
    assert (trio.out, started(trio, 2)) == (set(), ALL)


def test_a_failing_hook_does_not_keep_a_dead_node_from_reverting(trio):
    def strike():
        del trio.servers["node1"]
        trio.failing_hooks = [("node1", "out")]

    trio.once("after", "node2", "switch", strike)
    assert trio.deploy(2, **trio.hooks).results["node1"] == "rolled back"
    assert trio.versions()[0] == "1"


@pytest.mark.parametrize("what", ["rehearse", "leave", "switch", "accept", "settle"])
def test_an_answer_that_is_lost_with_its_connection_costs_no_restart(trio, what):
    trio.once("after", "node1", what, trio.drop_connection)
    assert not trio.deploy(2, **trio.hooks).failed
    assert (started(trio, 2), trio.events.count(("node1", what)) > 1) == (ALL, True)


def test_a_node_that_stays_unreachable_is_reported_and_counts(trio):
    trio.once("after", "node1", "settle", lambda: trio.unreachable.add("node2"))
    run = trio.deploy(2)
    assert run.results == {"node1": "deployed", "node2": "unreachable", "node3": "held"}
    assert run.data["nodes"]["node2"]["release"] is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"vllm_failure_budget": -1}, "vllm_failure_budget is -1. Give a whole number"),
        ({"vllm_batch_size": 0}, "vllm_batch_size is 0."),
        ({"vllm_batch_size": 1.5}, "vllm_batch_size is 1.5."),
        ({"vllm_min_available": "most"}, 'vllm_min_available is "most"'),
        ({"vllm_soak_seconds": -5}, "vllm_soak_seconds is -5"),
        ({"vllm_secret_env": {"TOKEN=s3cret": ""}}, "Entry 1 of vllm_secret_env cannot be a variable"),
        ({"vllm_after_verify_tasks": "/no/such.yml"}, "which is no file on the controller"),
    ],
)
def test_a_bad_setting_is_refused_with_a_report_and_nothing_moves(trio, variables, expected):
    run = trio.deploy(2, **variables)
    assert (run.failed, trio.starts) == (ALL, [])
    assert expected in run.summary("node1") and "s3cret" not in str(run)


def test_the_summary_names_what_differs(trio):
    host = trio.hosts["node1"]
    (host.model / "config.json").write_text('{"tuned": true}')
    changes = {"vllm_args": {"max_model_len": 8}, "vllm_env": {**host.env, "OMP_NUM_THREADS": "4"}}
    run = trio.deploy(2, limit=["node1"], check_mode=True, vllm_stop_timeout=9, **changes)
    assert run.results == {"node1": "would change"}
    pack, model, *rest = run.data["nodes"]["node1"]["differences"]
    assert pack == "pack release changed" and model.endswith("node1/model has other files")
    assert rest == [
        "flag --max-model-len unset -> 8",
        "vllm_stop_timeout 2 -> 9",
        "variable OMP_NUM_THREADS added",
        "file vllm/__init__.py changed",
    ]
    assert "flag --max-model-len unset -> 8" in run.summary("node1")


def test_release_records_never_change(trio):
    folder, seen = trio.hosts["node1"].state / "releases", {}

    def compare(host, what):
        for file in folder.iterdir():
            now = file.stat().st_ino, file.read_bytes()
            assert seen.setdefault(file.name, now) == now

    trio.after = compare
    trio.deploy(2), trio.deploy(2, vllm_force_restart=True), trio.play("rollback"), trio.deploy(2)
    assert len(seen) == 3


def test_a_server_that_fails_its_checks_where_it_stands_is_not_put_back(trio):
    trio.failing_hooks = [("node1", "in")] * 2
    trio.deploy(2, **trio.hooks)
    trio.servers["node1"] = replace(trio.servers["node1"], faults=["nonsense"])
    assert trio.deploy(2, **trio.hooks).results["node1"] == "rolled back"
    assert (trio.versions()[0], trio.out) == ("1", set())


@pytest.mark.parametrize("ending", ["halt", "undo"])
def test_a_failed_restart_says_nothing_against_the_release(trio, ending):
    run = trio.deploy(1, vllm_secret_env={"FAKE_FAULTS": "crash"}, vllm_on_failure=ending)
    assert (run.results, trio.versions()) == ({"node1": "rolled back", "node2": "held", "node3": "held"}, ["1"] * 3)


def test_nor_does_one_in_a_run_that_takes_the_release_further(trio):
    trio.deploy(2, limit=["node1"])
    trio.hosts["node1"].variables["vllm_secret_env"] = {"FAKE_FAULTS": "crash"}
    assert trio.deploy(2).results["node1"] == "rolled back"
    assert trio.versions() == ["2", "1", "1"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_new_node_that_fails_undoes_nothing_on_the_others(trio, version):
    trio.play("remove", limit=["node3"])
    trio.deploy(version, limit=["node1", "node2"])
    trio.once("before", "node3", "settle", kill(trio, "node3"))
    run = trio.deploy(version, vllm_on_failure="undo")
    assert (list(run.results.values()), trio.versions()[:2]) == (
        ["unchanged", "unchanged", "stopped"],
        [str(version)] * 2,
    )


def test_undo_also_reaches_a_node_that_a_dead_run_left_half_way(trio):
    trio.once("after", "node3", "switch", trio.die)
    with pytest.raises(Killed):
        trio.deploy(2, vllm_batch_size=2, **trio.hooks)
    del trio.servers["node2"], trio.servers["node3"]
    trio.once("before", "node2", "settle", kill(trio, "node2"))
    assert set(trio.deploy(2, vllm_on_failure="undo", **trio.hooks).results.values()) == {"rolled back"}
    assert (trio.versions(), trio.out) == (["1"] * 3, set())


def test_a_state_folder_may_start_with_a_tilde(fleet_of, monkeypatch):
    fleet = fleet_of(1, SimulatedFleet)
    monkeypatch.setenv("HOME", str(fleet.hosts["node1"].folder))
    assert [
        fleet.deploy(1, vllm_state_dir="~/state").failed,
        fleet.play("status", vllm_state_dir="~/state").failed,
    ] == [[], []]


def test_undo_also_reaches_a_node_that_was_rolled_back_to_the_deploy(trio):
    trio.deploy(2, limit=["node3"]), trio.deploy(3, limit=["node3"]), trio.play("rollback")
    trio.once("before", "node1", "settle", kill(trio, "node1"))
    assert trio.deploy(2, vllm_on_failure="undo").results["node3"] == "rolled back"
    assert trio.versions() == ["1"] * 3


def test_undo_leaves_an_earlier_runs_first_deploy_on_a_node_whose_hook_fails(trio):
    trio.play("remove", ["node3"])
    trio.failing_hooks = [("node1", "out")]
    run = trio.deploy(1, vllm_secret_env={"TOKEN": "new one"}, vllm_on_failure="undo", **trio.hooks)
    assert (run.failed, trio.versions(), trio.out - {"node3"}) == (["node1"], ["1", "1", None], set())
