"""The layers above the operating system: the vendor's image, shared by all nodes, and each node's own changes."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

from ..install import copy_vllm
from ..layout import MODEL, RUNTIMES
from . import access
from .interpreter import Interpreter
from .names import DISKS, SYSTEM, VENDOR_LAYER, Node
from .system import SUDO_USER

# Paths on a node. inventories/lab names some of them too.
SERVICE_PYTHON = "/usr/local/bin/python3"
COREX = "/usr/local/corex-3.2.3"
SHARED_PYTHON = "/opt/python"
SHARED_PACKAGES = "/opt/vendor-packages"
SHARED_RUNTIMES = "/opt/runtimes"
SHARED_MODEL = "/models/SmolLM2-135M-Instruct"

NODE_WITH_TWO_INSTALLS = Node(2)

_SSHD = """\
HostKey /etc/ssh/lab_host_key
AuthorizedKeysFile /etc/ssh/lab_authorized_keys
PasswordAuthentication no
"""


def _at(layer: Path, path: str) -> Path:
    """Where a node's path is in a layer. Its parent is made."""
    place = layer / path.lstrip("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _write(layer: Path, path: str, text: str, mode: int = 0o644) -> None:
    place = _at(layer, path)
    place.write_text(text)
    place.chmod(mode)


def _site_packages(python: Interpreter) -> str:
    return f"/usr/local/lib/{python.name}/site-packages"


def shared_folders(python: Interpreter) -> dict[str, Path]:
    """What every node sees of the host, read-only, by its path on the node."""
    interpreter = {} if python.from_distribution else {SHARED_PYTHON: python.prefix}
    runtimes = {SHARED_RUNTIMES: RUNTIMES} if RUNTIMES.exists() else {}
    return {SHARED_PACKAGES: python.packages, SHARED_MODEL: MODEL, **runtimes, **interpreter}


def _add_service_python(python: Interpreter) -> None:
    """Make /usr/local a virtual environment: as on a BI-V100 node, the service's Python is not the system's."""
    home = "/usr/bin" if python.from_distribution else f"{SHARED_PYTHON}/bin"
    _write(VENDOR_LAYER, "/usr/local/pyvenv.cfg", f"home = {home}\ninclude-system-site-packages = false\n")
    _at(VENDOR_LAYER, SERVICE_PYTHON).symlink_to(f"{home}/{python.name}")
    _write(VENDOR_LAYER, f"{_site_packages(python)}/vendor.pth", f"{SHARED_PACKAGES}\n")
    if not python.from_distribution:
        for library in python.prefix.glob(f"lib/lib{python.name}.so.*"):  # its run path names a folder of the host
            _at(VENDOR_LAYER, f"/usr/lib/{library.name}").symlink_to(f"{SHARED_PYTHON}/lib/{library.name}")


def build_vendor_layer(python: Interpreter) -> None:
    copy_vllm(_at(VENDOR_LAYER, f"{COREX}/lib64/python3/dist-packages"))
    _at(VENDOR_LAYER, f"{COREX}/lib").symlink_to("lib64")
    _at(VENDOR_LAYER, "/usr/local/corex").symlink_to(os.path.basename(COREX))
    _add_service_python(python)
    _write(VENDOR_LAYER, "/etc/ssh/sshd_config.d/lab.conf", _SSHD)
    _write(VENDOR_LAYER, "/etc/ssh/lab_host_key", access.HOST_KEY.read_text(), 0o600)
    _write(VENDOR_LAYER, "/etc/ssh/lab_authorized_keys", access.public(access.USER_KEY))
    _write(VENDOR_LAYER, f"/etc/sudoers.d/{SUDO_USER}", f"{SUDO_USER} ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)


def wipe(node: Node, python: Interpreter) -> None:
    """Give a node that is switched off a disk on which nothing was ever deployed."""
    if node.folder.exists():
        shutil.rmtree(node.folder)
    for name in ("changes", "work", "root"):
        (node.folder / name).mkdir(parents=True)
    changes = node.folder / "changes"
    _write(changes, "/etc/hostname", f"{node.name}\n")
    _write(changes, "/etc/hosts", f"127.0.0.1 localhost {node.name}\n")
    _write(changes, "/etc/machine-id", f"{uuid.uuid4().hex}\n")
    if node == NODE_WITH_TWO_INSTALLS:
        copy_vllm(_at(changes, _site_packages(python)))


def mount_command(node: Node) -> list[str]:
    """To be run in DISKS: mount options cannot quote the commas that a checkout's path may have."""
    own = node.folder.relative_to(DISKS)
    options = f"lowerdir={VENDOR_LAYER.name}:{SYSTEM.name},upperdir={own}/changes,workdir={own}/work"
    return ["mount", "-t", "overlay", "overlay", "-o", options, f"{own}/root"]
