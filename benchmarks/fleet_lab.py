"""What the fleet's benchmarks share: pristine nodes, the 60 files, and timed commands."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from tools.commands import ToolError, controller_environment, output, tail
from tools.lab import access, interpreter
from tools.layout import CHECKOUT, VENDOR_SITE

NODES = 4
FILES = 60
MODELS = "vllm/model_executor/models"


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the controller's processes
    peak_mib: float  # of all of them together, with shared pages counted once. 0 unless it was asked for
    output: str


def roots() -> list[str]:
    """A node's two site folders."""
    own = f"/usr/local/lib/{interpreter.of_vendor().name}/site-packages"
    return ["/usr/local/corex/lib64/python3/dist-packages", own]


def ssh(node: str, command: str, stdin: bytes = b"") -> str:
    done = subprocess.run([*access.ssh(node), command], input=stdin, capture_output=True, check=False)
    if done.returncode:
        raise ToolError(f"`{command}` failed on {node}:\n{tail(done.stderr.decode(errors='replace'))}")
    return done.stdout.decode()


def pristine(count: int, two_roots: bool = True) -> list[str]:
    output(sys.executable, "-m", "tools.lab", "up", "--nodes", str(count))
    output(sys.executable, "-m", "tools.lab", "reset")
    nodes, (first, second) = list(access.addresses()), roots()
    for node in nodes if two_roots else []:
        ssh(node, f"test -d {second}/vllm || cp -a {first}/vllm* {second}")
    os.sync()
    return nodes


def write_pack(folder: Path, version: int = 1, dest: str = MODELS) -> Path:
    """vLLM's largest model files, each with one more line, in `folder`/files."""
    largest = sorted((VENDOR_SITE / MODELS).glob("*.py"), key=lambda file: -file.stat().st_size)[:FILES]
    (folder / "files").mkdir(parents=True, exist_ok=True)
    for file in largest:
        (folder / "files" / file.name).write_bytes(file.read_bytes() + f"PATCHED = {version}\n".encode())
    if dest == MODELS:
        pins = (f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {MODELS}/{file.name}\n" for file in largest)
        (folder / "pins.sha256").write_text("".join(pins))
    steps = [{"copy": {"src": "files", "dest": f"{dest}/"}}]
    (folder / "pack.yml").write_text(json.dumps({"format": 1, "name": "benchmark", "steps": steps}))
    return folder


def _tree_mib(pid: int) -> float:
    with suppress(FileNotFoundError, ProcessLookupError):  # it ended meanwhile
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        own = sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024
        children = (
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        )
        return own + sum(_tree_mib(int(child)) for child in children)
    return 0


def timed(argv: Sequence[str | Path], env: Mapping[str, str], memory: bool = False) -> Run:
    samples, ended = [0.0], threading.Event()

    def sample(pid: int) -> None:
        while memory and not ended.wait(0.25):
            samples.append(_tree_mib(pid))

    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        child = subprocess.Popen(argv, cwd=CHECKOUT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        threading.Thread(target=sample, args=(child.pid,), daemon=True).start()
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        ended.set()
        log.seek(0)
        text = log.read()
    if child.returncode:
        raise ToolError(f"{argv[0]} failed:\n{tail(text, 60)}")
    return Run(seconds, usage.ru_utime + usage.ru_stime, max(samples), text)


def play(
    playbook: str | list[dict[str, Any]],
    nodes: list[str],
    memory: bool = False,
    verbose: bool = False,
    **variables: Any,
) -> Run:
    """A playbook's file or its plays. Like pyinfra, each run opens its own connections."""
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(playbook, str):
            Path(folder, "play.yml").write_text(json.dumps(playbook))
            playbook = f"{folder}/play.yml"
        argv: list[str | Path] = ["ansible-playbook", playbook, "-i", "inventories/lab", "-i", access.INVENTORY]
        argv += ["--limit", ",".join(nodes), "--extra-vars", json.dumps(variables), *["-vvv"] * verbose]
        env = {**controller_environment(), "ANSIBLE_SSH_CONTROL_PATH_DIR": folder}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Ansible's own code was compiled when it was installed
        return timed(argv, env, memory)


def one_task(task: dict[str, Any], nodes: list[str]) -> Run:
    return play([{"hosts": "all", "gather_facts": False, "tasks": [task]}], nodes)


def ping(nodes: list[str]) -> Run:
    return one_task({"ansible.builtin.ping": {}}, nodes)


def expect(run: Run, text: str, count: int) -> Run:
    """A run that did something else must not be timed."""
    if run.output.count(text) != count:
        raise ToolError(f"Expected {text!r} {count} times in the output:\n{tail(run.output, 60)}")
    return run


def show(name: str, value: str) -> None:
    print(f"  {name:58} {value}", flush=True)


def judge(name: str, value: float, unit: str, target: float, at_least: bool = False) -> None:
    met = value >= target if at_least else value <= target
    bound = f"target: at {'least' if at_least else 'most'} {target:g}{unit}"
    show(name, f"{f'{value:.2f}{unit}':10} {bound:24} {'met' if met else 'MISSED'}")
