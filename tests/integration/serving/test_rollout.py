"""The playbooks themselves, over several nodes."""

import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import compiled, processes

from tests.support.fleet import Run, free_port, release_pack, wait_for
from tools import environments

pytestmark = pytest.mark.slow


def packs(fleet, version, faults=""):
    return [release_pack(fleet.folder / "packs" / version / "release", faults, version)]


def pids(fleet):
    return [host.debug()["pid"] for host in fleet.hosts.values()]


def hooks(fleet):
    """Variables for hooks that note their calls, and the file in which they do."""
    log, variables = fleet.folder / "balancer", {}
    for variable, word in (("vllm_before_drain_tasks", "out"), ("vllm_after_verify_tasks", "in")):
        variables[variable] = str(fleet.folder / f"{word}.yml")
        task = f"- ansible.builtin.raw: echo {word} {{{{ inventory_hostname }}}} >> {log}\n"
        (fleet.folder / f"{word}.yml").write_text(task)
    return log, variables


@pytest.mark.parametrize("core", [None, pytest.param("core-oldest", marks=pytest.mark.long)])
def test_deploy_upgrade_fail_and_roll_back(fleet_of, core):
    fleet = fleet_of(3)
    if core:
        fleet.programs = environments.programs(core)
    first, second, bad = packs(fleet, "1"), packs(fleet, "2"), packs(fleet, "3", "nonsense")
    predicted = fleet.run("deploy", "--check", "--diff", vllm_packs=first)
    assert (predicted.status, set(predicted.results.values())) == (0, {"would change"})
    assert "+RELEASE = '1'" in predicted.output
    assert not any(host.state.exists() for host in fleet.hosts.values())

    deployed = fleet.run("deploy", vllm_packs=first, vllm_batch_size="2", vllm_label="one")
    assert (deployed.status, set(deployed.results.values())) == (0, {"deployed"})
    assert deployed.output.count("TASK [Drain, stop, commit, start and verify]") == 2
    assert [word for word in ("included:", "skipping:", "Plan the", "Validating") if word in deployed.output] == []
    kept = compiled.read(str(fleet.hosts["node1"].state / compiled.NAME))
    assert {"stage", "calls"} <= {name.rpartition("._operations.")[2] for name in kept}
    before = pids(fleet)
    again = fleet.run("deploy", "-vvv", vllm_packs=first)
    assert (again.status, set(again.results.values()), pids(fleet)) == (0, {"unchanged"}, before)
    assert again.output.count("Using module file") == len(fleet.hosts)

    log, variables = hooks(fleet)
    failed = fleet.run("deploy", vllm_packs=bad, vllm_batch_size=3, **variables)
    assert (failed.status, failed.results) == (2, {"node1": "rolled back", "node2": "held", "node3": "held"})
    assert "Check known_answer failed" in failed.data["nodes"]["node1"]["summary"]
    assert "node2  held" in failed.output
    assert (pids(fleet)[1:], log.read_text()) == (before[1:], "out node1\nin node1\n")

    assert fleet.run("deploy", "-l", "node2", vllm_packs=second).results == {"node2": "deployed"}
    before = pids(fleet)
    undone = fleet.run("rollback")
    assert (undone.status, undone.results) == (0, {"node1": "unchanged", "node2": "restored", "node3": "unchanged"})
    assert undone.data["nodes"]["node2"]["release"] == deployed.data["nodes"]["node2"]["release"]
    assert pids(fleet)[::2] == before[::2]
    assert "The labels are: as-found, one" in fleet.run("rollback", vllm_rollback_to="none").output

    assert set(fleet.run("verify").results.values()) == {"verified"}
    (fleet.hosts["node3"].site / "vllm/faults.txt").unlink()
    for_deploys = {"vllm_label": "{{ undefined_here }}", "vllm_api_key": "{{ in_the_vault }}"}
    status = fleet.run("status", **for_deploys)
    assert (status.status, status.results) == (2, {"node1": "ok", "node2": "ok", "node3": "failed"})
    assert "1 deleted" in status.output
    assert set(fleet.run("remove", **for_deploys).results.values()) == {"removed"}
    assert not any(host.listens() or host.state.exists() for host in fleet.hosts.values())


@pytest.mark.long
def test_one_budget_covers_preparation_canaries_and_unreachable_nodes(fleet_of):
    fleet = fleet_of(4)
    fleet.hosts["node1"].env["FAKE_FAULTS"] = "crash"
    closed = fleet.hosts["node4"]  # nothing listens on its port
    closed.variables = {"ansible_connection": "ssh", "ansible_host": "127.0.0.1", "ansible_port": closed.port}
    release = packs(fleet, "1")

    strict = fleet.run("deploy", vllm_packs=release)
    assert strict.results == {"node1": "held", "node2": "held", "node3": "held", "node4": "unreachable"}
    lenient = fleet.run("deploy", vllm_packs=release, vllm_failure_budget="2", vllm_batch_size=4)
    assert lenient.results == {"node1": "stopped", "node2": "deployed", "node3": "deployed", "node4": "unreachable"}
    assert (strict.status, lenient.status, lenient.data["failed"]) == (2, 2, ["node1", "node4"])
    assert re.findall(r"\[(node.)\] switching to .*, as a canary", lenient.output) == ["node1", "node2"]


def test_a_host_with_an_invalid_variable_counts_against_the_budget(fleet_of):
    fleet = fleet_of(2)
    fleet.hosts["node2"].variables = {"vllm_port": "eighty"}
    assert fleet.run("deploy", vllm_packs=[]).results == {"node1": "held", "node2": "failed"}


def test_a_hook_that_fails_or_cannot_connect_is_a_failure_of_its_node(fleet_of):
    """With one node, which is when Ansible would end the run."""
    fleet = fleet_of(1)
    (log, variables), node = hooks(fleet), fleet.hosts["node1"]
    fleet.run("deploy", vllm_packs=packs(fleet, "1"))
    closed = {"ansible_connection": "ssh", "ansible_host": "127.0.0.1", "ansible_port": free_port()}
    remote = {"ansible.builtin.raw": "true", "delegate_to": "balancer", "vars": closed}
    tolerated, hook, pid = {**remote, "ignore_unreachable": True}, fleet.folder / "out.yml", node.debug()["pid"]
    for tasks, expected in (([remote], "No connection to balancer"), ([tolerated, {"fail": {"msg": "No."}}], "No.")):
        hook.write_text(json.dumps(tasks))
        run = fleet.run("deploy", vllm_packs=packs(fleet, "2"), **variables)
        assert (run.status, run.results, node.debug()["pid"]) == (2, {"node1": "failed"}, pid), run.output
        assert f"vllm_before_drain_tasks failed: {expected}" in run.data["nodes"]["node1"]["summary"]
    assert (log.read_text(), node.service()["phase"]) == ("in node1\n" * 2, "in service")


def test_two_operators_at_once_leave_the_node_on_the_new_release(fleet_of):
    fleet = fleet_of(1)
    fleet.run("deploy", vllm_packs=packs(fleet, "1"))
    command = fleet.command("deploy", vllm_packs=packs(fleet, "2", "slow_start=3"))
    with ThreadPoolExecutor() as pool:
        both = pool.map(lambda _: Run(subprocess.run(command, check=False, **fleet.options())), range(2))
        won, lost = sorted(both, key=lambda run: run.results["node1"])
    assert won.results == {"node1": "deployed"}, won.output
    assert lost.results == {"node1": "unchanged"} or re.search(r"The run of \S+@\S+ \(pid", lost.output), lost.output
    assert fleet.hosts["node1"].debug()["env"]["FLEETOPS_VLLM_RELEASE"] == won.data["nodes"]["node1"]["release"]


def test_a_template_can_still_read_the_probes_facts(fleet_of):
    fleet = fleet_of(1)
    step, files = {"template": {"src": "t.j2", "dest": "vllm/t.txt"}}, {"t.j2": "on {{ vllm_probe.node.platform }}"}
    run = fleet.run(
        "deploy", "--check", "--diff", vllm_packs=[release_pack(fleet.folder / "p", steps=[step], files=files)]
    )
    assert "+on cpu" in run.output


def test_a_key_is_rotated_without_showing(fleet_of):
    fleet = fleet_of(1)
    rotations = (("s3cret-one", "log_key"), ("s3cret-two", "log_key nonsense"))
    for number, (key, faults) in enumerate(rotations):
        secrets = {"vllm_api_key": key, "vllm_secret_env": {"TOKEN": "s3cret-env", "SHORT": 1}}
        run = fleet.run("deploy", "--diff", "-vvv", vllm_packs=packs(fleet, str(number), faults), **secrets)
        assert "s3cret" not in run.output
    assert run.results == {"node1": "rolled back"}
    assert "with the key ********" in run.output
    assert fleet.hosts["node1"].debug()["env"]["VLLM_API_KEY"] == "s3cret-one"


OTHER_PHASES = [pytest.param(phase, marks=pytest.mark.long) for phase in ("staged", "draining", "started", "verified")]


@pytest.mark.parametrize("phase", ["drained", *OTHER_PHASES])
def test_the_next_run_converges_after_the_controller_is_killed(fleet_of, node, phase):
    fleet = fleet_of(0)
    fleet.hosts["node1"] = node
    node.deploy(node.pack("stubborn_worker" * (phase == "drained")))  # that makes the stop last
    log, variables = hooks(fleet)
    variables["vllm_packs"] = [node.pack()]

    def reached():
        return (node.state / "staged.json").exists() if phase == "staged" else node.service()["phase"] == phase

    with subprocess.Popen(fleet.command("deploy", **variables), start_new_session=True, **fleet.options()) as run:
        wait_for(reached)
        for pid in reversed(descendants(run.pid)):
            os.kill(pid, signal.SIGKILL)
    if phase == "drained":  # stop, commit and start go on without their connection
        wait_for(lambda: node.service()["phase"] == "started")
    started = node.status()["pid"]

    assert fleet.run("deploy", **variables).results == {"node1": "deployed"}
    assert (node.debug()["pid"] == started) == (phase not in ("staged", "draining"))
    assert log.read_text().endswith("in node1\n")
    assert (node.service()["phase"], len(node.service()["history"])) == ("in service", 3)


def descendants(pid):
    """Ansible's workers start sessions of their own, so its process group is not all of it. Stops each as it goes."""
    try:
        os.kill(pid, signal.SIGSTOP)
    except ProcessLookupError:
        return []
    children = (
        each.pid for each in processes.every() if f"\nPPid:\t{pid}\n".encode() in processes.read(each.pid, "status")
    )
    return [pid, *(each for child in children for each in descendants(child))]
