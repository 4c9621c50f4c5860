"""Whole deploys: with nothing to do, from stop to ready, and on a small and a large fleet."""

from __future__ import annotations

import io
import json
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path
from statistics import median
from typing import Any

from tools.commands import ToolError, controller_environment
from tools.lab import access
from tools.layout import CHECKOUT, CONTROLLER

from . import fleet_lab as lab

SHIPPED = ["cpu_backend", "honor_host", "hot_path"]
NODE_SCRIPT = Path(__file__).with_name("fleet_node.py")
STAND_IN = "/srv/stand-in"


def _deploy(nodes: list[str], result: str, memory: bool = False, **variables: Any) -> lab.Run:
    run = lab.play("deploy.yml", nodes, memory, vllm_batch_size="100%", **variables)
    return lab.expect(run, f" {result}  release", len(nodes))


def idle(folder: Path, rounds: int) -> None:
    print(f"deploy.yml with nothing to do: real vLLM, its three packs and the {lab.FILES} files, {lab.NODES} nodes")
    nodes, packs = lab.pristine(lab.NODES), [*SHIPPED, str(lab.write_pack(folder / "pack"))]
    _deploy(nodes, "deployed", vllm_packs=packs)
    pairs = [(lab.ping(nodes), _deploy(nodes, "unchanged", vllm_packs=packs)) for _ in range(rounds)]
    ping, deploy = (median(run.seconds for run in runs) for runs in zip(*pairs))
    lab.show("one ping, deploy.yml", f"{ping:.1f} s, {deploy:.1f} s")
    lab.judge("deploy.yml / one ping", deploy / ping, "x", 2)
    lab.judge("calls to a node", _calls(nodes[0], packs), "", 1)


def local(folder: Path, rounds: int) -> None:
    """No SSH hides the collection's own cost here. CPU time still compares on a busy machine."""
    print(f"deploy.yml with nothing to do, over a local connection: the stand-in server and {lab.FILES} files")
    shutil.copytree(CHECKOUT / "tests" / "support" / "fake_vllm", folder / "site")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    node = {
        "ansible_connection": "local",
        "ansible_python_interpreter": str(CONTROLLER / "bin" / "python"),
        "vllm_env": {"PYTHONPATH": str(folder / "site")},
        "vllm_model": "stand/in",
        "vllm_packs": [str(lab.write_pack(folder / "pack", dest="vllm/added"))],
        "vllm_port": port,
        "vllm_roots": "active",
        "vllm_service_manager": "process",
        "vllm_state_dir": str(folder / "state"),
    }
    (folder / "hosts.json").write_text(json.dumps({"all": {"hosts": {"node": node}}}))
    (folder / "ping.json").write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": [{"ping": {}}]}]))

    def play(playbook: Path, expected: str) -> tuple[float, float]:
        argv = [CONTROLLER / "bin" / "ansible-playbook", "-i", folder / "hosts.json", playbook]
        run = lab.expect(lab.timed(argv, controller_environment()), expected, 1)
        return run.seconds, run.cpu_seconds

    try:
        play(CHECKOUT / "deploy.yml", " deployed  release")
        pairs = [
            (*play(folder / "ping.json", "ok=1"), *play(CHECKOUT / "deploy.yml", " unchanged  release"))
            for _ in range(3 * rounds)
        ]
    finally:
        play(CHECKOUT / "remove.yml", " removed ")
    ping, ping_cpu, deploy, deploy_cpu = map(median, zip(*pairs))
    lab.show("one ping, deploy.yml", f"{ping:.2f} s, {deploy:.2f} s")
    lab.judge("deploy.yml / one ping", deploy / ping, "x", 2)
    lab.judge("the same in CPU time", deploy_cpu / ping_cpu, "x", 2)


def _calls(node: str, packs: list[str]) -> int:
    """Of a deploy to one node, without those that only found its server still loading."""
    shown = lab.play("deploy.yml", [node], verbose=True, vllm_packs=packs).output
    return shown.count("Using module file") - shown.count(f"[{node}] loading, ")


def _watched_deploy(node: str, packs: list[str], report: Path) -> dict[str, Any]:
    """The release, the node's own timing, and the `outage` that a client on the node saw."""
    note = {"content": "{{ {'release': vllm_outcome.release, 'seconds': vllm_outcome.seconds} | to_json }}"}
    task = {"ansible.builtin.copy": {**note, "dest": str(report)}, "delegate_to": "localhost"}
    plays: list[dict[str, Any]] = [
        {"import_playbook": str(CHECKOUT / "deploy.yml")},
        {"hosts": "all", "gather_facts": False, "tasks": [task]},
    ]
    with NODE_SCRIPT.open() as script:
        watcher = subprocess.Popen([*access.ssh(node), "python3 - watch"], stdin=script, stdout=subprocess.PIPE)
    try:
        lab.play(plays, [node], vllm_packs=packs)
        seen, _ = watcher.communicate(timeout=60)
    finally:
        watcher.kill()
    if watcher.returncode:
        raise ToolError(f"The watcher on {node} saw no restart.")
    return {**json.loads(report.read_text()), "outage": float(seen)}


def restart(folder: Path, rounds: int) -> None:
    print(f"From stop to ready, on one node: real vLLM, with {lab.FILES} files changing in two roots")
    (node,), packs = lab.pristine(1), [*SHIPPED, str(lab.write_pack(folder / "pack"))]
    _deploy([node], "deployed", vllm_packs=packs)
    ours, own = [], []
    for number in range(rounds):
        lab.write_pack(folder / "pack", version=number + 2)
        ours.append(_watched_deploy(node, packs, folder / "started.json"))
        lab.ssh(node, "systemctl stop vllm")
        own.append(float(lab.ssh(node, f"python3 - own {ours[-1]['release']}", NODE_SCRIPT.read_bytes())))
        if number < rounds - 1:
            _deploy([node], "deployed", vllm_packs=packs)
    outage = median(each["outage"] for each in ours)
    lab.show("a deploy, vLLM's own stop and start", f"{outage:.1f} s, {median(own):.1f} s")
    lab.judge("a deploy - vLLM's own", outage - median(own), " s", 3)
    lab.judge("the commit", median(each["seconds"]["commit"] for each in ours), " s", 1)
    lab.write_pack(folder / "pack", version=rounds + 2)
    lab.judge("calls to a node that changes, beyond waiting", _calls(node, packs), "", 5)


def _with_stand_in(count: int) -> list[str]:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as stream:
        stream.add(CHECKOUT / "tests" / "support" / "fake_vllm", ".")
    nodes = lab.pristine(count, two_roots=False)
    for node in nodes:
        lab.ssh(node, f"mkdir -p {STAND_IN} && tar -x --no-same-owner -C {STAND_IN}", archive.getvalue())
    return nodes


def scale(folder: Path, rounds: int, sizes: list[int]) -> None:
    print(f"deploy.yml with the stand-in server and {lab.FILES} files (time, controller CPU, controller memory)")
    variables = {
        "vllm_packs": [str(lab.write_pack(folder / "pack", dest="vllm/added"))],
        "vllm_python": "/usr/bin/python3",
        "vllm_env": {"PYTHONPATH": STAND_IN},
        "vllm_roots": "active",
        "vllm_args": {},
    }
    per_node: dict[str, list[list[float]]] = {"first deploy": [], "nothing to do": []}
    for count in sizes:
        nodes = _with_stand_in(count)
        for phase, result, repeats in (("first deploy", "deployed", 1), ("nothing to do", "unchanged", rounds)):
            runs = [_deploy(nodes, result, memory=True, **variables)[:3] for _ in range(repeats)]
            figures = [median(column) for column in zip(*runs)]
            lab.show(f"{count} nodes, {phase}", "{:.1f} s, {:.1f} s, {:.0f} MiB".format(*figures))
            per_node[phase].append([figure / count for figure in figures])
    for phase, (small, large) in per_node.items():
        for name, few, many in zip(("time", "CPU", "memory"), small, large):
            lab.judge(f"{name} a node, {sizes[1]} nodes / {sizes[0]}, {phase}", many / few, "x", 1)
