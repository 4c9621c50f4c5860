"""What is wrong with a node is found before its server stops, and never keeps it from reverting. Real processes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor import process_group
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import moving

from tests.support.fleet import is_alive, wait_for
from tests.support.pack_files import sha
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow


def refused(fleet, run, *texts):
    """With the server untouched, and in the balancer."""
    assert run.results == {"node1": "failed"}, run
    assert [text for text in texts if text not in run.data["nodes"]["node1"]["failure"]] == [], run
    assert (fleet.node.debug()["pid"], fleet.out) == (fleet.pid, set())


@pytest.fixture
def fleet(single):
    single.pid = single.node.debug()["pid"]
    return single


def test_a_server_that_exits_just_after_it_is_in_service_reverts(fleet, monkeypatch):
    monkeypatch.setattr(moving, "SETTLE_SECONDS", 2)

    def kill_soon():
        wait_for(lambda: fleet.node.service()["phase"] == "in service")
        time.sleep(0.5)
        os.kill(fleet.node.debug()["pid"], signal.SIGKILL)

    fleet.once("after", "node1", "switch", threading.Thread(target=kill_soon).start)
    assert (fleet.deploy(2).results, fleet.versions()) == ({"node1": "rolled back"}, ["1"])


def test_a_hand_edit_between_stage_and_start_is_refused_and_the_node_is_back_in_service(fleet):
    edited = fleet.node.site / "vllm/__init__.py"
    fleet.once("after", "node1", "out", lambda: edited.write_text(edited.read_text() + "# mine\n"))
    refused(fleet, fleet.deploy(2, **fleet.hooks), "__init__.py was edited")
    assert (fleet.node.service()["phase"], edited.read_text().endswith("# mine\n")) == ("in service", True)


def test_remove_is_refused_for_a_hand_edit_before_any_hook(fleet):
    (fleet.node.site / "vllm/faults.txt").write_text("mine")
    refused(fleet, fleet.play("remove", **fleet.hooks), "edited by hand")
    assert fleet.events == [("node1", "stage removal"), ("node1", "note")]


@pytest.mark.parametrize(("number", "word"), [(signal.SIGSTOP, "frozen"), (signal.SIGKILL, "down")])
def test_status_tells_of_a_frozen_or_dead_server_and_a_deploy_restarts_it(fleet, number, word):
    os.kill(fleet.pid, number)
    wait_for(lambda: fleet.play("status").data["nodes"]["node1"]["health"] == word)
    assert f"The server is {word}" in fleet.play("status").summary("node1")
    assert fleet.deploy(1).results == {"node1": "deployed"}
    assert (is_alive(fleet.pid), fleet.play("status").results) == (False, {"node1": "ok"})


def test_a_busy_server_has_the_whole_request_timeout_to_answer(fleet):
    fleet.node.http("/debug/busy", {"seconds": 1.5})
    assert fleet.deploy(1).results == {"node1": "unchanged"}
    assert "not answering" in fleet.deploy(1, vllm_request_timeout=0.5, check_mode=True).summary("node1")


def test_a_server_that_is_still_loading_is_waited_for_and_not_restarted(fleet):
    fleet.deploy(2, "slow_start=2")
    fleet.node.launcher("stop")
    pid = int(fleet.node.launcher("start").stdout.split()[-1])
    assert "(still loading)" in fleet.deploy(2, "slow_start=2").summary("node1")
    assert fleet.node.debug()["pid"] == pid


def test_a_mistyped_state_folder_is_not_taken_for_a_new_node(fleet):
    for playbook in ("status", "remove", "rollback", "logs"):
        run = fleet.play(playbook, vllm_state_dir=f"{fleet.node.state}x")
        refused(fleet, run, f"belongs to the state folder {fleet.node.state}.")
    refused(fleet, fleet.deploy(2, vllm_state_dir=f"{fleet.node.state}x"), f"the state folder {fleet.node.state}.")


def test_a_secret_that_breaks_the_start_is_not_given_to_the_old_release(fleet):
    fleet.deploy(1, vllm_api_key="s3cret-one")
    run = fleet.deploy(2, vllm_api_key="s3cret-two", vllm_secret_env={"FAKE_FAULTS": "crash"})
    env = fleet.node.debug()["env"]
    assert (run.results, env["VLLM_API_KEY"], "FAKE_FAULTS" in env) == ({"node1": "rolled back"}, "s3cret-one", False)


def test_no_spelling_of_a_secret_reaches_the_report_or_the_logs(fleet):
    values = ["-----BEGIN-----\ns3cret-line\n-----END-----", "s3cret-final\n", "s3cret\\back'slash", 's3cret-é"q']
    given = {"vllm_secret_env": {f"SECRET_{number}": value for number, value in enumerate(values)}}
    run, logs = fleet.deploy(2, "log_secrets nonsense", **given), fleet.play("logs", **given)
    assert "s3cret" in (fleet.node.state / "logs/server.log.1").read_text()
    assert "s3cret" not in str(run) + str(logs)
    assert 'SECRET_2 "********"' in run.data["nodes"]["node1"]["failure"]
    assert "SECRET_1 ********" in logs.data["nodes"]["node1"]["log"]


def test_the_log_stays_bounded_however_much_the_server_writes(fleet, monkeypatch):
    monkeypatch.setattr(process_group, "LIMIT", 1 << 20)
    assert not fleet.deploy(2, "flood=8").failed
    sizes = [file.stat().st_size for file in (fleet.node.state / "logs").iterdir()]
    assert 1 << 19 < max(sizes) <= 1 << 20 and len(sizes) == 3
    assert len(fleet.play("logs", vllm_log_lines=7).data["nodes"]["node1"]["log"].splitlines()) == 7


def test_a_damaged_blob_of_the_serving_release_is_found_before_the_stop(fleet):
    blob = fleet.node.state / "blobs" / sha((fleet.node.site / "vllm/__init__.py").read_bytes())
    blob.write_text("cut")
    refused(fleet, fleet.deploy(2, "nonsense", **fleet.hooks), f"{blob} is damaged", "Delete it")
    blob.unlink()
    assert (fleet.deploy(2, "nonsense").results, fleet.versions()) == ({"node1": "rolled back"}, ["1"])


def test_a_folder_that_cannot_be_written_is_found_before_the_stop(fleet, monkeypatch):
    """molecule/systemd has a real read-only mount. Here the tests may be root, whom no mode keeps out."""
    root, access = str(fleet.node.site / "vllm"), os.access
    monkeypatch.setattr(os, "access", lambda path, mode, **more: path != root and access(path, mode, **more))
    refused(fleet, fleet.deploy(2, **fleet.hooks), f"{root} is read-only")


def test_an_interpreter_that_is_gone_is_found_before_the_stop_in_both_directions(fleet):
    python = fleet.folder / "python"
    python.symlink_to(sys.executable)
    fleet.deploy(2, vllm_python=str(python))
    fleet.pid = fleet.node.debug()["pid"]
    python.unlink()
    refused(fleet, fleet.deploy(3), "could not be started again", str(python), "vllm_force_restart")
    assert not fleet.deploy(3, vllm_force_restart=True).failed
    fleet.pid = fleet.node.debug()["pid"]
    refused(fleet, fleet.play("rollback", **fleet.hooks), "Its interpreter does not run", str(python))


def test_a_revert_onto_a_changed_model_says_so(fleet):
    (fleet.node.model / "config.json").write_text('{"tuned": true}')
    assert f"The model {fleet.node.model} has changed since that release" in fleet.deploy(2, "nonsense").summary(
        "node1"
    )


@pytest.mark.parametrize("content", ["{cut", '{"format": 1}', '{"format": 1, "staged": [{"intent": 3}]}'])
def test_what_is_disposable_is_dropped_when_it_is_damaged(fleet, content):
    for name in ("staged.json", "holder.json", "releases/123456789abc.json"):
        (fleet.node.state / name).write_text(content)
    assert (fleet.play("status").failed, fleet.deploy(2).failed) == ([], [])
    assert not (fleet.node.state / "releases/123456789abc.json").exists()


def test_any_other_record_that_holds_only_its_format_is_named(fleet):
    state = json.loads((fleet.node.state / "state.json").read_text())
    release = f"releases/{state['service']['release']}.json"
    emptied = {name: {"format": 1} for name in (release, "process.json", "journal.json", "state.json")}
    for name, content in [*emptied.items(), ("state.json", {**state, "service": {"release": None}})]:
        file = fleet.node.state / name
        whole = file.read_bytes() if file.exists() else None
        file.write_text(json.dumps(content))
        refused(fleet, fleet.deploy(2), f"{file} is damaged", "Restore it")
        file.write_bytes(whole) if whole else file.unlink()
    (fleet.node.state / release).unlink()
    assert (fleet.deploy(1).results, fleet.play("status").failed) == ({"node1": "unchanged"}, [])


def test_the_launcher_tells_the_status_while_a_run_holds_the_lock(fleet):
    with Store(str(fleet.node.state)).locked(create=False):
        assert f"running, pid {fleet.pid}" in fleet.node.launcher("status", timeout=30).stdout


def test_the_log_of_a_first_deploy_that_failed_can_be_read(fleet):
    fleet.play("remove")
    assert "No server was ever started" in fleet.play("logs").summary("node1")
    assert fleet.deploy(1, "crash").results == {"node1": "stopped"}
    assert "node1 | RuntimeError: the weights do not fit" in fleet.play("logs").report


def test_hand_started_servers_count_for_the_minimum(fleet_of):
    fleet, fewest = fleet_of(3, PlayedFleet), []
    for host in fleet.hosts.values():
        server = f"{host.python} -B -m vllm.entrypoints.openai.api_server --host 127.0.0.1 --port {host.port}"
        start = f"PYTHONPATH={host.site} setsid {server} & echo $! > {host.folder}/pid"
        host.variables = {"vllm_legacy_start": start, "vllm_legacy_stop": f"kill $(cat {host.folder}/pid)"}
        subprocess.run(start, shell=True, check=True, stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: all(host.listens() for host in fleet.hosts.values()))
        fleet.after = lambda host, what: fewest.append(3 - len(fleet.out))
        run = fleet.deploy(1, vllm_min_available=2, vllm_batch_size=2, **fleet.hooks)
        assert (run.failed, min(fewest)) == ([], 2), run
    finally:
        for pid in filter(is_alive, (int((host.folder / "pid").read_text()) for host in fleet.hosts.values())):
            os.killpg(pid, signal.SIGKILL)
