"""The same 60 files into two roots on each node: by a copy loop, unarchive, pyinfra and the patch module."""

from __future__ import annotations

import hashlib
import os
import tarfile
from pathlib import Path
from statistics import median
from typing import Callable

from tools import environments
from tools.commands import ToolError
from tools.lab import access

from . import fleet_lab as lab

_PYINFRA = """
from pyinfra.operations import files

for src, dest in {pairs!r}:
    files.put(src=src, dest=dest, create_remote_dir=False)
"""


def _pairs(pack: Path) -> list[tuple[str, str]]:
    files = sorted((pack / "files").iterdir())
    return [(str(file), f"{root}/{lab.MODELS}/{file.name}") for root in lab.roots() for file in files]


def _copy_loop(pack: Path, nodes: list[str]) -> lab.Run:
    task = {"ansible.builtin.copy": {"src": "{{ item.0 }}", "dest": "{{ item.1 }}"}, "loop": _pairs(pack)}
    return lab.one_task(task, nodes)


def _unarchive(pack: Path, nodes: list[str]) -> lab.Run:
    archive = pack.with_name("files.tar.gz")
    if not archive.exists():
        with tarfile.open(archive, "w:gz") as stream:
            for file in (pack / "files").iterdir():
                stream.add(file, f"{lab.MODELS}/{file.name}")
    task = {"ansible.builtin.unarchive": {"src": str(archive), "dest": "{{ item }}"}, "loop": lab.roots()}
    return lab.one_task(task, nodes)


def _pyinfra(pack: Path, nodes: list[str]) -> lab.Run:
    """Its SSH client does not know the options in the lab's ssh_config."""
    known, inventory, deploy = (pack.with_name(name) for name in ("known_hosts", "inventory.py", "deploy.py"))
    addresses = [access.addresses()[node] for node in nodes]
    known.write_text("".join(f"{address} {access.public(access.HOST_KEY)}" for address in addresses))
    data = {"ssh_user": "root", "ssh_key": str(access.USER_KEY), "ssh_config_file": os.devnull}
    data.update(ssh_known_hosts_file=str(known), ssh_strict_host_key_checking="yes")
    inventory.write_text(f"nodes = {[(address, data) for address in addresses]!r}\n")
    deploy.write_text(_PYINFRA.format(pairs=_pairs(pack)))
    return lab.timed([environments.programs("pyinfra") / "pyinfra", "--yes", inventory, deploy], os.environ)


def _patch(pack: Path, nodes: list[str]) -> lab.Run:
    options = {"packs": [str(pack)], "python": "{{ vllm_python }}", "env": "{{ vllm_env }}"}
    return lab.one_task({"fleetops.vllm.patch": options}, nodes)


TOOLS: dict[str, Callable[[Path, list[str]], lab.Run]] = {
    "patch": _patch,
    "unarchive": _unarchive,
    "pyinfra": _pyinfra,
    "copy loop": _copy_loop,
}


def _require_arrival(tool: str, pack: Path, nodes: list[str]) -> None:
    listing = "".join(f"{hashlib.sha256(Path(src).read_bytes()).hexdigest()}  {dest}\n" for src, dest in _pairs(pack))
    for node in nodes:
        try:
            lab.ssh(node, "sha256sum --check --quiet", listing.encode())
        except ToolError as error:
            raise ToolError(f"{tool} did not put every file in place. {error}") from error


def measure(folder: Path, rounds: int, tools: list[str]) -> None:
    pack = lab.write_pack(folder / "pack")
    size = sum(file.stat().st_size for file in (pack / "files").iterdir())
    print(f"{lab.FILES} files, {size / 1e6:.1f} MB, into two roots on {lab.NODES} nodes (first run, nothing to do)")
    runs: dict[str, list[tuple[float, float]]] = {tool: [] for tool in tools}
    pings = []
    for number in range(rounds):
        for tool in tools:
            if number and tool == "copy loop":  # it takes minutes, and has no target
                continue
            nodes = lab.pristine(lab.NODES)
            pings.append(lab.ping(nodes).seconds)
            first = TOOLS[tool](pack, nodes)
            _require_arrival(tool, pack, nodes)
            again = TOOLS[tool](pack, nodes)
            if tool != "pyinfra":
                lab.expect(again, "changed=0", len(nodes))
            runs[tool].append((first.seconds, again.seconds))
    seconds = {tool: [median(column) for column in zip(*runs[tool])] for tool in tools}
    lab.show("one ping", f"{median(pings):.1f} s")
    for tool in tools:
        lab.show(tool, "{:.1f} s, {:.1f} s".format(*seconds[tool]))
    for index, phase in enumerate(("first run", "nothing to do")):
        ratios = {tool: seconds[tool][index] / seconds["patch"][index] for tool in tools}
        lab.judge(f"pyinfra / patch, {phase}", ratios["pyinfra"], "x", 3, at_least=True)
        lab.judge(f"unarchive / patch, {phase}", ratios["unarchive"], "x", 1, at_least=True)
        if "copy loop" in ratios:
            lab.show(f"copy loop / patch, {phase}", f"{ratios['copy loop']:.1f}x")
