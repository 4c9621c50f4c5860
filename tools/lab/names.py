"""The names of everything that this checkout's lab makes.

Each name on the host holds a hash of the checkout's path. So labs of two checkouts never meet, and what a crash
left behind is found without any record of it.
"""

from __future__ import annotations

import hashlib
import os
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import NamedTuple

from ..layout import CHECKOUT, LOCAL

LAB_ID = hashlib.sha256(os.fsencode(CHECKOUT)).hexdigest()[:8]
PREFIX = f"fleetops-lab-{LAB_ID}-"  # of cgroups, scopes and network namespaces
BRIDGE = f"fl{LAB_ID}"  # a link's name has at most 15 characters

FOLDER = LOCAL / "lab"
ACCESS = FOLDER / "access"  # keys, ssh_config and the inventory of all nodes
DISKS = FOLDER / "disks"  # only root may enter: it holds setuid programs
SYSTEM = DISKS / "system"  # the operating system; the one thing that outlives the lab
VENDOR_LAYER = DISKS / "vendor"
NODES = DISKS / "nodes"

DEFAULT_NODES = 3
MOST_NODES = 200


class Node(NamedTuple):
    number: int

    @property
    def name(self) -> str:
        return f"node{self.number}"

    @property
    def machine(self) -> str:
        """Its name on the host: of the container, its cgroup and its network namespace."""
        return f"{PREFIX}{self.number}"

    @property
    def link(self) -> str:
        return f"{BRIDGE}n{self.number}"

    @property
    def folder(self) -> Path:
        return NODES / self.name

    def address(self, subnet: IPv4Network) -> IPv4Address:
        return subnet[10 + self.number]
