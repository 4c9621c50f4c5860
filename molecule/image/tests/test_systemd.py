"""The container under its unit, as the first deploy left it."""

import pytest

from tests.support import lab
from tests.support.lab import Node


@pytest.fixture
def node():
    return Node("node1")


def containers(node):
    return node.host.check_output("podman ps --all --quiet").split()


def is_serving(node):
    return ":8000 " in node.host.check_output("ss -ltn")


def test_it_runs_as_the_account_and_logs_to_the_journal(node):
    assert "api_server" in node.host.check_output("ps -u vllm -o args")
    assert "INFO loading the model" in node.host.check_output("journalctl -u vllm")


@pytest.mark.parametrize("blow", ["kill", "reboot"])
def test_it_comes_back_in_one_new_container(node, blow):
    before = containers(node)
    if blow == "kill":
        node.host.check_output("kill -9 %s", str(node.pid()))
    else:
        lab.control("reboot", "node1")
    lab.wait_for(lambda: containers(node) not in ([], before) and is_serving(node), "the new container")
    assert len(containers(node)) == 1


def test_a_stop_leaves_nothing(node):
    node.host.check_output("systemctl stop vllm")
    assert containers(node) == [] and not node.host.run("pgrep -u vllm").succeeded
