"""A release's life on one node, under the process manager."""

import json
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import ports

from tests.support.fleet import FAKE_VLLM, is_alive, wait_for
from tests.support.pack_files import refusal
from tests.support.patch_node import snapshot
from tests.support.played_node import PlayedNode

pytestmark = pytest.mark.slow


def stamp(file):
    """Its status without the access time, which reading moves."""
    status = file.stat()
    return status[: stat.ST_ATIME], status.st_mtime_ns, status.st_ctime_ns


def roll_back(node, to=None, **variables):
    return node.play("rollback", vllm_rollback_to=to, **variables)


def reverted(node, *packs, **variables):
    """The result of a deploy that must fail."""
    refusal(node.deploy, *packs, **variables)
    return node.last


def test_a_second_deploy_does_nothing_and_remove_restores_the_vendor(node):
    before, pack = snapshot(node.site), node.pack()
    node.deploy(pack)
    started, written = node.debug(), stamp(node.state / "state.json")
    assert node.deploy(pack)["result"] == "unchanged"
    assert (node.debug()["pid"], stamp(node.state / "state.json")) == (started["pid"], written)
    assert "(forced)" in node.predict(pack, vllm_force_restart=True)["summary"]

    assert node.play("remove")["result"] == "removed"
    assert snapshot(node.site) == before
    assert not any([node.state.exists(), is_alive(started["pid"]), is_alive(started["worker"])])
    assert node.play("remove")["result"] == "unchanged"


def test_flags_and_variables_arrive_literally(node, monkeypatch):
    odd = "-%h ${X} $$ \\n \"q\" 'r'\nsecond line é"
    args = {"chat_template": odd, "rope-scaling": {"a b": 'c"'}, "lora_modules": ["x=1", "y=2"], "enforce_eager": True}
    monkeypatch.setenv("FROM_THE_SHELL", "1")
    node.env["ODD"] = odd
    node.deploy(node.pack(), vllm_args={**args, "device": None, "served_model_name": False})
    started = node.debug()
    assert started["argv"][6:] == [
        f"--chat-template={odd}",
        "--enforce-eager",
        *("--lora-modules", "x=1", "y=2"),
        *("--rope-scaling", '{"a b": "c\\""}'),
    ]
    assert (started["env"]["ODD"], started["env"]["VLLM_NO_USAGE_STATS"]) == (odd, "1")
    assert "FROM_THE_SHELL" not in started["env"]


def test_a_new_key_keeps_the_release_and_is_stored_only_in_its_own_file(node):
    node.key, pack = "s3cret-one", node.pack()
    first = node.deploy(pack)
    node.key = "s3cret-two"
    second = node.deploy(pack)
    assert (second["release"], second["result"]) == (first["release"], "deployed")
    assert "1 key added, 1 key removed" in second["summary"]
    holders = [file for file in node.state.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
    assert holders == [node.state / "secrets.json"]
    assert stat.S_IMODE(holders[0].stat().st_mode) == 0o400


def test_workers_that_outlive_the_server_go_and_other_processes_stay(node):
    with subprocess.Popen([sys.executable, "-c", "open(0).read()"], stdin=subprocess.PIPE) as bystander:
        node.deploy(node.pack("stubborn_worker"))
        old = node.debug()
        os.kill(old["pid"], 9)
        node.deploy(node.pack())
        assert not is_alive(old["worker"])
        assert bystander.poll() is None


def deployed_under_a_request(node, seconds_per_token, drain_timeout, has_arrived):
    answers = []

    def ask():
        body = {"max_tokens": 20, "seconds_per_token": seconds_per_token}
        answers.append(pool.submit(node.http, "/v1/completions", body))
        wait_for(lambda: has_arrived() or answers[0].done())

    with ThreadPoolExecutor() as pool:
        node.once("before", "switch", ask)
        node.deploy(node.pack(), vllm_drain_timeout=drain_timeout)
    return answers[0]


def test_the_stop_waits_for_running_requests_until_the_deadline(node):
    node.deploy(node.pack())
    for pause, timeout, finishes in ((0.1, 60, True), (30, 0.3, False)):
        answer = deployed_under_a_request(node, pause, timeout, lambda: node.http("/metrics").endswith(" 1\n"))
        assert (answer.exception() is None) == finishes


def test_the_stop_waits_for_a_request_that_is_not_counted_yet(node):
    node.deploy(node.pack("uncounted"))
    assert deployed_under_a_request(node, 0.1, 60, lambda: ports.clients(node.port)).exception() is None


def test_a_failed_release_gives_way_to_the_last_good_one_with_its_files_and_flags(node):
    good = node.deploy(node.pack(), vllm_args={"max_num_seqs": 1})
    files = snapshot(node.site)
    assert reverted(node, node.pack("nonsense"), vllm_args={"max_num_seqs": 2})["release"] == good["release"]
    assert (snapshot(node.site), node.debug()["argv"][-1]) == (files, "1")
    assert (node.status()["phase"], len(node.status()["history"])) == ("in service", 2)


def test_a_node_that_never_served_ends_stopped_with_the_files_it_had(node):
    before = snapshot(node.site)
    assert reverted(node, node.pack("nonsense"))["result"] == "stopped"
    assert (snapshot(node.site), node.listens(), node.status()["phase"]) == (before, False, "stopped")
    assert node.launcher("serve").returncode == 78
    node.deploy(node.pack())


def test_a_failure_before_the_stop_restarts_nothing(node):
    node.deploy(node.pack())
    pid = node.debug()["pid"]
    node.fleet.failing_hooks.append(("node1", "out"))
    assert reverted(node, node.pack(), **node.fleet.hooks)["result"] == "failed"
    assert (node.debug()["pid"], node.status()["phase"]) == (pid, "in service")


@pytest.mark.parametrize(("last", "phase"), [("out", "draining"), ("switch", "started"), ("in", "verified")])
def test_the_next_run_finishes_one_that_died_with_one_restart_in_all(node, last, phase):
    node.deploy(node.pack())
    old, pack = node.debug()["pid"], node.pack()
    node.killed("after", last, node.deploy, pack, **node.fleet.hooks)
    pid = node.debug()["pid"]
    assert (node.status()["phase"], pid == old) == (phase, phase == "draining")
    assert node.deploy(pack)["result"] == "deployed"
    assert (node.debug()["pid"] == pid) == (phase != "draining")
    assert node.deploy(pack)["result"] == "unchanged"


def test_reinstalled_files_are_not_served_and_a_deploy_repairs_them(node):
    pack = node.pack()
    node.deploy(pack)
    assert node.launcher("stop").stdout.endswith("stopped\n")
    shutil.copy(FAKE_VLLM / "vllm/__init__.py", node.site / "vllm")
    refused = node.launcher("serve", timeout=60)
    assert (refused.returncode, "__init__.py was reinstalled" in refused.stderr) == (78, True)
    assert [drift["kind"] for drift in node.status()["drift"]] == ["reinstalled"]
    assert "(files drifted, it was not running)" in node.deploy(pack)["summary"]
    assert node.status()["drift"] == []


def test_rollback_goes_back_and_forth_and_needs_no_pack(node):
    first, second = (node.deploy(node.pack(), vllm_label=label)["release"] for label in ("one", "two"))
    shutil.rmtree(node.folder / "packs")
    assert roll_back(node)["release"] == first
    assert roll_back(node, "one")["result"] == "unchanged"
    assert [deploy["undone"] for deploy in node.status()["history"]] == [False, False, True]
    assert "served nothing before" in refusal(roll_back, node)
    assert roll_back(node, "two")["release"] == second


@pytest.mark.parametrize(
    ("file", "expected"),
    [("model/config.json", "has changed or is gone"), ("site/vllm-0.6.3.dist-info/METADATA", "was version 0.6.3")],
)
def test_rollback_refuses_before_stopping_if_the_model_or_the_base_changed(node, file, expected):
    node.deploy(node.pack())
    node.deploy(node.pack())
    pid = node.debug()["pid"]
    (node.folder / file).write_text("Version: 0.7.0\n")
    assert expected in refusal(roll_back, node)
    assert node.debug()["pid"] == pid


def test_after_the_vendors_upgrade_a_failure_leaves_the_new_vendor_files(node):
    node.deploy(node.pack())
    shutil.copy(FAKE_VLLM / "vllm/__init__.py", node.site / "vllm")
    (node.site / "vllm-0.6.3.dist-info/METADATA").write_text("Version: 0.7.0\n")
    found = snapshot(node.site, markers=False)
    assert "known_answer" in refusal(node.deploy, node.pack("nonsense"), vllm_force_restart=True)
    assert (snapshot(node.site, markers=False), node.listens()) == (found, False)


def test_a_hand_started_server_is_release_zero_and_its_commands_can_be_corrected(node):
    server = f"{node.python} -m vllm.entrypoints.openai.api_server --host 127.0.0.1 --port {node.port}"
    pid_file = node.folder / "pid"
    start = f"PYTHONPATH={node.site} PYTHONDONTWRITEBYTECODE=1 setsid {server} & echo $! > {pid_file}"
    stop = f"kill $(cat {pid_file})"  # it misses the worker
    subprocess.run(start, shell=True, check=True, stdout=subprocess.DEVNULL)
    try:
        wait_for(node.listens)
        first, before = node.debug(), snapshot(node.site)
        assert "set vllm_legacy_stop and vllm_legacy_start" in refusal(node.deploy, node.pack())

        node.variables.update(vllm_legacy_start=start, vllm_legacy_stop=stop)
        with_key = {"vllm_legacy_start": f"{start} s3cret-one", "vllm_api_key": "s3cret-one"}
        assert "holds a secret" in refusal(node.deploy, **with_key)
        node.fleet.failing_hooks.append(("node1", "out"))
        assert "The balancer said no" in refusal(node.deploy, node.pack(), **node.fleet.hooks)
        assert ("node1", "in") in node.fleet.events

        assert "vllm_legacy_stop did not stop" in refusal(node.deploy, node.pack(), vllm_legacy_stop="true")
        assert node.debug()["pid"] == first["pid"]

        assert "known_answer" in refusal(node.deploy, node.pack("nonsense"))
        assert not is_alive(first["worker"])
        assert (snapshot(node.site), node.debug()["pid"]) == (before, int(pid_file.read_text()))

        node.deploy(node.pack())
        assert node.debug()["pid"] == node.status()["pid"]
        node.deploy(node.pack(), vllm_api_key="k3y-one")
        assert "asks for none" in refusal(roll_back, node, "as-found", vllm_api_key="k3y-one")
        roll_back(node, "as-found", vllm_allow_unauthenticated=True)
        assert node.debug()["pid"] == int(pid_file.read_text())
    finally:
        if is_alive(int(pid_file.read_text())):
            os.killpg(int(pid_file.read_text()), 9)


def test_a_change_of_secrets_alone_that_fails_is_undone(node):
    pack, node.variables["vllm_secret_env"] = node.pack(), {"HF_TOKEN": "s3cret-one"}
    node.deploy(pack)
    node.variables["vllm_secret_env"] = {"HF_TOKEN": "s3cret-two"}
    assert reverted(node, pack, vllm_min_tokens_per_second=10**9)["result"] == "rolled back"
    assert node.debug()["env"]["HF_TOKEN"] == "s3cret-one"
    assert "secret HF_TOKEN" in node.predict(pack)["summary"]


def test_a_rollback_that_dies_still_knows_the_deploy_to_undo(node):
    good = node.deploy(node.pack())
    node.killed("after", "switch", node.deploy, node.pack(), vllm_label="died")
    node.killed("after", "switch", roll_back, node)
    assert node.status()["attempt"]["label"] == "died"
    assert roll_back(node)["release"] == good["release"]
    assert node.status()["attempt"] is None


def test_another_run_is_turned_away_and_keeps_no_node_from_reverting(node):
    good, refused = node.deploy(node.pack()), []
    node.once("after", "switch", lambda: refused.append(refusal(node.rehearse, node.pack())))
    assert reverted(node, node.pack("nonsense"))["release"] == good["release"]
    assert "holds this node" in refused[0]


def test_a_kernel_that_is_built_again_does_not_replace_the_verified_one(node):
    outputs = [{"src": "out.txt", "dest": "vllm/", "load": "none"}]
    kernel = {"name": "k", "command": ["sh", "-c", "date +%N > out.txt"], "inputs": ["pack.yml"], "outputs": outputs}
    pack = node.pack(kernels=[kernel])
    node.deploy(pack)
    verified = (node.site / "vllm/out.txt").read_text()
    shutil.rmtree(node.state / "kernels")
    tried = []
    node.once("after", "switch", lambda: tried.append((node.site / "vllm/out.txt").read_text()))
    assert reverted(node, pack, vllm_min_tokens_per_second=10**9)["result"] == "rolled back"
    assert tried[0] != verified == (node.site / "vllm/out.txt").read_text()


def test_only_the_latest_releases_are_kept(node):
    ids = [node.deploy(node.pack(), vllm_keep_releases=2, vllm_label=label)["release"] for label in "abc"]
    assert node.status()["releases"] == sorted(ids[1:])
    assert "no longer holds" in refusal(roll_back, node, "a")


def test_a_lower_count_makes_room_without_a_new_release(node):
    packs = [node.pack() for __ in range(3)]
    ids = [node.deploy(pack)["release"] for pack in packs]
    assert node.deploy(packs[-1], vllm_keep_releases=2)["result"] == "unchanged"
    assert node.status()["releases"] == sorted(ids[1:])


def test_a_lost_state_folder_is_not_taken_for_a_new_node(node):
    assert node.status()["release"] is None
    node.deploy(node.pack())
    node.stop()
    shutil.rmtree(node.state)
    assert "was lost" in refusal(node.status)
    assert "was lost" in refusal(node.deploy, node.pack())


def test_the_launcher_and_the_rehearsal_run_on_python_38(tmp_path):
    python = os.environ.get("FLEETOPS_PYTHON38") or pytest.skip("FLEETOPS_PYTHON38 names no Python 3.8")
    node = PlayedNode(tmp_path, python=python)
    try:
        node.deploy(node.pack())
        assert json.loads(node.http("/v1/models"))["data"]
        assert node.launcher("stop").returncode == 0
        assert node.launcher("status").returncode == 3
    finally:
        node.close()
