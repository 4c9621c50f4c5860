"""Each test starts from three nodes that serve, and leaves them serving, until the last three take one each."""

import json
import socket
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support import lab, released
from tests.support.lab import NODES, STATE, Node, wait_for
from tools.layout import CHECKOUT

SCENARIO = Path(__file__).parents[1]
ROOT = "/opt/stand-in/vllm"


def deploy(nodes=NODES, **variables):
    return lab.run_playbook("deploy.yml", nodes, [SCENARIO / "inventory"], **variables)


def debug(node):
    """How the stand-in was started, or None while it does not answer."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{node.url()}/debug", None, 5) as page:
            return json.load(page)
    except OSError:
        return None


def serving(node, instead_of=None):
    """Waits for a server, other than the process `instead_of`."""
    return wait_for(
        lambda: (found := debug(node)) and found["pid"] != instead_of and found, f"{node.name} to serve", 90
    )


def is_alive(node, pid):
    return node.host.file(f"/proc/{pid}").exists


@pytest.fixture
def node():
    node = Node("node1")
    node.host.check_output("systemctl reset-failed vllm")  # earlier tests' restarts count towards the limit
    return node


def test_the_deploy_went_through_sudo_and_left_nothing_to_its_user(node):
    assert "deployer : " in node.host.check_output("journalctl --identifier sudo --output cat")
    assert node.host.check_output("find %s %s /etc/systemd -user deployer", STATE, ROOT) == ""
    assert node.host.process.get(pid=node.pid()).user == "vllm"


def test_systemd_analyze_has_nothing_to_say_about_the_unit(node):
    verdict = node.host.run("systemd-analyze verify /etc/systemd/system/vllm.service")
    assert (verdict.rc, verdict.stdout + verdict.stderr) == (0, "")


def test_the_server_survives_a_reboot(node):
    release, boot = node.release(), node.host.file("/proc/sys/kernel/random/boot_id").content
    lab.control("reboot", node.name)
    assert node.host.file("/proc/sys/kernel/random/boot_id").content != boot
    assert serving(node)["env"]["FLEETOPS_VLLM_RELEASE"] == release
    deploy([node.name]).expect(succeeded=True, node1="unchanged")


def test_a_deliberate_stop_stays_stopped_and_takes_its_workers_along(node):
    worker = serving(node)["worker"]
    node.host.check_output("systemctl stop vllm")
    assert not is_alive(node, worker)
    # A unit that is going to restart is `activating`, or has a job.
    assert node.unit("ActiveState") in ("inactive", "failed")
    assert (node.unit("Job"), debug(node)) == ("", None)
    node.host.check_output("systemctl start vllm")
    serving(node)


def test_an_engine_that_exits_with_0_is_restarted_without_its_old_workers(node):
    env = {"PYTHONPATH": "/opt/stand-in", "FAKE_FAULTS": "stubborn_worker die_on_n"}
    node.host.check_output("systemd-run --unit bystander --uid vllm sleep infinity")
    replaced = serving(node)
    deploy([node.name], vllm_env=env).expect(succeeded=True, node1="deployed")
    assert not is_alive(node, replaced["worker"])
    before = serving(node)

    with pytest.raises(openai.APIConnectionError):
        node.client().completions.create(model="fake", prompt="Hello", n=2)

    assert serving(node, instead_of=before["pid"])["pid"] == node.pid()
    assert node.unit("NRestarts") == "1"
    assert not is_alive(node, before["worker"])
    assert node.host.service("bystander").is_running
    node.host.check_output("systemctl stop bystander")


@pytest.mark.long
def test_a_reinstalled_package_is_not_served_under_the_releases_name(node, tmp_path):
    packs = [write_parts(tmp_path / "parts", "patched")]
    deploy([node.name], vllm_packs=packs).expect(succeeded=True, node1="deployed")
    node.host.check_output("rm %s/part_*.py", ROOT)

    lab.control("reboot", node.name)

    wait_for(lambda: node.unit("ActiveState") == "failed", "the launcher to refuse", 90)
    assert debug(node) is None
    assert "part_0.py" in node.host.check_output("journalctl --sync; journalctl --boot --unit vllm")
    repair = deploy([node.name], vllm_packs=packs)
    assert repair.status == 0, repair.output
    assert parts(node) == ["patched"] * 10


def write_parts(folder, text):
    steps = [{"copy": {"content": f"# {text}\n", "dest": f"vllm/part_{number}.py"}} for number in range(10)]
    folder.mkdir()
    (folder / "pack.yml").write_text(json.dumps({"format": 1, "name": "parts", "description": text, "steps": steps}))
    return folder


def parts(node):
    return node.host.check_output("cat %s/part_?.py", ROOT).replace("# ", "").split()


def test_after_a_power_cut_in_mid_commit_the_node_comes_up_on_a_whole_tree(node, tmp_path):
    old, new = ([write_parts(tmp_path / text, text)] for text in ("old", "new"))
    deploy([node.name], vllm_packs=old).expect(succeeded=True, node1="deployed")
    release, files = node.release(), node.checksums("/opt/stand-in")

    with ThreadPoolExecutor() as pool:
        run = pool.submit(deploy, [node.name], vllm_packs=new, ansible_python_interpreter="/opt/trap/python3")
        try:
            wait_for(lambda: run.done() or node.host.file("/run/commit-halted").exists, "the commit")
            assert not run.done(), run.result().output
            assert set(parts(node)) == {"old", "new"}
        finally:
            lab.control("unplug", node.name)  # until the controller has given up, so that it cannot help
            run.result()
            lab.control("reboot", node.name)
    run.result().expect(succeeded=False, node1="unreachable")

    assert serving(node)["env"]["FLEETOPS_VLLM_RELEASE"] == release
    assert node.checksums("/opt/stand-in") == files
    deploy([node.name], vllm_packs=new).expect(succeeded=True, node1="deployed")
    assert parts(node) == ["new"] * 10
    deploy([node.name], vllm_packs=new).expect(succeeded=True, node1="unchanged")


@pytest.mark.long
@pytest.mark.parametrize(("budget", "third"), [(0, "held"), (1, "deployed")])
def test_a_node_that_becomes_unreachable_counts_against_the_budget(budget, third):
    pids = {name: Node(name).pid() for name in NODES}
    try:
        run = deploy(
            vllm_args={"max_model_len": 1000 + budget},
            vllm_failure_budget=budget,
            vllm_after_verify_tasks=SCENARIO / "tasks" / "unplug_node2.yml",
            lab_checkout=CHECKOUT,
        )
    finally:
        lab.control("plug", "node2")

    run.expect(succeeded=False, node1="deployed", node2="unreachable", node3=third)
    assert "node2  unreachable" in run.output
    assert Node("node2").pid() == pids["node2"]
    assert (Node("node3").pid() == pids["node3"]) == (third == "held")


def test_a_dropped_connection_during_a_long_load_costs_nothing(node):
    env = {"PYTHONPATH": "/opt/stand-in", "FAKE_FAULTS": "slow_start=8"}
    before = node.pid()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(deploy, [node.name], vllm_env=env)
        wait_for(lambda: run.done() or node.pid() not in (0, before), "the new server")
        started = node.pid()
        sessions = node.host.process.filter(user="deployer", comm="sshd")
        node.host.check_output(f"kill {' '.join(str(each.pid) for each in sessions)}")
    assert "the connection was lost" in run.result().expect(succeeded=True, node1="deployed").output
    assert node.pid() == started


def test_a_vendors_unit_of_the_same_name_is_left_alone(node):
    vendors = "/usr/lib/systemd/system/theirs.service"
    node.host.check_output("printf '[Service]\\nExecStart=sleep infinity\\n' > %s && systemctl start theirs", vendors)
    run = deploy([node.name], vllm_service_name="theirs").expect(succeeded=False, node1="failed")
    assert "systemd/system/theirs.service exists, and does not belong" in run.nodes["node1"]["summary"]
    assert node.host.service("theirs").is_running and node.pid()
    assert not node.host.file("/etc/systemd/system/theirs.service").exists


def test_a_read_only_site_folder_is_found_before_the_stop(node, tmp_path):
    pid = node.pid()
    node.host.check_output("mount --bind -o ro /opt/stand-in /opt/stand-in")
    try:
        run = deploy([node.name], vllm_packs=[write_parts(tmp_path / "parts", "never")])
    finally:
        node.host.check_output("umount /opt/stand-in")
    assert f"{ROOT} is read-only" in run.expect(succeeded=False, node1="failed").nodes["node1"]["summary"]
    assert node.pid() == pid


def test_an_interpreter_that_the_sandbox_hides_is_found_before_the_stop(node):
    pid = node.pid()
    node.host.check_output("cp -L /usr/bin/python3 /var/tmp/python3 && ln -sf /var/tmp/python3 /opt/python3")
    node.host.check_output("runuser -u vllm -- /opt/python3 -c pass")
    run = deploy([node.name], vllm_python="/opt/python3").expect(succeeded=False, node1="failed")
    assert "a /tmp and /var/tmp of its own" in run.output
    assert node.pid() == pid
    assert "rehearsal" not in node.host.check_output("systemctl list-units --all")


def test_another_port_beyond_loopback_reverts_a_server_of_one_machine(node):
    run = deploy([node.name], vllm_env={"PYTHONPATH": "/opt/stand-in", "FAKE_FAULTS": "second_port"})
    assert "The server also listens on 0.0.0.0 port" in run.expect(succeeded=False, node1="rolled back").output


def test_a_release_that_fills_the_state_disk_is_reverted():
    node, small = Node("node2"), {"vllm_state_dir": "/srv/small", "vllm_service_manager": "process"}
    lab.run_playbook("remove.yml", [node.name], [SCENARIO / "inventory"]).expect(succeeded=True, node2="removed")
    node.host.check_output("mkdir -p /srv/small && mount -t tmpfs -o size=300m small /srv/small")
    good = deploy([node.name], **small).expect(succeeded=True, node2="deployed")
    env = {"PYTHONPATH": "/opt/stand-in", "FAKE_FAULTS": "fill_disk nonsense"}
    deploy([node.name], vllm_env=env, **small).expect(succeeded=False, node2="rolled back")
    assert serving(node)["env"]["FLEETOPS_VLLM_RELEASE"] == good.nodes["node2"]["release"]


def test_upgrading_the_collection_restarts_no_unit_and_adds_the_real_paths_to_it(tmp_path):
    node, inventories = Node("node3"), [SCENARIO / "inventory"]
    lab.run_playbook("remove.yml", [node.name], inventories).expect(succeeded=True, node3="removed")
    assert not node.host.file("/etc/systemd/system/vllm.service.d").exists
    model = node.host.check_output("ls -d /models/*")
    node.host.check_output("ln -sfn %s /srv/linked", model)
    old = released.checkout(tmp_path) / "deploy.yml"
    lab.run_playbook(old, [node.name], inventories, old.parent, vllm_model="/srv/linked").expect(True, node3="deployed")
    pid = node.pid()

    deploy([node.name], vllm_model="/srv/linked").expect(succeeded=True, node3="unchanged")

    interpreter = node.host.check_output("readlink -f /proc/%s/exe", str(pid))
    assert {model, interpreter} <= set(node.unit("RequiresMountsFor").split())
    assert node.pid() == pid
    log = lab.run_playbook("logs.yml", [node.name], inventories, vllm_log_lines=2).nodes["node3"]["log"]
    assert log.splitlines()[-1].startswith("INFO loading the model") and len(log.splitlines()) == 2


def test_a_second_server_is_restarted_when_it_hangs_and_outlives_the_first_ones_account(node):
    def remove(**variables):
        lab.run_playbook("remove.yml", [node.name], [SCENARIO / "inventory"], **variables).expect(True, node1="removed")

    def second_pid():
        return int(node.host.check_output("systemctl show --value --property MainPID second"))

    second = {"vllm_state_dir": "/var/lib/second", "vllm_service_name": "second", "vllm_port": 8001}
    second["vllm_env"] = {"PYTHONPATH": "/opt/second"}
    node.host.check_output("cp -r /opt/stand-in /opt/second && rm -f /opt/second/vllm/.fleetops-vllm.json")
    first = node.pid()
    deploy([node.name], vllm_hang_timeout=2, **second).expect(succeeded=True, node1="deployed")

    frozen = second_pid()
    node.host.check_output("kill -STOP %s", str(frozen))
    with socket.create_connection((urllib.parse.urlsplit(node.url()).hostname, 8001)):
        wait_for(lambda: second_pid() not in (0, frozen), "the hung server's restart", 60)
    assert "past vllm_hang_timeout" in node.host.check_output("journalctl --unit second --output cat")
    assert node.pid() == first

    pid = second_pid()
    remove()
    assert second_pid() == pid and node.host.user("vllm").exists
    node.host.check_output("systemd-run --unit bystander --uid vllm sleep infinity")
    run = lab.run_playbook("remove.yml", [node.name], [SCENARIO / "inventory"], **second).expect(False, node1="failed")
    assert "another process runs as it. End that process" in run.nodes["node1"]["summary"]
    node.host.check_output("systemctl stop bystander")
    remove(**second)
    assert not node.host.user("vllm").exists
