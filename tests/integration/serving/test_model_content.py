"""A model is what its files hold, whatever their path and sizes."""

import json

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests
from ansible_collections.fleetops.vllm.plugins.module_utils._model import hashes

from tests.support import released
from tests.support.fleet import ROOT, release_pack
from tests.support.nodes import program
from tests.support.simulated_fleet import SimulatedFleet

WEIGHTS = "pytorch_model.bin"


def tune(host, name=WEIGHTS):
    """Twice gives the first content back."""
    (host.model / name).write_text((host.model / name).read_text().swapcase())


@pytest.fixture
def reads(monkeypatch):
    """Of weights, which count as large."""
    paths, read = [], digests.of_file
    monkeypatch.setattr(hashes, "READ_AT_ONCE", 100)
    monkeypatch.setattr(digests, "of_file", lambda path: paths.extend([path] * path.endswith(WEIGHTS)) or read(path))
    return paths


@pytest.fixture
def one(fleet_of, reads):
    fleet = fleet_of(1, SimulatedFleet)
    fleet.node = fleet.hosts["node1"]
    assert fleet.deploy(1).results == {"node1": "deployed"}
    return fleet


def test_a_fine_tune_is_a_new_release_and_a_rollback_needs_the_old_weights(one):
    tune(one.node)
    run = one.deploy(1)
    assert (run.results, "has other files" in "\n".join(run.lines)) == ({"node1": "deployed"}, True)
    assert "has changed or is gone" in one.play("rollback").data["nodes"]["node1"]["failure"]
    assert len(one.starts) == 2
    tune(one.node)
    assert one.play("rollback").results == {"node1": "restored"}
    assert one.deploy(1).results == {"node1": "unchanged"}


def test_a_node_that_reverted_onto_other_weights_restarts_once_the_old_ones_are_back(one):
    tune(one.node)
    assert "has changed since that release" in one.deploy(2, "nonsense").summary("node1")
    tune(one.node)
    one.deploy(1)
    assert one.deploy(1).results == {"node1": "unchanged"}
    assert [version for _, version in one.starts] == ["1", "2", "1", "1"]


def test_weights_are_read_once_and_a_touch_restarts_nothing(one, reads):
    assert (one.deploy(1).results, one.deploy(2).results) == ({"node1": "unchanged"}, {"node1": "deployed"})
    assert (one.play("rollback").results, len(reads)) == ({"node1": "restored"}, 1)
    (one.node.model / WEIGHTS).touch()
    assert (one.deploy(1).results, len(reads)) == ({"node1": "unchanged"}, 2)


def test_shared_storage_is_read_by_one_node_and_check_mode_writes_nothing(fleet_of, reads):
    fleet = fleet_of(3, SimulatedFleet)
    fleet.hosts["node2"].model = fleet.hosts["node1"].model
    assert fleet.deploy(1, check_mode=True).failed == []
    assert (len(reads), [host.state.exists() for host in fleet.hosts.values()]) == (2, [False] * 3)
    for _ in range(2):
        assert fleet.deploy(1).failed == []
        assert len(reads) == 4


@pytest.mark.slow
@pytest.mark.long
def test_a_fleet_of_the_first_release_keeps_running_and_notices_from_then_on(fleet_of, tmp_path):
    """That release took node2 for a CPU. The weights are large enough to be read in a call of their own."""
    fleet = fleet_of(2)
    first, second = fleet.hosts.values()
    with open(first.model / WEIGHTS, "ab") as weights:
        weights.truncate(hashes.READ_AT_ONCE + 1)
    program(tmp_path / "rocm/bin/rocm-smi", f"echo '{json.dumps({'card0': {}})}'")
    second.model, second.env["ROCM_PATH"] = first.model, str(tmp_path / "rocm")
    variables = {"vllm_packs": [release_pack(tmp_path / "release")], "vllm_batch_size": 2}
    fleet.checkout = released.checkout(tmp_path / "released")
    assert set(fleet.run("deploy", **variables).results.values()) == {"deployed"}
    fleet.checkout = ROOT
    run = fleet.run("deploy", **variables)
    assert (set(run.results.values()), run.output.count("iB of the model")) == ({"unchanged"}, 1), run.output
    tune(first)
    run = fleet.run("deploy", "--check", **variables)
    assert run.output.count("has other files") >= 2, run.output
