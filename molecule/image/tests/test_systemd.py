"""The container under its unit, from where the first deploy left it: with Podman on node1, and Docker on node2."""

from pathlib import Path

import pytest

from tests.support import lab
from tests.support.fleet import release_pack
from tests.support.lab import Node

INVENTORY = Path(__file__).parents[1] / "inventory"
ENGINES = {"node1": "podman", "node2": "docker"}
SERVER = "python3 localhost/vllm:stable -m vllm.entrypoints.openai.api_server --model /models"
OWN_UNIT = """[Service]
ExecStart=/usr/local/bin/{start}
ExecStop=/usr/local/bin/{engine} stop -t 1 mine
Restart=always
[Install]
WantedBy=multi-user.target
"""


@pytest.fixture(params=ENGINES, ids=ENGINES.get)
def node(request):
    return Node(request.param)


def run(playbook, node, **variables):
    return lab.run_playbook(f"{playbook}.yml", [node.name], [INVENTORY], **variables)


def containers(node):
    return node.host.check_output(f"{ENGINES[node.name]} ps --all --quiet").split()


def is_serving(node):
    return ":8000 " in node.host.check_output("ss -ltn")


def test_it_runs_as_the_account_and_logs_to_the_journal(node):
    assert "api_server" in node.host.check_output("ps -u vllm -o args")
    assert "INFO loading the model" in node.host.check_output("journalctl -u vllm")


@pytest.mark.parametrize("blow", ["kill", "engine", "reboot"])
def test_it_comes_back_in_one_new_container(node, blow):
    before = containers(node)
    if blow == "kill":
        node.host.check_output("kill -9 %s", str(node.pid()))
    elif blow == "engine":
        node.host.check_output("systemctl restart docker" if ENGINES[node.name] == "docker" else "podman stop --all")
    else:
        lab.control("reboot", node.name)
    lab.wait_for(lambda: containers(node) not in ([], before) and is_serving(node), "the new container")
    assert len(containers(node)) == 1


def test_a_wrong_release_reverts(node, tmp_path):
    wrong = release_pack(tmp_path / "wrong", "nonsense")
    run("deploy", node, vllm_packs=[wrong]).expect(False, **{node.name: "rolled back"})
    assert len(containers(node)) == 1 and is_serving(node)


def test_a_stop_and_remove_leave_nothing(node):
    node.host.check_output("systemctl stop vllm")
    assert containers(node) == [] and not node.host.run("pgrep -u vllm").succeeded
    assert node.unit("Result") != "timeout"
    run("remove", node).expect(True, **{node.name: "removed"})
    assert not node.host.file(lab.STATE).exists


def test_a_container_of_the_users_own_unit_is_replaced_only_through_that_unit(node):
    engine = ENGINES[node.name]
    node.host.check_output(
        f"{engine} create --name mine --network host --entrypoint {SERVER} --host 0.0.0.0 --port 8000"
    )

    def write(path, text):
        node.host.check_output("printf %%s %s > %s && chmod 755 %s", text, path, path)

    write("/usr/local/bin/serve", f"#!/bin/sh\n{engine} start -a mine\n")
    for start in (f"{engine} start -a mine", "serve"):
        write("/etc/systemd/system/llm.service", OWN_UNIT.format(start=start, engine=engine))
        node.host.check_output("systemctl daemon-reload && systemctl enable llm && systemctl restart llm")
        lab.wait_for(lambda: is_serving(node), "the user's container")
        assert "The unit llm.service runs it" in run("deploy", node).expect(False, **{node.name: "failed"}).output

    commands = {"vllm_legacy_stop": "systemctl disable --now llm", "vllm_legacy_start": "systemctl enable --now llm"}
    run("deploy", node, **commands).expect(True, **{node.name: "deployed"})
    assert node.host.service("vllm").is_running and not node.host.service("llm").is_enabled
