import os
import tempfile
from pathlib import Path

import pytest

from tests.support.fleet import Fleet
from tests.support.played_fleet import PlayedFleet
from tests.support.played_node import PlayedNode
from tests.support.simulated_fleet import SimulatedFleet


@pytest.fixture
def open_folder():
    """pytest's own are closed to other accounts."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def node(tmp_path):
    node = PlayedNode(tmp_path)
    yield node
    node.close()


@pytest.fixture
def fleet_of(tmp_path, monkeypatch):
    """Under ansible-playbook, unless another kind is asked for."""
    fleets = []

    def make(count, kind=Fleet):
        fleets.append(kind(tmp_path, count, *[monkeypatch] * (kind is not Fleet)))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.stop()


@pytest.fixture
def trio(fleet_of):
    """Three simulated servers on version 1. Their ports and folders differ, and so their release ids."""
    fleet = fleet_of(3, SimulatedFleet)
    fleet.deploy(1, vllm_label="one")
    fleet.starts.clear()
    fleet.events.clear()
    return fleet


@pytest.fixture
def single(fleet_of):
    """One real process on version 1."""
    fleet = fleet_of(1, PlayedFleet)
    fleet.node = fleet.hosts["node1"]
    assert fleet.deploy(1, vllm_label="one").results == {"node1": "deployed"}
    fleet.events.clear()
    return fleet


@pytest.fixture
def fleet(fleet_of):
    """One node in float32, which has not been deployed to."""
    fleet = fleet_of(1, PlayedFleet)
    fleet.node = fleet.hosts["node1"]
    fleet.node.variables["vllm_args"] = {"dtype": "float32"}
    return fleet
