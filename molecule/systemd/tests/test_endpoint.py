"""The real vllm-router in front of node1 and node2. Its host, `gateway`, is node2's machine under another name.

Each test leaves both nodes serving, and in the router.
"""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase

import openai
import pytest

from tests.support import lab
from tests.support.lab import Node, wait_for
from tests.support.traffic import traffic
from tools.lab import access

SCENARIO = Path(__file__).parents[1]
SERVERS = ("node1", "node2")
STATE = "/var/lib/vllm-router"


class Gateway(Node):
    def __init__(self, folder):
        super().__init__("node2")
        self.inventory, self.key = folder / "hosts.json", access.API_KEY.read_text()
        closing = {"Connection": "close"}  # none is to outlive a reboot
        self.http = openai.DefaultHttpxClient(trust_env=False, base_url=self.url(8080), timeout=30, headers=closing)

    def run(self, playbook, nodes, succeeds=True, servers=None, **variables):
        """`servers` has further variables, by host."""
        own = {"ansible_host": self.name, "ansible_user": "deployer", "ansible_become": True}
        own.update(ansible_ssh_common_args=f"-F {access.SSH_CONFIG}", ansible_control_path="%(directory)s/%%C")
        own.update(ansible_python_interpreter="/usr/bin/python3", vllm_router_listen="0.0.0.0")
        hosts = {name: {"vllm_router_host": "gateway", "vllm_address": access.addresses()[name]} for name in SERVERS}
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
        """The stand-in never closes an idle connection, and a drain would wait for the router's."""
        return self.run("deploy.yml", nodes, **{"vllm_drain_timeout": 3, **variables})

    def ask(self, path, body=None, key=None):
        headers = {} if key == "" else {"Authorization": f"Bearer {key or self.key}"}
        return self.http.request("GET" if body is None else "POST", path, json=body, headers=headers)

    def workers(self):
        return sorted(self.ask("/list_workers").json()["urls"])

    def answering(self):
        """The process ids of the servers that get requests."""
        return {self.ask("/debug").json()["pid"] for __ in range(6)}

    def start(self):
        return self.host.check_output("systemctl show --value --property InvocationID vllm-router")


def urls(*names):
    return [Node(name).url() for name in names]


def pids(*names):
    return {Node(name).pid() for name in names}


def changes(output):
    return sum(map(int, re.findall(r" changed=(\d+)", output)))


def streams(gateway):
    """Each outcome is True for a whole answer, or else what went wrong. Each stream takes 0.4 s."""
    body = {"model": "fake", "prompt": "Hello", "max_tokens": 8, "stream": True, "seconds_per_token": 0.05}
    headers = {"Authorization": f"Bearer {gateway.key}"}

    def request():
        answer = gateway.http.post("/v1/completions", json=body, headers=headers)
        return (answer.text.count('"text"') == 8 and "[DONE]" in answer.text) or answer.text

    return traffic(request)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    gateway = Gateway(tmp_path_factory.mktemp("router"))
    gateway.first_output = gateway.apply()
    yield gateway
    gateway.apply(vllm_router_state="absent")
    left = gateway.host.run("ls -d %s /etc/systemd/system/{,*/}vllm-router*; pgrep -f 'keeper[.]py'", STATE).stdout
    assert left == ""


def test_the_router_answers_from_every_member_whatever_the_limit(gateway):
    assert "node1 in, node2 in" in gateway.first_output and "/v1/completions is answered" in gateway.first_output
    assert gateway.answering() == pids(*SERVERS)


@pytest.mark.parametrize("key", ["", "wrong"])
def test_no_route_is_open_without_the_key(gateway, key):
    for path in ("/v1/models", "/debug", "/workers", "/health"):
        assert gateway.ask(path, key=key).status_code == 401, path
    body = {"model": "fake", "prompt": "Hello", "query": "Hello", "documents": ["Hello"]}  # it is parsed first
    for path in ("/v1/completions", "/v1/rerank", f"/remove_worker?url={urls('node1')[0]}", "/add_worker?url=none"):
        assert gateway.ask(path, body, key).status_code == 401, path
    assert gateway.workers() == urls(*SERVERS)


def test_the_key_is_in_one_file_of_roots_and_only_one_port_is_open(gateway):
    host = gateway.host
    shown = host.check_output("ps axeww -o args | grep keeper; systemctl cat vllm-router; journalctl -u vllm-router")
    assert "keeper.py" in shown and gateway.key not in shown
    assert host.check_output("grep -rlF -e %s %s /run/vllm-router", gateway.key, STATE) == f"{STATE}/settings.json"
    assert host.check_output("stat -c '%U %a' " + f"{STATE}/settings.json") == "root 400"
    assert "root" not in {process.user for process in host.process.filter(comm="python") if "keeper" in process.args}
    listening = [line.split()[3] for line in host.check_output("ss -Hltnp").splitlines() if '"python"' in line]
    assert len(listening) == 3 and [each for each in listening if "127.0.0.1:" not in each] == ["0.0.0.0:8080"]
    verdict = host.run("systemd-analyze verify /etc/systemd/system/vllm-router.service")
    assert (verdict.rc, verdict.stdout + verdict.stderr) == (0, "")


def test_what_is_out_stays_out_across_a_restart_and_a_rerun(gateway):
    gateway.move("take_out", ["node1"])
    assert gateway.answering() == pids("node2")
    gateway.host.check_output("systemctl restart vllm-router")
    start = gateway.start()
    output = gateway.apply()
    assert changes(output) == 0 and "node1 out, node2 in" in output and "node1 is out of the router" in output
    assert gateway.answering() == pids("node2")
    gateway.move("put_back", ["node1"])
    assert (gateway.answering(), gateway.start()) == (pids(*SERVERS), start)


def test_a_worker_that_is_not_a_member_is_removed_again(gateway):
    assert gateway.ask("/add_worker?url=http://127.0.0.1:8000", {}).status_code == 200
    wait_for(lambda: gateway.workers() == urls(*SERVERS), "the stray worker to go", 10)


def test_a_request_that_a_server_fails_reaches_no_other(gateway):
    def failures():
        logs = (Node(name).host.check_output("journalctl --sync; journalctl -u vllm -o cat") for name in SERVERS)
        return sum(log.count("TypeError") for log in logs)

    before, fatal = failures(), {"model": "fake", "prompt": "Hello", "max_tokens": 1, "seconds_per_token": "x"}
    assert gateway.ask("/v1/completions", fatal).status_code >= 500
    wait_for(lambda: failures() > before, "the failure in a log", 10)
    assert failures() == before + 1


@pytest.mark.long
def test_all_hosts_move_at_once_and_a_second_time_changes_nothing(gateway):
    for move, expected in (("take_out", []), ("put_back", urls(*SERVERS))):
        assert changes(gateway.move(move)) == 2
        assert gateway.workers() == expected
        assert changes(gateway.move(move)) == 0


@pytest.mark.long
def test_a_rolling_deploy_loses_no_request(gateway):
    before = pids(*SERVERS)
    with streams(gateway) as outcomes:
        gateway.deploy(vllm_force_restart=True)
    print(f"{len(outcomes)} streams")
    assert len(outcomes) > 50 and set(outcomes) == {True}
    assert gateway.answering() == pids(*SERVERS) and not before & pids(*SERVERS)


@pytest.mark.long
def test_a_restart_in_mid_rollout_forgets_nothing_and_cuts_no_stream(gateway):
    """The hook itself fails unless the restarted router has exactly the other server."""
    start, hook = gateway.start(), SCENARIO / "tasks" / "restart_router.yml"
    with streams(gateway) as outcomes:
        gateway.deploy(vllm_force_restart=True, vllm_before_drain_tasks=hook)
    lost = [outcome for outcome in outcomes if outcome is not True]
    print(f"{len(outcomes)} streams, {len(lost)} refused")
    assert [each for each in lost if "Connection refused" not in repr(each)] == []  # while the port is closed
    assert len(outcomes) - len(lost) > 50
    assert gateway.answering() == pids(*SERVERS) and gateway.start() != start


@pytest.mark.long
def test_after_a_reboot_it_serves_without_a_member_that_is_down_and_then_takes_it(gateway):
    node1 = Node("node1")
    node1.host.check_output("systemctl stop vllm")
    lab.control("reboot", gateway.name)
    wait_for(lambda: gateway.host.service("vllm-router").is_running, "the router", 60)
    wait_for(lambda: gateway.workers() == urls("node2"), "node2 to be taken", 60)
    assert gateway.answering() == pids("node2")
    assert "node1 down, node2 in" in gateway.apply()
    refusal = gateway.move("put_back", ["node1"], succeeds=False, vllm_router_member_timeout=3)
    assert f"it cannot use {node1.url()}" in refusal
    node1.host.check_output("systemctl reset-failed vllm; systemctl start vllm")
    wait_for(lambda: gateway.workers() == urls(*SERVERS), "node1 to be taken", 60)


@pytest.mark.long
def test_a_new_port_leaves_no_stale_worker_and_a_revert_returns_to_the_old_one(gateway):
    moved, start = {"node1": {"vllm_port": 8001}}, gateway.start()
    assert "The router keeps the first" in " ".join(gateway.apply(servers=moved).split())
    assert gateway.workers() == urls(*SERVERS)
    broken = {"PYTHONPATH": "/opt/stand-in", "FAKE_FAULTS": "nonsense"}
    gateway.deploy(["node1"], servers=moved, vllm_env=broken, succeeds=False)
    assert (gateway.workers(), gateway.answering()) == (urls(*SERVERS), pids(*SERVERS))
    gateway.deploy(["node1"], servers=moved)
    assert gateway.workers() == [Node("node1").url(8001), *urls("node2")]
    gateway.deploy(["node1"])
    assert (gateway.workers(), gateway.start()) == (urls(*SERVERS), start)


@pytest.mark.long
def test_a_change_of_members_restarts_nothing(gateway):
    start = gateway.start()
    assert "node2 is no head" in gateway.apply(servers={name: {"vllm_replica": "a"} for name in SERVERS})
    assert gateway.workers() == urls(*SERVERS)
    gateway.apply(servers={"node1": {"vllm_router_host": ""}})
    assert gateway.workers() == urls("node2")
    gateway.apply()
    assert (gateway.workers(), gateway.start()) == (urls(*SERVERS), start)


@pytest.mark.long
def test_a_stopped_router_learns_at_its_start_what_was_taken_out(gateway):
    gateway.host.check_output("systemctl stop vllm-router")
    assert "is not running" in gateway.move("take_out", ["node1"])
    gateway.apply()
    assert gateway.workers() == urls("node2")
    gateway.move("put_back", ["node1"])


@pytest.mark.long
@pytest.mark.parametrize("victim", ["--oldest", "--newest"])
def test_it_comes_back_when_either_of_its_processes_is_killed(gateway, victim):
    start = gateway.start()
    gateway.host.check_output("kill -9 $(pgrep %s -f 'keeper[.]py')", victim)
    wait_for(lambda: gateway.start() != start and gateway.host.service("vllm-router").is_running, "a restart", 30)
    assert gateway.answering() == pids(*SERVERS)


@pytest.mark.long
@pytest.mark.parametrize("policy", ["random", "power_of_two", "cache_aware", "consistent_hash", "round_robin"])
def test_each_policy_keeps_requests_from_a_server_that_is_out(gateway, policy):
    def tokens():
        return gateway.http.get(f"{urls('node1')[0]}/metrics").text.split()[1]

    def ask(word):
        request = {"model": "fake", "prompt": f"{word} " * 9, "max_tokens": 2, "stream": True, "seconds_per_token": 0.1}
        return gateway.ask("/v1/completions", request).status_code

    def ask_many(words):
        """Several at a time: among idle servers, a policy may always choose the same one."""
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(ask, words)) == {200}

    gateway.apply(vllm_router_policy=policy)
    ask_many(ascii_lowercase)
    gateway.move("take_out", ["node1"])
    before = tokens()
    ask_many(ascii_lowercase)
    assert tokens() == before
    gateway.move("put_back", ["node1"])
    ask_many(ascii_uppercase)  # known prompts may stay with the server that has them cached
    assert tokens() != before


@pytest.mark.long
def test_refusals_and_a_failed_start_leave_the_router_serving(gateway):
    start = gateway.start()
    for variables, message in [
        ({"vllm_api_key": ""}, "without a key"),
        ({"vllm_router_port": 8000}, "Port 8000 is held by"),
        ({"vllm_router_service_name": "vllm"}, "does not belong to the router"),
        ({"vllm_router_state_dir": lab.STATE, "vllm_router_state": "absent"}, "must be the router's alone"),
    ]:
        assert message in gateway.apply(succeeds=False, **variables)
    assert gateway.start() == start
    gateway.host.check_output("cp /usr/bin/python3 /root/python3")
    output = gateway.apply(succeeds=False, vllm_router_python="/root/python3")
    assert "The router did not start. It runs again as it did before." in output
    assert gateway.answering() == pids(*SERVERS)


@pytest.mark.long
def test_each_key_of_a_list_passes_the_router(gateway):
    keys = [gateway.key, "a-further-key"]
    gateway.deploy(vllm_api_key=keys)
    gateway.apply(vllm_api_key=keys)
    assert [gateway.ask("/v1/models", key=key).status_code for key in (*keys, "another")] == [200, 200, 401]
    gateway.apply()
    gateway.deploy()


@pytest.mark.long
def test_a_first_deploy_may_come_before_or_after_the_router(gateway):
    gateway.apply(vllm_router_state="absent")
    assert "gateway has no router yet" in gateway.deploy(["node1"], vllm_force_restart=True).output
    assert not gateway.host.file(STATE).exists
    for name in SERVERS:
        Node(name).host.check_output("systemctl stop vllm")
    assert "node1 down, node2 down" in gateway.apply()
    time.sleep(4)  # longer than vllm-router would wait for a first worker
    assert gateway.ask("/v1/models").status_code == 503
    gateway.deploy()
    assert gateway.answering() == pids(*SERVERS)
