"""Several servers on one machine, as several inventory names."""

import pytest

from tests.support.pack_files import write_files
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow
SMI = """#!/bin/sh
for i in 70 71 72 73; do echo "$i, NVIDIA H100, 81559 MiB, 1234 MiB, 0 %, 30 C, GPU-$i, 570.1, 9.0"; done
"""


@pytest.fixture
def pair(fleet_of):
    """They share one install of vLLM."""
    fleet = fleet_of(2, PlayedFleet)
    fleet.a, fleet.b = fleet.hosts.values()
    fleet.b.env = dict(fleet.a.env)
    for host in fleet.hosts.values():
        host.variables["vllm_install"] = "beside"
    return fleet


@pytest.mark.parametrize(("name", "said"), [("vllm_port", "the port"), ("vllm_state_dir", "the state folder")])
def test_a_clash_is_refused_before_either_starts(pair, name, said):
    run = pair.deploy(1, **{name: pair.a.inventory()[name]})
    assert run.failed == ["node1", "node2"] and f"node2 has {said}" in run.summary("node1")
    assert not (pair.a.listens() or pair.b.listens())


def test_two_that_would_patch_one_install_are_refused(pair):
    assert "Set vllm_install to beside" in pair.deploy(1, vllm_install="in_place").summary("node2")


def test_each_has_its_own_gpus_and_ones_failure_or_removal_leaves_the_other_alone(pair, tmp_path):
    write_files(tmp_path / "bin", {"nvidia-smi": (SMI, 0o755)})
    for host, cards in ((pair.a, "70,71"), (pair.b, "71,72")):
        host.env |= {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": cards}
        host.variables["vllm_args"] = {"tensor_parallel_size": 2}
    assert "GPU 71 is also that of node2" in pair.deploy(1).summary("node1")

    run = pair.deploy(1, limit=["node1"], vllm_load={"requests": 1})
    assert run.data["nodes"]["node1"]["load"]["peak_gpu_memory_mib"] == 1234
    pid = pair.a.debug()["pid"]
    assert f"is also that of the server of {pair.a.state}" in pair.deploy(1, limit=["node2"]).summary("node2")

    pair.b.env["CUDA_VISIBLE_DEVICES"] = "72,73"
    assert "holds the server of node1" in pair.deploy(1, limit=["node2"], vllm_state_dir=str(pair.a.state)).summary(
        "node2"
    )
    assert pair.deploy(2, "crash", limit=["node2"]).results == {"node2": "stopped"}
    assert pair.deploy(2, limit=["node2"]).results == {"node2": "deployed"}
    assert pair.play("remove", limit=["node2"]).results == {"node2": "removed"}
    assert pair.a.debug()["pid"] == pid and pair.deploy(1, limit=["node1"]).results == {"node1": "unchanged"}
