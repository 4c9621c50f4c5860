"""The router in front of node1 and node2. Its host, `gateway`, is node2's machine under another name.

Each test leaves both nodes serving, and in the router.
"""

import hashlib
import itertools
import json
import re
import ssl
import subprocess
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support import certificates, lab, released
from tests.support.lab import Node, wait_for
from tests.support.traffic import traffic
from tools.lab import access

SCENARIO = Path(__file__).parents[1]
SERVERS = ("node1", "node2")
STATE = "/var/lib/vllm-router"
STREAM = {"model": "fake", "prompt": "Hello", "max_tokens": 8, "stream": True, "seconds_per_token": 0.05}


class Gateway(Node):
    def __init__(self, folder):
        super().__init__("node2")
        self.inventory, self.key = folder / "hosts.json", access.API_KEY.read_text()
        self.members = SERVERS
        closing = {"Connection": "close"}  # none is to outlive a reboot
        self.http = httpx.Client(trust_env=False, base_url=self.url(8080), timeout=120, headers=closing, verify=False)

    def run(self, playbook, nodes, succeeds=True, servers=None, **variables):
        """`servers` has further variables, by host."""
        own = {"ansible_host": self.name, "ansible_user": "deployer", "ansible_become": True}
        own.update(ansible_ssh_common_args=f"-F {access.SSH_CONFIG}", ansible_control_path="%(directory)s/%%C")
        own.update(ansible_python_interpreter="/usr/bin/python3", vllm_router_listen="0.0.0.0")
        hosts = {name: {"vllm_address": access.addresses()[name]} for name in lab.NODES}
        for name in self.members:
            hosts[name]["vllm_router_host"] = "gateway"
        for name, more in (servers or {}).items():
            hosts[name].update(more)
        self.inventory.write_text(json.dumps({"all": {"hosts": {**hosts, "gateway": own}}}))
        run = lab.run_playbook(playbook, nodes, [SCENARIO / "inventory", self.inventory], **variables)
        assert (run.status == 0) == succeeds and self.key not in run.output, run.output
        return run

    def apply(self, **variables):
        return self.run("router.yml", ["gateway"], **variables).output

    def move(self, move, nodes=SERVERS, **variables):
        return self.run(SCENARIO / "playbooks" / "move_member.yml", nodes, move=move, **variables).output

    def deploy(self, nodes=SERVERS, **variables):
        return self.run("deploy.yml", nodes, **variables)

    def ask(self, path, body=None, key=None):
        headers = {} if key == "" else {"Authorization": f"Bearer {key or self.key}"}
        return self.http.request("GET" if body is None else "POST", path, json=body, headers=headers)

    def answering(self, ports=None):
        """The servers that get requests. The stand-in counts the tokens that it streams."""

        def tokens(name):
            with suppress(httpx.ConnectError):
                return self.http.get(Node(name).url((ports or {}).get(name, 8000)) + "/metrics").text.split()[1]
            return None

        before = {name: tokens(name) for name in self.members}
        assert {self.ask("/v1/completions", {**STREAM, "max_tokens": 1}).status_code for __ in range(6)} == {200}
        return tuple(name for name in self.members if tokens(name) != before[name])

    def start(self, *units):
        shown = "systemctl show --value --property InvocationID "
        return self.host.check_output(shown + " ".join(units or ["vllm-router", "vllm-router-core"]))


def pids(*names):
    return {Node(name).pid() for name in names}


def changes(output):
    return sum(map(int, re.findall(r" changed=(\d+)", output)))


def streams(gateway):
    """Each outcome is True for a whole answer, or else what went wrong. Each stream takes 0.4 s."""

    def request():
        answer = gateway.ask("/v1/completions", STREAM)
        return (answer.text.count('"text"') == 8 and "[DONE]" in answer.text) or answer.text

    return traffic(request)


@contextmanager
def unharmed(gateway):
    """No request may fail meanwhile, and each must reach exactly one server, byte for byte."""
    run, numbers, sent = uuid.uuid4(), itertools.count(), []

    def request():
        number = f"{run}-{next(numbers)}"
        path = f"/v1/completions?n={number}%20"
        body = f'{{ "prompt":"\\u00e9 é {number}",\n"odd": [1e0, {{"strict": true}}], {json.dumps(STREAM)[1:]}'.encode()
        sent.append(hashlib.sha256(path.encode() + body).hexdigest())
        answer = gateway.http.post(path, content=body, headers={"Authorization": f"Bearer {gateway.key}"})
        return (answer.text.count('"text"') == 8 and "[DONE]" in answer.text) or answer.text

    assert request() is True
    with traffic(request, clients=2, most=6000) as outcomes:
        yield
    assert len(outcomes) > 10 and set(outcomes) == {True}
    logs = (Node(name).host.check_output("journalctl --sync; journalctl -u vllm -o cat") for name in gateway.members)
    received = Counter(re.findall(r"REQUEST (\w{64})", "".join(logs)))
    assert {received[each] for each in sent} == {1}
    print(f"{len(outcomes)} streams")


def logging(*faults, **env):
    return {"PYTHONPATH": "/opt/stand-in", "FAKE_FAULTS": " ".join(["log_requests", *faults]), **env}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    gateway = Gateway(tmp_path_factory.mktemp("router"))
    gateway.first_output = gateway.apply()
    yield gateway
    gateway.apply(vllm_router_state="absent")
    left = gateway.host.run("ls -d %s /etc/systemd/system/{,*/}vllm-router*; pgrep -x haproxy", STATE).stdout
    assert left == ""


def test_the_router_answers_from_every_member_whatever_the_limit(gateway):
    assert "node1 in, node2 in" in gateway.first_output and "fake answers" in gateway.first_output
    assert "WARNING" not in gateway.first_output and gateway.answering() == SERVERS


def test_the_key_is_in_one_file_of_roots_and_only_one_port_is_open(gateway):
    host = gateway.host
    assert [gateway.ask("/v1/models", key=key).status_code for key in ("", "wrong")] == [401, 401]
    shown = host.check_output("ps axeww -o args | grep haproxy; systemctl cat vllm-router; journalctl -u vllm-router*")
    assert "haproxy.cfg" in shown and gateway.key not in shown
    assert host.check_output("grep -rlF -e %s %s /run/vllm-router*", gateway.key, STATE) == f"{STATE}/router.json"
    assert set(host.check_output(f"find {STATE} -type f -printf '%u %m\\n'").splitlines()) == {"root 400"}
    assert {process.user for process in host.process.filter(comm="haproxy") if process.ppid != 1} == {"haproxy"}
    listening = [line.split()[3] for line in host.check_output("ss -Hltnp").splitlines() if '"haproxy"' in line]
    assert sorted(listening) == ["0.0.0.0:8080", "127.0.0.1:29000"]
    verdict = host.run("systemd-analyze verify /etc/systemd/system/vllm-router*.service")
    assert (verdict.rc, verdict.stdout + verdict.stderr) == (0, "")


def test_what_is_out_stays_out_across_a_restart_and_a_rerun(gateway):
    gateway.move("take_out", ["node1"])
    assert gateway.answering() == ("node2",)
    gateway.host.check_output("systemctl restart vllm-router")
    start = gateway.start()
    output = gateway.apply()
    assert changes(output) == 0 and "node1 out, node2 in" in output and "node1 is out of the router" in output
    assert gateway.answering() == ("node2",)
    gateway.move("put_back", ["node1"])
    assert (gateway.answering(), gateway.start()) == (SERVERS, start)


@pytest.mark.long
def test_all_hosts_move_at_once_and_a_second_time_changes_nothing(gateway):
    for move, health in (("take_out", 503), ("put_back", 200)):
        assert changes(gateway.move(move)) == 2
        assert gateway.ask("/health").status_code == health
        assert changes(gateway.move(move)) == 0
    assert gateway.answering() == SERVERS


@pytest.fixture
def rearranged(gateway):
    """For a test that chooses other members, keys or TLS."""
    yield gateway
    gateway.apply(vllm_router_state="absent")
    changed, gateway.members, gateway.key = gateway.members, SERVERS, access.API_KEY.read_text()
    gateway.http.base_url = gateway.url(8080)
    gateway.deploy(changed, vllm_batch_size="100%")
    gateway.apply()


@pytest.mark.long
def test_one_server_alone_is_upgraded_reverted_rolled_back_and_rekeyed_and_no_request_fails(rearranged):
    gateway, node, old = rearranged, Node("node1"), rearranged.key
    gateway.members = alone = ("node1",)
    gateway.deploy(alone, vllm_env=logging())
    gateway.apply()
    with unharmed(gateway):
        gateway.deploy(alone, vllm_env=logging(UPGRADE="1")).expect(True, node1="deployed")
        gateway.deploy(alone, vllm_env=logging("nonsense"), succeeds=False).expect(False, node1="rolled back")
        gateway.run("rollback.yml", alone).expect(True, node1="restored")
        pid = node.pid()
        gateway.deploy(alone, vllm_env=logging(), vllm_api_key=[old, "the-next-key"]).expect(True, node1="deployed")
        gateway.key = "the-next-key"
        gateway.deploy(alone, vllm_env=logging(), vllm_api_key=[gateway.key]).expect(True, node1="deployed")
    assert node.pid() == pid
    assert {gateway.ask(url + "/v1/models", key=old).status_code for url in ("", node.url())} == {401}


@pytest.mark.long
def test_the_routers_and_a_servers_certificate_are_renewed_and_no_request_fails(rearranged, tmp_path):
    gateway, node = rearranged, Node("node1")
    gateway.members = alone = ("node1",)
    flags = {"ssl_certfile": "/etc/vllm.pem", "ssl_keyfile": "/etc/vllm.pem"}

    def renew(name):
        own, servers = (certificates.issue(tmp_path / name / whose) for whose in ("router", "server"))
        both = Path(servers["ssl_certfile"]).read_text() + Path(servers["ssl_keyfile"]).read_text()
        node.host.check_output("printf %%s %s > /etc/vllm.pem", both)
        gateway.deploy(alone, vllm_env=logging(), vllm_args=flags).expect(True, node1="deployed")
        files = {"vllm_router_certificate": own["ssl_certfile"], "vllm_router_private_key": own["ssl_keyfile"]}
        assert "node1 in" in gateway.apply(vllm_args=flags, **files)
        shown = ssl.get_server_certificate((access.addresses()[gateway.name], 8080))
        assert shown == Path(own["ssl_certfile"]).read_text()

    gateway.apply(vllm_router_state="absent")  # so that router.yml itself has to read the server's certificate
    renew("first")
    gateway.http.base_url = gateway.url(8080).replace("http:", "https:")
    with unharmed(gateway):
        renew("second")


@pytest.mark.long
def test_a_node_of_three_is_stopped_rebooted_passed_over_and_started_and_no_request_fails(rearranged):
    gateway, old = rearranged, rearranged.key
    gateway.members, keys = lab.NODES, [old, "the-next-key"]
    gateway.deploy(lab.NODES, vllm_env=logging(), vllm_batch_size="100%")
    gateway.apply()
    with unharmed(gateway):
        gateway.run("stop.yml", ["node3"], vllm_reason="a driver").expect(True, node3="stopped")
        lab.control("unplug", "node3")  # as if it were switched off
        passed = gateway.deploy(lab.NODES, vllm_env=logging(UPGRADE="1"), vllm_api_key=keys)
        passed.expect(True, node1="deployed", node2="deployed", node3="skipped")
        lab.control("reboot", "node3")
        passed = gateway.deploy(lab.NODES, vllm_env=logging(UPGRADE="1"), vllm_api_key=keys)
        passed.expect(True, node1="unchanged", node2="unchanged", node3="skipped")
        assert (Node("node3").pid(), gateway.answering()) == (0, SERVERS)
        gateway.key = keys[1]
        gateway.run("start.yml", ["node3"], vllm_api_key=keys[1:]).expect(True, node3="started")
    assert gateway.answering() == lab.NODES and gateway.ask("/v1/models", key=old).status_code == 401


@pytest.mark.long
def test_a_rolling_deploy_loses_no_request(gateway):
    before = pids(*SERVERS)
    with streams(gateway) as outcomes:
        gateway.deploy(vllm_force_restart=True)
    assert len(outcomes) > 50 and set(outcomes) == {True}
    assert gateway.answering() == SERVERS and not before & pids(*SERVERS)


@pytest.mark.long
def test_a_restart_in_mid_rollout_forgets_nothing_and_cuts_no_stream(gateway):
    """The hook itself fails unless the restarted router has exactly the other server."""
    start, hook = gateway.start(), SCENARIO / "tasks" / "restart_router.yml"
    with streams(gateway) as outcomes:
        gateway.deploy(vllm_force_restart=True, vllm_before_drain_tasks=hook)
    lost = [outcome for outcome in outcomes if outcome is not True]
    assert [each for each in lost if "Connection refused" not in repr(each)] == []  # while the port is closed
    assert len(outcomes) - len(lost) > 50
    assert gateway.answering() == SERVERS and gateway.start() != start


@pytest.mark.long
def test_after_a_reboot_it_serves_without_a_member_that_is_down_and_then_takes_it(gateway):
    node1 = Node("node1")
    node1.host.check_output("systemctl stop vllm")
    lab.control("reboot", gateway.name)
    wait_for(lambda: gateway.host.service("vllm-router").is_running, "the router", 60)
    assert gateway.answering() == ("node2",)
    assert "node1 down, node2 in" in gateway.apply()
    refusal = gateway.move("put_back", ["node1"], succeeds=False, vllm_router_member_timeout=1)
    assert f"it cannot use {node1.url()}" in refusal
    node1.host.check_output("systemctl reset-failed vllm; systemctl start vllm")
    wait_for(lambda: gateway.answering() == SERVERS, "node1 to be taken", 60)


@pytest.mark.long
def test_a_new_port_leaves_no_stale_member_and_a_revert_returns_to_the_old_one(gateway):
    moved, start = {"node1": {"vllm_port": 8001}}, gateway.start()
    assert "The router keeps the first" in " ".join(gateway.apply(servers=moved).split())
    assert gateway.answering() == SERVERS
    broken = {"PYTHONPATH": "/opt/stand-in", "FAKE_FAULTS": "nonsense"}
    gateway.deploy(["node1"], servers=moved, vllm_env=broken, succeeds=False)
    assert gateway.answering() == SERVERS
    gateway.deploy(["node1"], servers=moved)
    assert gateway.answering({"node1": 8001}) == SERVERS
    gateway.deploy(["node1"])
    assert (gateway.answering(), gateway.start()) == (SERVERS, start)


@pytest.mark.long
def test_a_change_of_members_or_settings_restarts_nothing(gateway):
    start = gateway.start()
    assert "node2 is no head" in gateway.apply(servers={name: {"vllm_replica": "a"} for name in SERVERS})
    assert gateway.answering() == SERVERS
    gateway.apply(servers={"node1": {"vllm_router_host": ""}}, vllm_router_stop_timeout=5, vllm_router_policy="random")
    assert gateway.answering() == ("node2",)
    assert changes(gateway.apply()) == 1
    assert (gateway.answering(), gateway.start()) == (SERVERS, start)


@pytest.mark.long
def test_a_stopped_router_learns_at_its_start_what_was_taken_out(gateway):
    gateway.host.check_output("systemctl stop vllm-router")
    assert "is not running" in gateway.move("take_out", ["node1"])
    gateway.apply()
    assert gateway.answering() == ("node2",)
    gateway.move("put_back", ["node1"])


@pytest.mark.long
@pytest.mark.parametrize("victim", ["--oldest", "--newest"])
@pytest.mark.parametrize(("unit", "file"), [("vllm-router", "haproxy.cfg"), ("vllm-router-core", "core.cfg")])
def test_it_comes_back_when_any_of_its_processes_is_killed(gateway, unit, file, victim):
    start = gateway.start(unit)
    gateway.host.check_output("kill -9 $(pgrep %s -f %s)", victim, f"^/usr/sbin/haproxy .*/{file}")
    wait_for(lambda: gateway.start(unit) != start and gateway.host.service(unit).is_running, "a restart", 30)
    assert gateway.answering() == SERVERS


@pytest.mark.long
def test_refusals_leave_the_router_serving(gateway):
    start = gateway.start()
    for variables, message in [
        ({"vllm_api_key": ""}, "without a key"),
        ({"vllm_router_port": 8000}, "Port 8000 is held by"),
        ({"vllm_router_service_name": "vllm"}, "does not belong to the router"),
        ({"vllm_router_state_dir": lab.STATE, "vllm_router_state": "absent"}, "must be the router's alone"),
        ({"vllm_router_certificate": __file__}, "TLS needs vllm_router_private_key"),
    ]:
        assert message in gateway.apply(succeeds=False, **variables)
    assert (gateway.answering(), gateway.start()) == (SERVERS, start)


@pytest.mark.long
def test_a_first_deploy_may_come_before_or_after_the_router(gateway):
    gateway.apply(vllm_router_state="absent")
    assert "gateway has no router yet" in gateway.deploy(["node1"], vllm_force_restart=True).output
    assert not gateway.host.file(STATE).exists
    for name in SERVERS:
        Node(name).host.check_output("systemctl stop vllm")
    assert "node1 down, node2 down" in gateway.apply()
    assert gateway.ask("/v1/models").status_code == 503
    with ThreadPoolExecutor() as pool:
        early = pool.submit(gateway.ask, "/v1/completions", STREAM)
        gateway.deploy()
    assert (early.result().status_code, gateway.answering()) == (200, SERVERS)


@pytest.mark.long
def test_a_running_vllm_router_is_replaced_and_what_was_out_stays_out(gateway, tmp_path):
    former = released.checkout(tmp_path, released.SECOND)
    gateway.apply(vllm_router_state="absent")
    gateway.run(former / "router.yml", ["gateway"], checkout=former)
    gateway.run(former / "molecule/systemd/playbooks/move_member.yml", ["node1"], checkout=former, move="take_out")
    before = pids(*SERVERS)
    assert "still runs vllm-router" in gateway.deploy(["node2"], vllm_force_restart=True, succeeds=False).output
    assert pids(*SERVERS) == before
    assert "node1 out, node2 in" in gateway.apply()
    assert sorted(gateway.host.file(STATE).listdir()) == ["core.cfg", "haproxy.cfg", "parts", "router.json"]
    assert gateway.answering() == ("node2",) and gateway.host.run("pgrep -f 'keeper[.]py'").rc == 1
    gateway.deploy(vllm_force_restart=True)
    assert gateway.answering() == SERVERS


@pytest.mark.long
def test_a_host_without_haproxy_gets_the_distributions_package(gateway, tmp_path):
    """The nodes reach no mirror, so this machine's packages are put into a source on the node."""
    host = gateway.host
    packages = ["haproxy", "python3-apt", "python-apt-common", "distro-info-data"]
    subprocess.run(["apt-get", "download", *packages], cwd=tmp_path, check=True)
    host.check_output("mkdir -p /srv/debs")
    subprocess.run(["scp", "-F", access.SSH_CONFIG, *tmp_path.glob("*.deb"), f"{gateway.name}:/srv/debs"], check=True)
    entry = "dpkg-deb -f $f; echo Filename: $f; stat -c 'Size: %s' $f; echo SHA256: $(sha256sum < $f | cut -c-64); echo"
    host.check_output(f"cd /srv/debs; for f in ./*.deb; do {entry}; done > Packages")
    host.check_output("echo 'deb [trusted=yes] file:/srv/debs ./' > /etc/apt/sources.list")
    gateway.apply(vllm_router_state="absent")
    host.check_output("dpkg --purge haproxy; userdel haproxy; test ! -e /usr/sbin/haproxy")
    assert "node1 in, node2 in" in gateway.apply()
    assert host.package("haproxy").is_installed and gateway.answering() == SERVERS
    assert not (host.service("haproxy").is_running or host.service("haproxy").is_enabled)


@pytest.mark.long
def test_a_router_of_one_haproxy_gets_its_core_from_any_run_and_no_request_fails(gateway, tmp_path):
    former = released.checkout(tmp_path, "799a03d")
    gateway.apply(vllm_router_state="absent")
    gateway.run(former / "router.yml", ["gateway"], checkout=former)
    start = gateway.start("vllm-router")
    with streams(gateway) as outcomes:
        gateway.move("put_back", ["node1"])
        assert gateway.host.service("vllm-router-core").is_running
        gateway.apply()
    assert set(outcomes) == {True} and gateway.start("vllm-router") == start
