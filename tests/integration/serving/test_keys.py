"""A key is added and removed while the server runs. test_guard.py has the same around the real uvicorn."""

from urllib.error import HTTPError

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import secrets

from tests.integration.serving.test_replicas import join
from tests.support.played_fleet import PlayedFleet
from tests.support.simulated_fleet import SimulatedFleet

pytestmark = pytest.mark.slow


def accepted(node):
    found = []
    for key in ("old", "new", None):
        try:
            node.http("/v1/models", key=key)
            found.append(key)
        except HTTPError as error:
            assert error.code == 401
    return found


@pytest.fixture
def fleet(fleet_of):
    made = fleet_of(1, PlayedFleet)
    assert made.deploy(1, vllm_api_key="old", vllm_label="first").results == {"node1": "deployed"}
    return made


def test_a_rotation_restarts_nothing_and_no_rollback_or_restart_undoes_it(fleet):
    node = fleet.hosts["node1"]
    fleet.deploy(2, vllm_api_key="old")
    pid, staying = node.debug()["pid"], {"vllm_min_available": 1, **fleet.hooks}
    assert "1 key added" in fleet.deploy(2, vllm_api_key=["old", "new"], check_mode=True).summary("node1")
    assert accepted(node) == ["old"]
    for keys, said in ((["old", "new"], "1 key added"), (["new"], "1 key removed")):
        run = fleet.deploy(2, vllm_api_key=keys, **staying)
        assert run.results == {"node1": "deployed"} and said in run.summary("node1")
        assert (accepted(node), node.debug()["pid"]) == (keys, pid)
    assert ("node1", "out") not in fleet.events
    assert fleet.deploy(2, vllm_api_key="new").results == {"node1": "unchanged"}
    assert not [path for path in node.state.glob("secrets*") if "old" in path.read_text()]

    refused = fleet.play("rollback", vllm_api_key="new")
    assert refused.failed and "-e vllm_rollback_to=first" in refused.summary("node1") and node.debug()["pid"] == pid
    assert fleet.deploy(3, "crash", vllm_api_key="new").results == {"node1": "rolled back"}
    assert accepted(node) == ["new"]
    assert fleet.play("rollback", vllm_api_key="new", vllm_rollback_to="first").results == {"node1": "restored"}
    assert (accepted(node), fleet.versions()) == (["new"], ["1"])


def test_a_deploy_after_a_rotation_is_rolled_back_as_usual(fleet):
    fleet.deploy(1, vllm_api_key="new")
    fleet.deploy(2, vllm_api_key="new")
    assert fleet.play("rollback", vllm_api_key="new").results == {"node1": "restored"}
    assert accepted(fleet.hosts["node1"]) == ["new"]


def test_a_server_whose_guard_cannot_follow_is_restarted(fleet):
    node = fleet.hosts["node1"]
    pid = node.debug()["pid"]
    node.state.joinpath(*secrets.GUARD_FOLLOWS).unlink()
    assert fleet.deploy(1, vllm_api_key="new").results == {"node1": "deployed"}
    assert accepted(node) == ["new"] and node.debug()["pid"] != pid


def test_a_server_that_keeps_a_removed_key_fails_the_deploy(fleet):
    node = fleet.hosts["node1"]
    fleet.deploy(1, "no_guard", vllm_api_key="old")
    node.state.joinpath(*secrets.GUARD_FOLLOWS).touch()
    run = fleet.deploy(1, "no_guard", vllm_api_key="new")
    assert run.results == {"node1": "rolled back"} and "still accepts a key" in run.summary("node1")
    assert accepted(node) == ["old"]


def test_a_rotation_that_was_killed_halfway_is_seen(fleet):
    node = fleet.hosts["node1"]
    held = (node.state / secrets.FILE).read_bytes()
    fleet.deploy(1, vllm_api_key="new")
    (node.state / secrets.FILE).unlink()
    (node.state / secrets.FILE).write_bytes(held)
    assert fleet.deploy(1, vllm_api_key="old").results == {"node1": "deployed"} and accepted(node) == ["old"]


def test_a_replica_keeps_running_too(fleet_of):
    fleet = fleet_of(2, PlayedFleet)
    join(fleet, "a", *fleet.hosts)
    head = fleet.hosts["node1"]
    fleet.deploy(1, "thinks", vllm_api_key="old")
    pid = head.debug()["pid"]
    for result in ("deployed", "unchanged"):
        assert fleet.deploy(1, "thinks", vllm_api_key="new").results == dict.fromkeys(fleet.hosts, result)
    assert (accepted(head), head.debug()["pid"]) == (["new"], pid)


@pytest.mark.parametrize("listed", ["old", ["old", "new"]])
def test_a_rollback_from_an_older_inventory_brings_no_key_back(fleet, listed):
    fleet.deploy(2, vllm_api_key="new")
    run = fleet.play("rollback", vllm_api_key=listed)
    assert run.results == {"node1": "restored"} and "Only a deploy adds one" in run.summary("node1")
    assert (accepted(fleet.hosts["node1"]), fleet.versions()) == (["new"], ["1"])


def test_a_renewed_certificate_counts_as_a_rotation(fleet_of, tmp_path):
    fleet, file = fleet_of(1, SimulatedFleet), tmp_path / "authorities.pem"
    for version, text in ((1, "old"), (2, "old"), (2, "new")):
        file.write_text(text)
        assert fleet.deploy(version, vllm_args={"ssl_ca_certs": str(file)}).results == {"node1": "deployed"}
    assert "vllm_rollback_to" in fleet.play("rollback").summary("node1") and fleet.versions() == ["2"]
