"""Brings a model to several nodes on this machine, with every sender limited: `python -m benchmarks.model_source`."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from plugins.module_utils._base import digests

CHECKOUT = Path(__file__).resolve().parent.parent
MIB, SHARDS = 1 << 20, 4
PLAY = {"ansible.builtin.include_role": {"name": "fleetops.vllm.vllm_server", "tasks_from": "model"}}


class Run(NamedTuple):
    seconds: float
    from_origin_mib: float
    peak_mib: float  # of the largest process, on the controller or a node


def write_model(folder: Path, mib: int) -> Path:
    folder.mkdir()
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    for number in range(1, SHARDS + 1):
        with (folder / f"pytorch_model-{number:05}-of-{SHARDS:05}.bin").open("wb") as shard:
            for _ in range(mib // SHARDS):
                shard.write(os.urandom(MIB))
    return folder


def bring(model: Path, nodes: int, limit: float) -> Run:
    with tempfile.TemporaryDirectory(dir=model.parent) as name:
        folder = Path(name)
        variables = {
            "ansible_connection": "local",
            "ansible_python_interpreter": sys.executable,
            "vllm_state_dir": f"{folder}/{{{{ inventory_hostname }}}}",
            "vllm_model_source": {"controller": str(model)},
            "vllm_model_bandwidth": limit,
            "vllm_model_peers": True,
            "vllm_model_peer_address": "127.0.0.1",
        }
        hosts = dict.fromkeys(f"node{number}" for number in range(nodes))
        (folder / "hosts.json").write_text(json.dumps({"all": {"hosts": hosts, "vars": variables}}))
        (folder / "play.yml").write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": [PLAY]}]))
        command = [Path(sys.executable).with_name("ansible-playbook"), "-i", folder / "hosts.json", folder / "play.yml"]
        env = {**os.environ, "ANSIBLE_CONFIG": str(CHECKOUT / "ansible.cfg"), "XDG_CACHE_HOME": str(folder)}
        with (folder / "log").open("w") as log:
            start = time.perf_counter()
            child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
        output = (folder / "log").read_text()
        if child.returncode or output.count("changed=1") != nodes:
            sys.exit(f"The playbook did not do what is to be timed:\n{output}")
    sent = re.findall(r"receiving ([\d.]+) ([MG])iB from the controller", output)
    return Run(seconds, sum(float(size) * (1024 if unit == "G" else 1) for size, unit in sent), usage.ru_maxrss / 1024)


def hashing(model: Path) -> float:
    """Our speed over sha256sum's, by the CPU time of one core."""
    shards = sorted(map(str, model.glob("*.bin")))
    usage = os.wait4(subprocess.Popen(["sha256sum", *shards], stdout=subprocess.DEVNULL).pid, 0)[2]
    start = time.process_time()
    for shard in shards:
        digests.of_file(shard)
    return (usage.ru_utime + usage.ru_stime) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--mib", type=int, default=1024, help="the model's size")
    parser.add_argument("--limit", type=float, default=16, help="MiB a second for each sender")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "model"), given.mib)
        small = bring(write_model(Path(folder, "small"), given.mib // 16), 1, 0)
        one, fleet = (bring(model, nodes, given.limit) for nodes in (1, given.nodes))
        print(f"One node: {one.seconds:.0f} s, where the limit alone takes {given.mib / given.limit:.0f} s")
        print(f"{given.nodes} nodes: {fleet.seconds:.0f} s, or {fleet.seconds / one.seconds:.1f} times that")
        print(f"The origin sent them {fleet.from_origin_mib / given.mib:.2f} times the model's size")
        print(f"Largest process: {one.peak_mib:.0f} MiB, and {small.peak_mib:.0f} MiB for a sixteenth of the model")
        print(f"Hashing on one core: {hashing(model):.1f} times the speed of sha256sum")


if __name__ == "__main__":
    main()
