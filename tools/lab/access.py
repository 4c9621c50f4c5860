"""The keys and settings with which Ansible, ssh and the tests reach the nodes. They last as long as the lab."""

from __future__ import annotations

import json
import os
import secrets
from ipaddress import IPv4Network
from pathlib import Path

from ..commands import output
from ..layout import CHECKOUT
from .names import ACCESS, BRIDGE, Node

USER_KEY = ACCESS / "id_ed25519"
HOST_KEY = ACCESS / "host_key"
KNOWN_HOSTS = ACCESS / "known_hosts"
API_KEY = ACCESS / "api_key"
SSH_CONFIG = ACCESS / "ssh_config"
INVENTORY = ACCESS / "hosts.json"


def public(key: Path) -> str:
    return key.with_suffix(".pub").read_text()


def create_keys() -> None:
    ACCESS.mkdir(mode=0o700)
    for key in (USER_KEY, HOST_KEY):
        output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", key)
    KNOWN_HOSTS.write_text(f"lab {public(HOST_KEY)}")
    API_KEY.write_text(secrets.token_urlsafe(24))


def _quoted(path: Path) -> str:
    return '"' + str(path).replace("%", "%%") + '"'


def describe(nodes: list[Node], subnet: IPv4Network) -> None:
    """Write ssh_config and the inventory of all nodes."""
    lines = [f"Host {node.name}\n  HostName {node.address(subnet)}" for node in nodes]
    lines += [
        "Host *",
        "  User root",
        f"  IdentityFile {_quoted(USER_KEY)}",
        "  IdentitiesOnly yes",
        "  BatchMode yes",
        "  HostKeyAlias lab",
        f"  UserKnownHostsFile {_quoted(KNOWN_HOSTS)}",
        "  StrictHostKeyChecking yes",
        "  # Once the bridge is gone, these addresses would take the default route. This fails instead.",
        f"  BindInterface {BRIDGE}",
        "  KexAlgorithms curve25519-sha256",
        "  ConnectTimeout 10",
        "  ServerAliveInterval 3",
        "  ServerAliveCountMax 4",
    ]
    SSH_CONFIG.write_text("\n".join(lines) + "\n")
    hosts = {node.name: {"lab_address": str(node.address(subnet)), "lab_access": str(ACCESS)} for node in nodes}
    INVENTORY.write_text(json.dumps({"gpu-nodes": {"hosts": hosts}}, indent=2) + "\n")
    owner = CHECKOUT.stat()  # who ran `sudo make lab`, and will run Ansible without sudo
    for path in (ACCESS, *ACCESS.iterdir()):
        os.chown(path, owner.st_uid, owner.st_gid)


def addresses() -> dict[str, str]:
    """Each node's address, by name. Empty if there is no lab."""
    if not INVENTORY.exists():
        return {}
    return {name: host["lab_address"] for name, host in json.loads(INVENTORY.read_text())["gpu-nodes"]["hosts"].items()}


def ssh(name: str) -> list[str]:
    return ["ssh", "-F", str(SSH_CONFIG), name]
