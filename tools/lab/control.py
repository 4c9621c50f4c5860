"""What can be done to the lab and to its nodes."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from ipaddress import IPv4Network

from .. import install
from ..commands import ToolError, output, say, succeeds, tail
from ..layout import CHECKOUT
from . import access, cgroups, disks, host, interpreter, network, system
from .names import ACCESS, DISKS, FOLDER, NODES, PREFIX, VENDOR_LAYER, Node

BOOT_SECONDS = 120
READY = FOLDER / "ready"  # written last, so that a lab that was only half made is made again


def _subnet() -> IPv4Network:
    subnet = network.subnet()
    if subnet is None or not READY.exists():
        raise ToolError("The lab is not up. Run `make lab`.")
    return subnet


def nodes(names: list[str] | None = None) -> list[Node]:
    """The lab's nodes: those named, or all."""
    _subnet()
    known = {node.name: node for node in map(Node, range(1, len(access.addresses()) + 1))}
    if unknown := [name for name in names or [] if name not in known]:
        raise ToolError(f"The lab has no {', '.join(unknown)}. It has {', '.join(known)}.")
    return [known[name] for name in dict.fromkeys(names or known)]


def is_on(node: Node) -> bool:
    return bool(cgroups.processes(cgroups.find(node.machine)))


def power_off(node: Node) -> None:
    """As in a power cut, no program gets a signal that it can handle, and no peer is told."""
    network.detach(node)
    cgroups.destroy(node.machine)


def _power_on(chosen: list[Node], subnet: IPv4Network) -> None:
    running = {}
    for node in chosen:
        boot = ["unshare", "--mount", "--propagation=slave", sys.executable, "-m", "tools.lab.boot"]
        with (node.folder / "console.log").open("ab") as log:
            running[node] = subprocess.Popen(
                [*cgroups.launcher(node.machine), *boot, str(node.number), str(subnet)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=CHECKOUT,
                start_new_session=True,
            )
    for node, process in running.items():
        deadline = time.monotonic() + BOOT_SECONDS
        while not succeeds(*access.ssh(node.name), "test ! -e /run/nologin"):  # until then only root may log in
            if process.poll() is not None or time.monotonic() > deadline:
                log_path = node.folder / "console.log"
                console = tail(log_path.read_text(errors="replace"))
                raise ToolError(f"{node.name} did not come up. The end of {log_path}:\n{console}")
            time.sleep(0.2)


def reboot(chosen: list[Node]) -> None:
    """Cut the power, and boot from the same disk."""
    subnet = _subnet()
    for node in chosen:
        power_off(node)
    _power_on(chosen, subnet)


def reset(chosen: list[Node]) -> None:
    """Cut the power, and boot from a pristine disk."""
    subnet, python = _subnet(), interpreter.of_vendor()
    for node in chosen:
        power_off(node)
        disks.wipe(node, python)
    _power_on(chosen, subnet)


def down() -> None:
    """Remove all but the operating system's layer, in whatever state it is."""
    READY.unlink(missing_ok=True)
    cgroups.destroy(f"{PREFIX}*")
    if shutil.which("ip"):  # without it, no lab was ever up
        network.destroy()
    for folder in (ACCESS, NODES, VENDOR_LAYER):
        if folder.exists():
            shutil.rmtree(folder)


def _create() -> None:
    down()
    python = interpreter.of_vendor()
    DISKS.mkdir(mode=0o700, exist_ok=True)
    system.build(python)
    access.create_keys()
    disks.build_vendor_layer(python)
    subnet, first = network.create(), Node(1)
    access.describe([first], subnet)
    disks.wipe(first, python)
    _power_on([first], subnet)
    try:
        output(*access.ssh(first.name), f"{disks.SERVICE_PYTHON} -c 'import ctypes, ssl, numpy'")
    except ToolError as error:
        raise ToolError(
            f"The Python in {python.prefix} does not work on the nodes. Run `make clean`, then `make lab` "
            f"with PYTHON set to the distribution's own Python 3.11 or 3.12. {error}"
        ) from error
    READY.touch()


def up(count: int, pristine: bool = False) -> None:
    """Leave exactly `count` nodes running. Unless `pristine`, those that run are not disturbed, and disks are kept."""
    host.prepare()
    install.vendor()
    if not READY.exists() or network.subnet() is None:
        _create()
        pristine = False  # it is
    subnet, python = _subnet(), interpreter.of_vendor()
    wanted = [Node(number) for number in range(1, count + 1)]
    for node in nodes()[0 if pristine else count :]:
        power_off(node)
        if node.folder.exists():
            shutil.rmtree(node.folder)
    access.describe(wanted, subnet)
    stopped = []
    for node in wanted:
        if is_on(node):
            network.set_cable(node, plugged=True)
            continue
        if not (node.folder / "console.log").exists():  # it never booted, so its disk may be incomplete
            disks.wipe(node, python)
        stopped.append(node)
    reboot(stopped)
    say(f"The lab is up in {subnet}: node1{f' to node{count}' if count > 1 else ''}.")
