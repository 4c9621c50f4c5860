"""Brings a model of random bytes to eight nodes, with every sender limited to the same bandwidth."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from plugins.module_utils._base import digests
from tools.commands import ToolError, controller_environment, tail
from tools.lab import network
from tools.layout import CHECKOUT, CONTROLLER

from .fleet_lab import expect, judge, play, pristine, show

MIB, SHARDS, NODES = 1 << 20, 4, 8
SIZE_MIB, LIMIT_MIB = 1024, 16  # the limit is low, so that it sets the pace, and not the machine's one disk
TASK = {"ansible.builtin.include_role": {"name": "fleetops.vllm.vllm_server", "tasks_from": "model"}}
PLAYS = [{"hosts": "all", "gather_facts": False, "tasks": [TASK]}]


def _write_model(folder: Path, mib: int) -> Path:
    folder.mkdir()
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    for number in range(1, SHARDS + 1):
        with (folder / f"pytorch_model-{number:05}-of-{SHARDS:05}.bin").open("wb") as shard:
            for _ in range(mib // SHARDS):
                shard.write(os.urandom(MIB))
    return folder


def _source(model: Path) -> dict[str, Any]:
    return {"vllm_model": None, "vllm_model_source": {"controller": str(model)}, "vllm_model_peers": True}


def _bring(model: Path, count: int) -> tuple[float, int]:
    """The seconds, and the bytes that left the controller, with Ansible's modules and SSH's framing."""
    nodes = pristine(NODES, two_roots=False)[:count]
    before = network.bytes_sent()
    run = play(PLAYS, nodes, **_source(model), vllm_model_bandwidth=LIMIT_MIB, vllm_address="{{ lab_address }}")
    return expect(run, "changed=1", count).seconds, network.bytes_sent() - before


def _locally(model: Path) -> tuple[float, float]:
    """The seconds, and the largest process in MiB. Over this connection a node's are the playbook's children too."""
    shutil.rmtree(f"{model}-node", ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    variables = {**_source(model), "vllm_state_dir": f"{model}-node", "vllm_address": "127.0.0.1"}
    variables["ansible_python_interpreter"] = str(CONTROLLER / "bin" / "python")
    playbook, log = model.with_suffix(".yml"), model.with_suffix(".log")
    playbook.write_text(json.dumps(PLAYS))
    argv = ["ansible-playbook", str(playbook), "-i", "node,", "-c", "local", "-e", json.dumps(variables)]
    with log.open("w") as stream:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": stream, "stderr": stream}
        child = subprocess.Popen(argv, cwd=CHECKOUT, env=controller_environment(), **streams)
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode or "changed=1" not in log.read_text():
        raise ToolError(f"The model was not brought:\n{tail(log.read_text(), 60)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def small_files(folder: Path, rounds: int) -> None:
    """Over the local connection, whose calls are cheapest, so that the work for each file counts most."""
    models = [_write_model(folder / f"files-{count}", SHARDS) for count in (10, 1000)]
    for model, count in zip(models, (10, 1000)):
        further = count - len(os.listdir(model))
        for number in range(further):
            (model / f"voice-{number}.pt").write_bytes(os.urandom(64 * MIB // further))
    pairs = [[_locally(model)[0] for model in models] for _ in range(rounds)]
    show("68 MiB in 10 files, and in 1,000", ", ".join(f"{statistics.median(each):.1f} s" for each in zip(*pairs)))
    judge("the second, relative to the first", statistics.median(many / few for few, many in pairs), "x", 2)


def _hashing(model: Path) -> float:
    """Our speed over sha256sum's, by the CPU time of one core."""
    shards = sorted(map(str, model.glob("*.bin")))
    usage = os.wait4(subprocess.Popen(["sha256sum", *shards], stdout=subprocess.DEVNULL).pid, 0)[2]
    start = time.process_time()
    for shard in shards:
        digests.of_file(shard)
    return (usage.ru_utime + usage.ru_stime) / (time.process_time() - start)


def measure(folder: Path, rounds: int) -> None:
    """The large model goes once, whatever `rounds` says: the limit leaves little spread."""
    small_files(folder, rounds)
    print(f"A model of {SIZE_MIB} MiB, at {LIMIT_MIB} MiB a second for each sender")
    model, small = _write_model(folder / "model", SIZE_MIB), _write_model(folder / "small", SIZE_MIB // 8)
    (one, _), (fleet, sent) = _bring(model, 1), _bring(model, NODES)
    show(f"one node, and {NODES}", f"{one:.0f} s, {fleet:.0f} s")
    judge(f"{NODES} nodes, relative to one", fleet / one, "x", 5)
    judge("sent by the origin, relative to the model's size", sent / MIB / SIZE_MIB, "x", 1.05)
    judge("hashing on one core, relative to sha256sum's speed", _hashing(model), "x", 0.8, at_least=True)
    few, many = _locally(small)[1], _locally(model)[1]
    show("the largest process, for an eighth of the model and for all", f"{few:.0f} MiB, {many:.0f} MiB")
    judge("the second, relative to the first", many / few, "x", 1.1)
