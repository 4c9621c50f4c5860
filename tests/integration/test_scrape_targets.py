"""The list for Prometheus follows what the nodes serve."""

import json

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._operations.target import Target
from ansible_collections.fleetops.vllm.plugins.plugin_utils._reports import scrape_targets

from tests.support.pack_files import refusal
from tests.support.played_fleet import PlayedFleet

MINE = {"targets": ["192.0.2.1:9100"]}


def target(address):
    return Target(address, 8000, "r", "d", "c", "m")


@pytest.mark.slow
def test_it_follows_deploys_rollbacks_and_removals_and_forgets_no_node_that_is_ill(tmp_path, monkeypatch, request):
    fleet, file = PlayedFleet(tmp_path, 2, monkeypatch), tmp_path / "vllm.json"
    request.addfinalizer(fleet.stop)
    for host in fleet.hosts.values():
        host.variables.update(vllm_prometheus_file=str(file), vllm_prometheus_labels={"vllm_pool": "a", "rack": 2})
    file.write_text("\ufeff" + json.dumps([MINE]))

    def listed(label):
        mine, *ours = json.loads(file.read_text("utf-8-sig"))
        assert mine == MINE
        return [entry["labels"][label] for entry in ours]

    fleet.deploy(1, check_mode=True)
    assert listed("vllm_node") == []
    run = fleet.deploy(1, vllm_label="one")
    assert listed("vllm_release") == [node["release"] for node in run.data["nodes"].values()]
    assert json.loads(file.read_text())[1]["targets"] == [f"127.0.0.1:{fleet.hosts['node1'].port}"]
    assert len(set(listed("vllm_configuration"))) == 1 and listed("rack") == ["2", "2"]
    fleet.deploy(2, vllm_label="two", limit=["node2"])
    assert listed("vllm_deploy") == ["one", "two"] and len(set(listed("vllm_configuration"))) == 2
    fleet.play("rollback")
    assert listed("vllm_deploy") == ["one", "one"]

    fleet.hosts["node1"].stop()
    fleet.unreachable.add("node2")
    fleet.play("status")
    assert listed("vllm_node") == ["node1", "node2"]
    assert fleet.play("remove", limit=["node1"], check_mode=True, vllm_prometheus_file=f"{file}.txt").failed
    fleet.play("remove", limit=["node1"])
    assert listed("vllm_node") == ["node2"]


@pytest.mark.parametrize(
    ("listening", "address"), [("0.0.0.0", "node1"), ("::", "node1"), ("192.0.2.7", "192.0.2.7"), ("127.0.0.1", None)]
)
def test_the_address_of_another_machine(listening, address):
    assert scrape_targets.address_of(target(listening), "node1", is_local=False) == address


@pytest.mark.parametrize(
    ("given", "listed"),
    [("gpu-1", "gpu-1:8000"), ("gpu:80", "gpu:80"), ("fd00::1", "[fd00::1]:8000"), ("[::1]:1", "[::1]:1")],
)
def test_an_address_gets_the_servers_port_unless_it_has_one(given, listed):
    assert scrape_targets.entry("node1", target("::"), given, {})["targets"] == [listed]


def test_what_prometheus_could_not_read_is_refused(tmp_path):
    assert "HOST:PORT" in refusal(scrape_targets.entry, "node1", target("::"), "http://gpu/", {})
    assert "'my-rack'" in refusal(scrape_targets.entry, "node1", target("::"), "gpu", {"my-rack": 1})
    assert ".json" in refusal(scrape_targets.update, tmp_path / "vllm.txt", "node1", MINE, False)
    assert "no such folder" in refusal(scrape_targets.update, tmp_path / "no/vllm.json", "node1", MINE, False)
    for content in ('{"other": 1}', "[{"):
        (tmp_path / "vllm.json").write_text(content)
        assert "left as it is" in refusal(scrape_targets.update, tmp_path / "vllm.json", "node1", MINE, False)
        assert (tmp_path / "vllm.json").read_text() == content
