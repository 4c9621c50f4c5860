"""A fleet that the released collection has deployed, under today's. Never adapt these to a change of the product."""

import pytest

from tests.support import released
from tests.support.fleet import ROOT, release_pack, wait_for
from tests.support.patch_node import snapshot

KERNEL = {
    "name": "k",
    "command": ["sh", "-c", "date +%N > out.txt"],
    "inputs": ["pack.yml"],
    "outputs": [{"src": "out.txt", "dest": "vllm/", "load": "none"}],
}
CHECK = {"name": "mine", "requests": {"z": {"path": "/health"}}, "expect": ["z.status == `200`"]}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return released.checkout(tmp_path_factory.mktemp("released"))


def keys(data):
    """Those of a run's artifact that the manual shows."""
    shown = "result summary release health differences payloads agreement load comparison failure speed status"
    return {*data, *data["nodes"]["node1"]} & {"label", "failed", "nodes", *shown.split()}


def pids(fleet):
    return [host.debug()["pid"] for host in fleet.hosts.values()]


@pytest.mark.slow
def test_nothing_restarts_and_status_verify_rollback_and_remove_work(fleet_of, old):
    fleet = fleet_of(2)
    vendors = [snapshot(host.site) for host in fleet.hosts.values()]
    first = {
        "vllm_packs": [release_pack(fleet.folder / "1" / "release")],
        "vllm_api_key": "s3cret-key",
        "vllm_batch_size": 2,
    }
    second = {
        **first,
        "vllm_packs": [release_pack(fleet.folder / "2" / "release", version="2", kernels=[KERNEL], checks=[CHECK])],
        "vllm_args": {"max_model_len": 9, "rope_scaling": {"b": 1, "a": 2}},
        "vllm_checks": ["default", {**CHECK, "name": "also"}],
        "vllm_forbid_log": ["never"],
    }
    fleet.checkout = old
    before = [fleet.run("deploy", **first), fleet.run("deploy", **second), fleet.run("status")]
    assert [run.status for run in before] == [0, 0, 0], before[1].output
    started = pids(fleet)

    fleet.checkout = ROOT
    again, status = fleet.run("deploy", **second), fleet.run("status")
    assert (set(again.results.values()), pids(fleet)) == ({"unchanged"}, started), again.output
    assert (status.status, keys(before[2].data) - keys(status.data)) == (0, set()), status.output
    assert set(fleet.run("verify", **second).results.values()) == {"verified"}
    fewer = fleet.run("deploy", **{**second, "vllm_checks": ["models"]})
    assert (fewer.status, pids(fleet)) == (0, started), fewer.output
    node = fleet.hosts["node1"]  # its launcher is the old one, and reads a state that today's collection has written
    assert (node.launcher("stop").returncode, node.launcher("start").returncode) == (0, 0)
    wait_for(node.listens)

    back = fleet.run("rollback", **first)
    assert set(back.results.values()) == {"restored"}, back.output
    assert [node["release"] for node in back.data["nodes"].values()] == [
        node["release"] for node in before[0].data["nodes"].values()
    ]
    assert keys(before[1].data) - keys(back.data) == set()
    assert set(fleet.run("remove").results.values()) == {"removed"}
    assert not any(host.state.exists() or host.listens() for host in fleet.hosts.values())
    assert [snapshot(host.site) for host in fleet.hosts.values()] == vendors
