"""Boot, disturb and remove the lab. Needs root."""

from __future__ import annotations

import argparse
import os

from ..commands import exclusive, run_tool, say
from ..layout import CHECKOUT
from . import access, control, host, network
from .names import DEFAULT_NODES, FOLDER, MOST_NODES


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MOST_NODES):
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {MOST_NODES}, found {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m tools.lab", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser("up", help="boot the nodes that are not running")
    up.add_argument("--nodes", type=_count, default=DEFAULT_NODES, help="how many (default: %(default)s)")
    up.add_argument("--pristine", action="store_true", help="boot every node, from a pristine disk")
    commands.add_parser("down", help="remove every process, cgroup, link and namespace of this checkout's lab")
    commands.add_parser("status", help="list the nodes")
    for name, text in (
        ("reset", "boot nodes from a pristine disk"),
        ("reboot", "cut nodes' power, and boot them again"),
        ("unplug", "pull nodes' network cables"),
        ("plug", "put the cables back"),
    ):
        commands.add_parser(name, help=text).add_argument("node", nargs="*", help="default: all")
    ssh = commands.add_parser("ssh", help="log in to a node, or run a command there")
    ssh.add_argument("node")
    ssh.add_argument("remote", nargs=argparse.REMAINDER)
    return parser


def _up(count: int, pristine: bool) -> None:
    control.up(count, pristine)
    more = f" -i {access.INVENTORY.relative_to(CHECKOUT)}" if count > DEFAULT_NODES else ""
    limit = "gpu-nodes" if count >= DEFAULT_NODES else ",".join(access.addresses())
    say(f"  Deploy:  .local/venv/bin/ansible-playbook -i inventories/lab{more} deploy.yml -l {limit}")
    say("  Log in:  python3 -m tools.lab ssh node1")
    say("  Remove:  make lab-down")


def main() -> None:
    arguments = _parser().parse_args()
    if arguments.command == "ssh":
        (node,) = control.nodes([arguments.node])
        os.execvp("ssh", [*access.ssh(node.name), *arguments.remote])
    if arguments.command == "status":
        for node in control.nodes():
            say(f"{node.name:8} {access.addresses()[node.name]:16} {'on' if control.is_on(node) else 'off'}")
        return
    host.require_root()
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    with exclusive(FOLDER / "lock", "another command on this lab"):
        if arguments.command == "up":
            _up(arguments.nodes, arguments.pristine)
        elif arguments.command == "down":
            control.down()
            say("The lab is down.")
        elif arguments.command == "reset":
            control.reset(control.nodes(arguments.node))
        elif arguments.command == "reboot":
            control.reboot(control.nodes(arguments.node))
        else:
            for node in control.nodes(arguments.node):
                network.set_cable(node, plugged=arguments.command == "plug")


if __name__ == "__main__":
    run_tool(main)
