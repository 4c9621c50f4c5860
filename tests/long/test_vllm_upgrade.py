"""From nothing but Python to vLLM 0.35, to 0.36 and back: on two lab nodes, behind HAProxy on the third. Needs root.

With FLEETOPS_ONE_REAL_SERVER=1 the second node installs and upgrades the stand-in, which halves the work.
With `-s` it prints what docs/figures.md gives.
"""

import json
import os

import pytest

from tests.support import lab
from tests.support.lab import STATE, Node
from tests.support.traffic import ask, traffic
from tests.support.wheelhouse import Wheelhouse
from tools import runtimes
from tools.layout import CHECKOUT

PAIR = ("node1", "node2")
HOOKS = CHECKOUT / "examples" / "haproxy"
SHARED = {
    "vllm_python": "/usr/local/bin/python3",
    "vllm_env": {"OMP_NUM_THREADS": "1"},
    "haproxy_host": "node3",
    "vllm_before_drain_tasks": str(HOOKS / "take_out.yml"),
    "vllm_after_verify_tasks": str(HOOKS / "put_back.yml"),
}
FLAGS = {
    "served_model_name": "smollm2",
    "dtype": "float32",
    "max_model_len": 2048,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 256 << 20,
    "compilation_config": {"custom_ops": ["none"]},
}


@pytest.fixture
def balancer():
    lab.control("up")
    try:
        lab.control("reset")
        lab.run_playbook("molecule/default/haproxy.yml", ["node3"]).expect(succeeded=True)
        yield Node("node3")
    finally:
        lab.control("down")


def inventory(folder, series):
    real = {"vllm_runtime": {"lock": str(runtimes.lock(series))}, "vllm_packs": ["cpu_current"], "vllm_args": FLAGS}
    hosts = {name: {**SHARED, **real} for name in PAIR}
    if os.environ.get("FLEETOPS_ONE_REAL_SERVER"):
        house = Wheelhouse(folder)
        hosts["node2"].update(vllm_runtime=house.lock(house.vllm(f"{series}.0")), vllm_packs=[], vllm_args={})
    (folder / f"{series}.json").write_text(json.dumps({"gpu-nodes": {"hosts": hosts}}))
    return folder / f"{series}.json"


def play(playbook, file, result):
    run = lab.run_playbook(playbook, PAIR, [file], timeout=3 * 3600)
    print(run.output)
    return run.expect(succeeded=True, **dict.fromkeys(PAIR, result))


def served_version():
    node = Node("node1")
    return node.client().get(f"{node.url()}/version", cast_to=object)["version"]


def installed():
    """When each wheel came, and each environment was made."""
    listing = Node("node1").host.check_output(f"ls -l --full-time {STATE}/wheels/*/* {STATE}/runtimes/*/*.json")
    return {tuple(line.split()) for line in listing.splitlines()}


def test_an_upgrade_and_its_rollback_lose_no_request(balancer, tmp_path):
    old, new = (inventory(tmp_path, series) for series in ("0.35", "0.36"))
    play("deploy.yml", old, "deployed")
    assert served_version() == "0.35.0"
    first = installed()

    client = balancer.client(port=8080)
    with traffic(lambda: ask(client), clients=1, most=10_000, pause=2) as outcomes:
        upgrade = play("deploy.yml", new, "deployed")
        assert served_version() == "0.36.0"
        both = installed()
        play("rollback.yml", new, "restored")
        assert served_version() == "0.35.0"

    print(len(outcomes), "requests")
    assert [outcome for outcome in outcomes if not (isinstance(outcome, str) and "Paris" in outcome)] == []
    assert len(outcomes) >= 50
    assert "vLLM 0.35.0 -> 0.36.0" in upgrade.nodes["node1"]["summary"]
    locks = [set(runtimes.lock(series).read_text().splitlines()[1:]) for series in ("0.35", "0.36")]
    assert len(both - first) == len(locks[1] - locks[0]) + 1  # the wheels that differ, and the environment
    assert installed() == both
