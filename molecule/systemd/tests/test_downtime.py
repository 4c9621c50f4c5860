"""A node of three is stopped, rebooted, passed over by a deploy, and started."""

from pathlib import Path

from tests.support import lab
from tests.support.lab import NODES, Node

INVENTORY = Path(__file__).parents[1] / "inventory"


def play(playbook, nodes=NODES, **variables):
    return lab.run_playbook(f"{playbook}.yml", nodes, [INVENTORY], **variables)


def test_a_stop_outlasts_a_reboot_and_a_deploy():
    node = Node("node2")
    release, boot = node.release(), node.host.file("/proc/sys/kernel/random/boot_id").content
    play("stop", ["node2"], vllm_reason="a new driver", vllm_min_available=2).expect(succeeded=True, node2="stopped")
    lab.control("reboot", node.name)
    assert node.host.file("/proc/sys/kernel/random/boot_id").content != boot
    assert node.host.run("systemctl is-system-running --wait").stdout.strip() in ("running", "degraded")
    assert (node.pid(), node.unit("ActiveState"), node.unit("Job")) == (0, "inactive", "")

    assert "(a new driver)" in play("status", ["node2"]).expect(succeeded=True, node2="ok").output
    later = play("deploy", ["node1", "node2"], vllm_stop_timeout=7)
    later.expect(succeeded=True, node1="deployed", node2="skipped")
    assert node.pid() == 0

    started = play("start", ["node2"]).expect(succeeded=True, node2="started")
    assert "The fleet has moved on: node1" in started.nodes["node2"]["summary"]
    assert (node.release(), node.unit("UnitFileState")) == (release, "enabled")
    play("rollback", ["node1"]).expect(succeeded=True, node1="restored")
