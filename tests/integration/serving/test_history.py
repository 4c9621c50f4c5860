"""Who did what, when, to which nodes, and how it ended."""

import subprocess

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._records.calls import Event
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import events

from tests.support.simulated_fleet import Killed

pytestmark = pytest.mark.slow


def runs(fleet):
    return fleet.play("history").data["history"]


def endings(run):
    return run["verb"], {host: own["result"] for host, own in run["nodes"].items()}


def test_it_has_deploys_failures_reverts_stops_and_rollbacks_and_no_run_that_did_nothing(trio):
    trio.deploy(1), trio.play("status"), trio.deploy(2, check_mode=True), trio.deploy(2, vllm_rehearse_only=True)
    trio.deploy(2, "nonsense", vllm_label="bad")
    trio.play("deploy", ["node3"], vllm_packs=["/no/such/pack"])
    trio.play("stop", ["node2"], vllm_reason="driver")
    trio.deploy(3, vllm_label="three"), trio.play("rollback"), trio.play("start"), trio.play("restart", ["node1"])
    first, bad, refused, stop, three, *rest = found = runs(trio)
    assert list(map(endings, found)) == [
        ("deploy", dict.fromkeys(trio.hosts, "deployed")),
        ("deploy", {"node1": "rolled back"}),
        ("deploy", {"node3": "failed"}),
        ("stop", {"node2": "stopped"}),
        ("deploy", {"node1": "deployed", "node3": "deployed"}),
        ("rollback", {"node1": "restored", "node3": "restored"}),
        ("start", {"node2": "started"}),
        ("restart", {"node1": "restarted"}),
    ]
    assert [first["label"], bad["label"], stop["reason"], rest[0]["label"]] == ["one", "bad", "driver", "three"]
    assert "known_answer" in bad["nodes"]["node1"]["failure"] and "/no/such" in refused["nodes"]["node3"]["failure"]
    assert "pack release changed" in three["nodes"]["node1"]["changes"]
    assert len({run["who"] for run in found}) == len(found)
    (row,) = (line for line in trio.play("history").report if "  stop  " in line)
    assert row.split()[2:] == ["stop", *stop["who"].split(), "-", "node2", "stopped", "driver"]


def test_it_has_a_deploy_that_fails_on_its_models_source(trio, tmp_path):
    trio.deploy(2, vllm_model=None, vllm_model_source={"controller": str(tmp_path / "gone")}, vllm_label="weights")
    last = runs(trio)[-1]
    assert (last["label"], endings(last)) == ("weights", ("deploy", dict.fromkeys(trio.hosts, "failed")))
    assert "gone" in last["nodes"]["node1"]["failure"]


@pytest.mark.parametrize("padding", [0, 220])
def test_a_hooks_failure_is_in_it_without_secrets(trio, padding):
    held, todays = "held-s3cret" * 9, "new-s3cret"
    trio.deploy(1, vllm_secret_env={"TOKEN": held})
    trio.hook = lambda host, word: {"failed": True, "msg": f"{'.' * padding} {shown} is wrong"}
    shown = held
    trio.play("stop", ["node1"], **trio.hooks)
    shown = todays
    assert todays not in trio.deploy(2, vllm_secret_env={"TOKEN": todays}, **trio.hooks).summary("node1")
    assert ["****" in run["nodes"]["node1"]["failure"] for run in runs(trio)[-2:]] == [True, True]
    assert b"s3cret" not in (trio.hosts["node1"].state / events.FILE).read_bytes()


def test_a_run_that_died_has_not_finished_and_a_late_death_replaces_a_success(trio):
    trio.once("after", "node2", "switch", lambda: trio.servers.pop("node1"))
    trio.deploy(2)
    trio.once("after", "node1", "switch", trio.die)
    with pytest.raises(Killed):
        trio.deploy(3)
    assert [endings(run)[1] for run in runs(trio)[1:]] == [
        {"node1": "rolled back", "node2": "deployed"},
        {"node1": "not finished"},
    ]


def test_it_names_the_inventorys_commit_and_says_if_that_was_edited(trio, tmp_path):
    folder = tmp_path / "inventory"
    folder.mkdir()
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Begin"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]
    trio.play("restart", ["node1"], inventory_dir=str(folder))
    (folder / "hosts").touch()
    trio.play("restart", ["node1"], inventory_dir=str(folder))
    assert [run["commit"] for run in runs(trio)] == ["", commit, f"{commit}+"]


def test_a_deploy_from_before_these_records_is_listed_too(trio):
    for host in trio.hosts.values():
        (host.state / events.FILE).unlink()
    (run,) = runs(trio)
    assert (run["label"], run["who"], endings(run)) == ("one", "", ("deploy", dict.fromkeys(trio.hosts, "deployed")))


def test_the_records_are_bounded_and_outlast_a_torn_line(trio, monkeypatch):
    monkeypatch.setattr(events, "MOST_BYTES", 20_000)
    store, file = trio.slot("node1").store, trio.hosts["node1"].state / events.FILE
    for number in range(500):
        events.note(store, Event(str(number), "restart", "someone"))
    file.write_bytes(file.read_bytes() + b'\n{"id": "to')
    events.note(store, Event("last", "restart", "someone"))
    assert [event.id for event in events.read(store)] == [*map(str, range(301, 500)), "last"]
    assert file.stat().st_size <= 20_000


def test_a_history_that_cannot_be_written_fails_no_deploy(trio):
    file = trio.hosts["node1"].state / events.FILE
    file.unlink()
    file.mkdir()
    assert trio.deploy(2).results["node1"] == "deployed"


def test_a_change_of_keys_is_in_it_and_no_key(fleet):
    for keys in (["s3cret-one"], ["s3cret-one", "s3cret-two"]):
        fleet.deploy(1, vllm_api_key=keys)
    own = runs(fleet)[-1]["nodes"]["node1"]
    assert (own["result"], own["changes"]) == ("deployed", "1 key added")
    assert b"s3cret" not in (fleet.node.state / events.FILE).read_bytes()
