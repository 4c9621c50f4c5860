"""What the other playbooks make of a stopped node, and what a start makes of the time that it has missed."""

import pytest

from tests.support.player import Player

pytestmark = pytest.mark.slow


def test_a_rollback_undoes_no_older_deploy_in_place_of_one_that_only_a_stopped_node_has(trio):
    trio.deploy(2, vllm_label="two"), trio.deploy(3, limit=["node2"], vllm_label="three")
    trio.play("stop", ["node2"])
    run = trio.play("rollback")
    assert trio.versions() == ["2", None, "2"]
    assert run.failed and "three, is only on node2, which is stopped" in run.summary("node1")
    assert not trio.play("rollback", vllm_rollback_to="one").failed and trio.versions() == ["1", None, "1"]


def test_rollbacks_go_on_past_a_deploy_that_a_stopped_node_still_has(trio):
    trio.deploy(2), trio.deploy(3), trio.play("stop", ["node2"])
    for version in "21":
        assert not trio.play("rollback").failed and trio.versions() == [version, None, version]
    assert trio.play("rollback", ["node2"]).results == {"node2": "skipped"}


@pytest.mark.parametrize(("playbook", "result"), [("stop", "stopped"), ("restart", "restarted")])
def test_the_minimum_counts_the_other_batches_of_a_serial_play(trio, monkeypatch, playbook, result):
    play = Player.play

    def as_first_batch(player, name):
        player.variables["node1"].update(ansible_play_hosts_all=[*trio.hosts], ansible_play_hosts=[*trio.hosts])
        return play(player, name)

    monkeypatch.setattr(Player, "play", as_first_batch)
    assert trio.play(playbook, ["node1"], vllm_min_available=2).results == {"node1": result}


@pytest.mark.parametrize("limit", [None, ["node2"]])
def test_start_says_that_the_fleet_has_moved_to_another_model(trio, limit):
    trio.play("stop", ["node2"])
    other = trio.folder / "other"
    other.mkdir()
    for file in trio.hosts["node1"].model.iterdir():
        (other / file.name).write_bytes(file.read_bytes())
    (other / "pytorch_model.bin").write_text("other weights")
    assert not trio.deploy(1, vllm_model=str(other), vllm_label="two").failed
    assert "moved on: node1 serves the deploy two" in trio.play("start", limit).summary("node2")


def test_a_server_that_dies_soon_after_its_start_stays_stopped_and_out(trio):
    trio.play("stop", ["node2"], vllm_reason="driver", **trio.hooks)
    trio.once("after", "node2", "in", lambda: trio.servers.pop("node2"))
    run = trio.play("start", **trio.hooks)
    assert (run.results["node2"], trio.versions(), trio.out) == ("failed", ["1", None, "1"], {"node2"})
    assert "It stays stopped by" in run.summary("node2") and "(driver)" in run.summary("node2")
    assert not trio.play("status").failed
    assert trio.play("start", **trio.hooks).results["node2"] == "started" and not trio.out


def test_a_revert_brings_back_no_secret_from_before_the_stop(trio):
    trio.deploy(1, vllm_secret_env={"TOKEN": "leaked"}), trio.play("stop", ["node2"])
    trio.once("after", "node2", "in", lambda: trio.servers.pop("node2"))
    run = trio.deploy(2, limit=["node2"], vllm_secret_env={"TOKEN": "new"}, vllm_start_stopped=True, **trio.hooks)
    assert (run.results, trio.servers["node2"].secrets) == ({"node2": "rolled back"}, {"TOKEN": "new"})


def test_a_comparison_names_the_playbook_that_ends_a_stop(trio):
    trio.play("stop", ["node2"])
    run = trio.play(
        "compare", ["node2"], vllm_variants={"two": {"packs": [trio.pack(2)]}}, vllm_compare_dir=str(trio.folder)
    )
    assert "Run the start playbook first" in run.summary("node2")


def test_a_node_that_is_off_and_was_not_stopped_halts_a_deploy_which_says_how_to_go_on(trio):
    trio.unreachable.add("node2")
    run = trio.deploy(2)
    assert list(run.results.values()) == ["held", "unreachable", "held"]
    assert "leave it out with -l '!node2'" in run.summary("node2")


def test_a_load_that_the_release_cannot_take_is_refused_before_a_restart(trio):
    run = trio.play("restart", vllm_load={"prompt_tokens": 1}, **trio.hooks)
    assert "cannot be made" in run.summary("node1") and (trio.starts, trio.versions()) == ([], ["1"] * 3)


@pytest.mark.parametrize("playbook", ["stop", "restart", "remove"])
def test_a_rehearsal_stops_no_server(trio, playbook):
    run = trio.play(playbook, vllm_rehearse_only=True)
    assert (run.failed, trio.versions(), trio.starts) == ([], ["1"] * 3, [])
    assert set(run.results.values()) <= {"would change", "rehearsed"}
