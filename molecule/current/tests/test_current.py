"""A mistake, a patch and a rollback."""

from pathlib import Path

import pytest

from tests.support import lab
from tests.support.lab import Node

SCENARIO = Path(__file__).parents[1]
ROOT = "/opt/vllm/lib/python3.11/site-packages/vllm"


@pytest.fixture
def node():
    return Node("node1")


def run(playbook, **variables):
    return lab.run_playbook(playbook, ["node1"], [SCENARIO / "inventory"], **variables)


def owner(node):
    return node.client().models.list().data[0].owned_by


def test_a_mistyped_tool_parser_stops_nothing(node):
    pid = node.pid()
    failed = run("deploy.yml", vllm_args={"enable_auto_tool_choice": True, "tool_call_parser": "hermez"})
    assert "hermez" in failed.expect(succeeded=False, node1="failed").nodes["node1"]["summary"]
    assert node.pid() == pid


def test_a_patch_is_served_and_a_rollback_restores_every_byte(node):
    release, files = node.release(), node.checksums(ROOT)

    run("deploy.yml", vllm_packs=["cpu_current", SCENARIO / "packs" / "greeting"]).expect(True, node1="deployed")
    assert owner(node) == "the upgrade"

    run("rollback.yml").expect(succeeded=True, node1="restored")
    assert (owner(node), node.release(), node.checksums(ROOT)) == ("vllm", release, files)
