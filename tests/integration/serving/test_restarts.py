"""What a restart finds: compile caches that are shared, weights that are read ahead, and today's GPUs."""

import grp
import os
import re
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import gpus, machine

from tests.support.fleet import wait_for
from tests.support.pack_files import write_files
from tests.support.played_fleet import PlayedFleet
from tests.support.simulated_fleet import SimulatedFleet

CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")


def warm(node):
    """Which caches the server found filled. It fills them all."""
    env = node.debug()["env"]
    found = {os.path.exists(f"{env[name]}/compiled") for name in CACHES}
    for name in CACHES:
        write_files(Path(env[name]), {"compiled": ""})
    return found


@pytest.mark.slow
def test_caches_are_shared_while_the_files_are_the_same_and_go_with_their_last_release(single):
    node, few = single.node, {"vllm_keep_releases": 1, "vllm_agreement": False}
    assert warm(node) == {False}
    first = node.debug()["env"]["VLLM_CACHE_ROOT"]
    single.deploy(1, vllm_args={"served_model_name": "renamed"}, **few)
    assert warm(node) == {True}
    single.deploy(2, **few)
    assert (warm(node), os.path.exists(first)) == ({False}, True)
    single.deploy(2, vllm_args={"max_num_seqs": 3}, **few)
    single.deploy(2, **few)
    assert (warm(node), os.path.exists(first)) == ({True}, False)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="starts the server in other groups")
def test_each_start_gets_the_group_that_a_new_driver_has_given_the_gpus(open_folder, monkeypatch, request):
    fleet = PlayedFleet(open_folder, 1, monkeypatch)
    request.addfinalizer(fleet.stop)
    node = fleet.hosts["node1"]
    node.python, node.variables["vllm_user"] = "/usr/bin/python3", "nobody"  # ours may lie in a closed home

    def groups_after(name, act):
        monkeypatch.setattr(gpus, "device_groups", lambda platform: [name])
        act()
        status = Path("/proc", str(node.debug()["pid"]), "status").read_text()
        return {grp.getgrgid(int(gid)).gr_name for gid in re.search(r"Groups:(.*)", status)[1].split()} - {
            "nogroup",
            "nobody",
        }

    def deploy_and_reboot():
        assert fleet.deploy(1).results == {"node1": "unchanged"}
        node.launcher("stop")
        node.launcher("start")
        wait_for(node.listens)

    assert groups_after("daemon", lambda: fleet.deploy(1)) == {"daemon"}
    assert groups_after("bin", deploy_and_reboot) == {"bin"}
    assert groups_after("sys", lambda: fleet.play("restart")) == {"sys"}


@pytest.mark.parametrize(("room", "is_read"), [(1000, True), (0, False)])
def test_new_weights_are_read_while_the_old_server_serves_if_they_fit(fleet_of, monkeypatch, room, is_read):
    fleet = fleet_of(1, SimulatedFleet)
    fleet.deploy(1)
    weights = fleet.hosts["node1"].model / "pytorch_model.bin"
    sent, send = [], os.sendfile

    def sendfile(target, source, *rest):
        if os.readlink(f"/proc/self/fd/{target}") == os.devnull:
            sent.append((os.readlink(f"/proc/self/fd/{source}"), len(fleet.starts)))
        return send(target, source, *rest)

    monkeypatch.setattr(os, "sendfile", sendfile)
    monkeypatch.setattr(machine, "available_mib", lambda: room)
    assert fleet.deploy(2).failed == []
    assert ((str(weights), 1) in sent) == is_read

    sent.clear()
    fleet.once("before", "node1", "out", lambda: sent.append("taken out"))
    assert fleet.play("rollback", **fleet.hooks).failed == []
    assert ((str(weights), 2) in sent[: sent.index("taken out")]) == is_read
