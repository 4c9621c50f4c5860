"""The process that runs one node. It is started in a mount namespace of its own, so all that it mounts dies with it."""

from __future__ import annotations

import os
import subprocess
import sys
from ipaddress import IPv4Network

from ..commands import output, run_tool
from . import cgroups, disks, interpreter, network
from .names import DISKS, Node

REBOOT = 133  # systemd-nspawn's status after `reboot` on the node


def _escaped(path: object) -> str:
    return str(path).replace("\\", "\\\\").replace(":", "\\:")


def main() -> int:
    node = Node(int(sys.argv[1]))
    cgroups.enter(node.machine)
    os.chdir(DISKS)
    output(*disks.mount_command(node))
    # What systemd-nspawn and `ip netns` keep in these would outlive a node that is killed.
    for folder in ("/run/systemd/nspawn", network.NAMESPACES):
        os.makedirs(folder, exist_ok=True)
        output("mount", "-t", "tmpfs", "tmpfs", folder)
    network.attach(node, IPv4Network(sys.argv[2]))
    shared = disks.shared_folders(interpreter.of_vendor())
    nspawn = [
        "systemd-nspawn",
        "--boot",
        "--register=no",
        "--keep-unit",
        "--capability=CAP_NET_ADMIN",  # over its own network only. Docker sets its loopback up.
        "--console=read-only",
        "--link-journal=no",
        "--resolv-conf=off",
        "--timezone=off",
        f"--directory={node.folder / 'root'}",
        f"--machine={node.machine}",
        f"--hostname={node.name}",
        f"--network-namespace-path={network.NAMESPACES / node.machine}",
        *(f"--bind-ro={_escaped(source)}:{target}" for target, source in shared.items()),
    ]
    status = REBOOT
    while status == REBOOT:
        status = subprocess.run(nspawn, check=False).returncode
    return status


if __name__ == "__main__":
    run_tool(main)
