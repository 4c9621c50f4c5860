from ipaddress import IPv4Network

import pytest

from tools.commands import ToolError
from tools.lab import cgroups, names, network, system


@pytest.mark.parametrize(
    ("routed", "chosen"),
    [
        ([], "10.213.0.0/24"),
        (["10.213.0.0/24", "10.213.1.7/32"], "10.213.2.0/24"),
        (["10.0.0.0/8"], "172.29.0.0/24"),
        (["10.0.0.0/8", "172.16.0.0/12", "192.168.128.0/23"], "192.168.130.0/24"),
        (["0.0.0.0/1", "128.0.0.0/1"], "10.213.0.0/24"),
    ],
)
def test_subnet_avoids_what_the_host_routes(routed, chosen):
    assert network.free_subnet(map(IPv4Network, routed)) == IPv4Network(chosen)


def test_no_free_subnet_is_refused():
    with pytest.raises(ToolError, match="already routes all of"):
        network.free_subnet(map(IPv4Network, ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]))


def test_the_last_node_has_an_address_and_a_legal_link_name():
    last, subnet = names.Node(names.MOST_NODES), IPv4Network("10.213.0.0/24")
    assert last.address(subnet) in subnet.hosts()
    assert len(last.link) <= 15


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["cgroup.controllers", "cgroup.procs"], {"": "."}),
        (["systemd/cgroup.procs", "cpu/cgroup.procs"], {"name=systemd": "systemd"}),
        (["systemd/cgroup.procs", "unified/cgroup.procs"], {"name=systemd": "systemd", "": "unified"}),
        (["cpu/cgroup.procs"], {}),
    ],
    ids=["version 2", "version 1", "hybrid", "none for systemd"],
)
def test_cgroup_hierarchies(tmp_path, files, expected):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert cgroups.hierarchies(tmp_path) == {label: tmp_path / path for label, path in expected.items()}


def test_a_pattern_finds_neither_other_nodes_nor_other_checkouts(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    first, tenth = (tmp_path / "machine.slice" / f"{names.Node(number).machine}.scope" for number in (1, 10))
    for group in (first / "payload", tenth, tmp_path / "fleetops-lab-notours0-1.scope"):
        group.mkdir(parents=True)
    assert cgroups.find(names.Node(1).machine) == [first]
    assert set(cgroups.find(f"{names.PREFIX}*")) == {first, tenth}


@pytest.mark.parametrize(
    ("release", "suite"),
    [
        ({"ID": "debian", "VERSION_CODENAME": "trixie"}, "trixie"),
        ({"ID": "linuxmint", "VERSION_CODENAME": "wilma", "UBUNTU_CODENAME": "noble"}, "noble"),
        ({"ID": "fedora", "VERSION_CODENAME": ""}, "bookworm"),
    ],
)
def test_nodes_run_the_hosts_release_where_there_is_one(release, suite):
    assert system.distribution(release)[-1] == suite
