"""Which servers a router has, and where it reaches them. molecule/systemd has the real router."""

import pytest
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible.vars.hostvars import HostVars
from ansible.vars.manager import VariableManager
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._router.roster import Member, Roster
from ansible_collections.fleetops.vllm.plugins.plugin_utils._router.certificates import with_key
from ansible_collections.fleetops.vllm.plugins.plugin_utils._router.members import Routing

from tests.support import certificates

ROUTED = {"vllm_router_host": "gate", "vllm_host": "0.0.0.0"}


def routing(**servers):
    hosts = {"gate": {"ansible_host": "machine"}, **{name: {**ROUTED, **own} for name, own in servers.items()}}
    return Routing({"groups": {"all": list(hosts)}, "hostvars": hosts})


@pytest.mark.parametrize(
    ("variables", "url"),
    [
        ({}, "http://a:8000"),
        ({"ansible_host": "far", "vllm_port": "8001"}, "http://far:8001"),
        ({"ansible_host": "far", "vllm_address": "10.0.0.1"}, "http://10.0.0.1:8000"),
        ({"vllm_command": "vllm serve /m --host 0.0.0.0 --port 8001"}, "http://a:8001"),
        ({"vllm_args": {"ssl_certfile": "/cert"}}, "https://a:8000"),
        ({"vllm_command": "vllm serve /m --ssl-certfile /cert"}, "https://a:8000"),
        ({"vllm_address": "fd00::1"}, "http://[fd00::1]:8000"),
        ({"ansible_host": "machine", "vllm_host": "127.0.0.1"}, "http://127.0.0.1:8000"),
    ],
)
def test_where_a_member_is_reached(variables, url):
    assert routing(a=variables).members("gate") == {"a": Member(url)}


def test_only_heads_that_name_the_router_are_members():
    found = routing(a={"vllm_replica": 0}, b={"vllm_replica": "0"}, c={"vllm_router_host": ""}, d={"vllm_replica": ""})
    assert (found.routers(), list(found.members("gate"))) == (["gate"], ["a", "d"])


def test_another_group_does_not_move_the_head(tmp_path):
    path, loader = tmp_path / "hosts.ini", DataLoader()
    path.write_text("[a]\none vllm_replica=a\ntwo vllm_replica=a\n[gpus:children]\na\n[storage]\ntwo\n")
    inventory = InventoryManager(loader, str(path))
    groups, hostvars = inventory.get_groups_dict(), HostVars(inventory, VariableManager(loader, inventory), loader)
    assert (groups["all"], Routing({"groups": groups, "hostvars": hostvars}).replica("a")) == (
        ["two", "one"],
        ["one", "two"],
    )


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"ansible_host": "a"}, "a and b are both http://a:8000"),
        ({"vllm_address": "b:8000"}, "without a port"),
        ({"vllm_address": "{{ nowhere }}"}, "vllm_address of b uses a variable that the inventory does not define"),
        ({"vllm_port": 70000}, "vllm_port of b is 70000"),
        ({"vllm_address": "fe80::1%x check"}, "without a port"),
        ({"vllm_command": "vllm serve /m --port 1", "vllm_port": 2}, "b: vllm_command has --port 1"),
        ({"vllm_router_host": "gaet"}, "the inventory has no such host"),
    ],
)
def test_what_cannot_work_is_refused(variables, said):
    found = routing(a={}, b=variables)
    with pytest.raises(FleetError, match=said):
        found.members(found.routers()[0])


def test_a_url_has_one_owner():
    roster = Roster("gate", None, {"a": Member("http://a", is_out=True), "b": Member("http://b")})
    assert roster.with_member("renamed", Member("http://b", is_out=True)).members["b"].url is None


def test_the_router_has_the_keys_of_all_members():
    found = routing(a={"vllm_api_key": ["one", "two"]}, b={"vllm_secret_env": {"VLLM_API_KEY": "three"}}, c={})
    assert found.keys("abc") == ["one", "three", "two"]


@pytest.mark.parametrize(
    ("certificate", "key", "said"),
    [
        ("a/cert.pem", "b/key.pem", "is not the key of the first certificate"),
        ("a/key.pem", "a/key.pem", "holds no readable certificate"),
        ("a/cert.pem", "a/cert.pem", "holds no readable key"),
    ],
)
def test_a_certificate_that_cannot_be_served_is_refused(tmp_path, certificate, key, said):
    certificates.issue(tmp_path / "a"), certificates.issue(tmp_path / "b")
    with pytest.raises(FleetError, match=said):
        with_key((tmp_path / certificate).read_text(), (tmp_path / key).read_bytes())


def test_a_member_that_listens_only_on_another_machines_loopback_is_refused():
    with pytest.raises(FleetError, match="where the router on gate cannot reach it"):
        routing(a={"vllm_host": "127.0.0.1"}).members("gate")
