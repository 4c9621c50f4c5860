"""Fleets that released collections have deployed, under today's. Never adapt what those do to a change of ours."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import faults, released
from tests.support.fleet import free_port, release_pack, wait_for
from tests.support.nodes import program
from tests.support.pack_files import write_files
from tests.support.patch_node import snapshot
from tests.support.played_fleet import PlayedFleet
from tests.support.wheelhouse import Wheelhouse

pytestmark = pytest.mark.slow

# Its output differs each time, and takes the place of a file of the pack.
KERNEL = {
    "name": "k",
    "command": ["sh", "-c", "date +%N > out.txt"],
    "inputs": ["pack.yml"],
    "outputs": [{"src": "out.txt", "dest": "vllm/", "load": "none"}],
}
PREBUILT = {"copy": {"content": "prebuilt", "dest": "vllm/out.txt"}}
CHECK = {"name": "mine", "requests": {"z": {"path": "/health"}}, "expect": ["z.status == `200`"]}
TOKEN = "hf_" + "a" * 30
COMMON = {"vllm_api_key": "s3cret-key", "vllm_batch_size": 9, "vllm_agreement": False}


def in_place(host):
    pass


def amd(host):
    """The first release took it for a CPU."""
    program(host.folder / "rocm/bin/rocm-smi", f"echo '{json.dumps({'card0': {}})}'")
    host.env["ROCM_PATH"] = str(host.folder / "rocm")


def beside(host):
    host.env["HF_TOKEN"] = TOKEN  # which that release kept in its record
    host.variables["vllm_install"] = "beside"


def locked(host):
    house = Wheelhouse(host.folder)
    host.variables["vllm_runtime"] = house.lock(house.vllm("0.6.3"))
    host.env.clear()


def brought(host):
    write_files(host.model, {"head.pt": "which that release left behind"})
    host.variables |= {"vllm_model": None, "vllm_model_source": {"controller": str(host.model)}}


def rank(host, port=free_port()):  # noqa: B008
    write_files(host.site, {"vllm/engine/arg_utils.py": 'FLAGS = ["--nnodes"]\n'})
    host.variables |= {"vllm_replica": "a", "vllm_replica_port": port, "vllm_address": "127.0.0.1"}
    host.variables["vllm_args"] = {"pipeline_parallel_size": 2}


def deployed(fleet_of, commit, kinds):
    fleet = fleet_of(len(kinds), PlayedFleet)
    for host, kind in zip(fleet.hosts.values(), kinds):
        host.variables["vllm_args"] = {"max_model_len": 99, "rope_scaling": {"b": 1, "a": 2}}
        kind(host)
    fleet.checkout = released.checkout(fleet.folder / "released", commit)
    return fleet


def version(fleet, number, faults=""):
    folder = fleet.folder / str(number) / "release"
    pack = release_pack(folder, faults, str(number), [PREBUILT], kernels=[KERNEL], checks=[CHECK])
    return {**COMMON, "vllm_packs": [pack], "vllm_forbid_log": [f"never {number}"]}


def old_deploy(fleet, variables):
    run = fleet.run("deploy", **variables)
    assert set(run.results.values()) == {"deployed"}, run.output
    return releases(run)


def releases(run):
    return {host: node["release"] for host, node in run.data["nodes"].items()}


def results(run):
    assert not run.failed, run.report
    return set(run.results.values())


def pids(fleet):
    shown = [host.launcher("status") for host in fleet.hosts.values()]
    assert [each.returncode for each in shown] == [0] * len(shown), shown
    return [each.stdout.split()[-1] for each in shown]


def reboot(fleet):
    """Each server comes up from what is on its disk alone."""
    for word in ("stop", "start"):
        done = [host.launcher(word) for host in fleet.hosts.values()]
        assert [each.stderr for each in done if each.returncode] == []
    heads = [host for host in fleet.hosts.values() if not host.service()["installed"].get("rank", {}).get("number")]
    wait_for(lambda: all(host.listens() for host in heads))


@pytest.mark.parametrize(
    ("commit", "kinds"),
    [(released.COMMIT, [in_place, amd]), (released.SECOND, [in_place, beside, locked, brought, rank, rank])],
)
def test_nothing_restarts_a_reboot_serves_and_status_rollback_and_remove_work(fleet_of, commit, kinds):
    fleet = deployed(fleet_of, commit, kinds)
    vendors = [snapshot(host.site) for host in fleet.hosts.values()]
    first, second = version(fleet, 1), version(fleet, 2)
    earlier, latest = old_deploy(fleet, first), old_deploy(fleet, second)
    reboot(fleet)
    started, states = pids(fleet), [host.service() for host in fleet.hosts.values()]

    assert results(fleet.play("status")) == {"ok"}
    assert results(fleet.play("deploy", check_mode=True, **second)) == {"unchanged"}
    assert [host.service() for host in fleet.hosts.values()] == states
    again = fleet.play("deploy", **second)
    assert (results(again), releases(again), pids(fleet)) == ({"unchanged"}, latest, started)
    assert results(fleet.play("verify", **second)) == {"verified"}

    reboot(fleet)
    for host, pid in zip(fleet.hosts.values(), pids(fleet)):
        assert (TOKEN in Path("/proc", pid, "environ").read_text()) == ("HF_TOKEN" in host.env)
        holders = [file for file in host.state.rglob("*.json") if TOKEN in file.read_text()]
        assert [file for file in holders if file.stat().st_mode & 0o077] == []
        assert [file for file in holders if file.name.startswith(host.service()["release"])] == []
    assert results(fleet.play("status")) == {"ok"}
    back = fleet.play("rollback", **COMMON)
    assert (results(back), releases(back)) == ({"restored"}, earlier)
    assert results(fleet.play("deploy", **first)) == {"unchanged"}
    assert results(fleet.play("remove")) == {"removed"}
    assert not any(host.state.exists() or host.listens() for host in fleet.hosts.values())
    assert [snapshot(host.site) for host in fleet.hosts.values()] == vendors


@pytest.mark.parametrize("commit", [released.COMMIT, released.SECOND])
def test_an_interrupted_deploy_is_finished_or_rolled_back(fleet_of, commit):
    fleet = deployed(fleet_of, commit, [in_place, in_place])
    first, second = version(fleet, 1), version(fleet, 2, "slow_start=4")
    earlier, (one, two) = old_deploy(fleet, first), fleet.hosts.values()
    for name, host in fleet.hosts.items():
        command = fleet.command("deploy", "-l", name, **second)
        with subprocess.Popen(command, **fleet.options(), start_new_session=True) as run:
            wait_for(lambda host=host: host.service()["phase"] == "started" or run.poll() is not None)
            os.killpg(run.pid, signal.SIGKILL)
    assert [one.service()["phase"], two.service()["phase"]] == ["started"] * 2
    reboot(fleet)
    started = pids(fleet)

    assert results(fleet.play("deploy", limit=["node1"], **second)) == {"deployed"}
    assert (one.service()["phase"], pids(fleet)) == ("in service", started)
    back = fleet.play("rollback", limit=["node2"], **COMMON)
    assert (results(back), releases(back)) == ({"restored"}, {"node2": earlier["node2"]})
    reboot(fleet)
    assert fleet.versions() == ["2", "1"]


def test_a_migration_that_is_killed_at_any_write_loses_nothing(fleet_of):
    fleet = deployed(fleet_of, released.COMMIT, [in_place])
    node, first = fleet.hosts["node1"], version(fleet, 1)
    latest, started = old_deploy(fleet, first), pids(fleet)
    history = fleet.play("status").data["nodes"]["node1"]["status"]["history"]
    live = shutil.ignore_patterns("logs", "run", "home")
    stored = shutil.copytree(node.state, fleet.folder / "stored", ignore=live)

    def deploy(*fault):
        for file in [*node.state.glob("releases/*"), *node.state.glob("witness/*.py*"), *node.state.glob("*.json*")]:
            file.unlink()
        shutil.copytree(stored, node.state, dirs_exist_ok=True)
        return faults.run(lambda: fleet.play("deploy", **first), [node.state], *fault)

    trace = deploy().trace
    renamed = [os.path.basename(each[-1]) for each in trace if each[0] == "rename"]
    assert renamed.index("launcher") < renamed.index("state.json")
    for number in (number for number, each in enumerate(trace) if each[0] in ("write", "rename", "remove")):
        assert deploy(faults.kill_at(number)).ending == "killed"
        assert pids(fleet) == started, trace[number]  # whichever launcher is there reads the state and the release
        again = fleet.play("deploy", **first)
        assert (results(again), releases(again)) == ({"unchanged"}, latest), trace[number]
    assert fleet.play("status").data["nodes"]["node1"]["status"]["history"] == history
