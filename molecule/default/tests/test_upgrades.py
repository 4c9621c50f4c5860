"""Later releases of real vLLM."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import lab
from tests.support.lab import Node
from tests.support.traffic import ask, traffic
from tools.layout import CHECKOUT

SCENARIO = Path(__file__).parents[1]
PACKS = ["cpu_backend", "honor_host", "hot_path"]
ROOT = "/usr/local/corex/lib64/python3/dist-packages/vllm"
SERVERS = ("node1", "node2")  # the current vLLM, and 0.6.3


def play(playbook, nodes, *inventories, **variables):
    return lab.run_playbook(playbook, nodes, [SCENARIO / "inventory", *inventories], **variables)


def completions(node):
    log = node.host.check_output("journalctl --sync; journalctl --unit vllm --output cat --no-pager")
    return log.count('"POST /v1/completions ')


@pytest.mark.long
def test_a_kernel_that_makes_the_model_talk_nonsense_is_rolled_back():
    node = Node("node2")
    release, files = node.release(), node.checksums(ROOT)

    packs = [*PACKS, SCENARIO / "packs" / "wrapping_silu"]
    run = play("deploy.yml", [node.name], vllm_packs=packs, vllm_router_host=None)

    run.expect(succeeded=False, node2="rolled back")
    assert "known_answer" in run.nodes["node2"]["failure"]
    assert (node.release(), node.checksums(ROOT)) == (release, files)
    assert "Paris" in ask(node.client())


def test_a_rolling_upgrade_loses_no_request_behind_the_router_or_the_examples_hooks(tmp_path):
    play("router.yml", ["node3"]).expect(succeeded=True)
    play(SCENARIO / "haproxy.yml", ["node2"]).expect(succeeded=True)
    balancers = [Node(name).client(port=8080) for name in ("node3", "node2")]
    packs = {
        "node1": ["cpu_current", SCENARIO.parent / "current" / "packs" / "greeting"],
        "node2": [*PACKS, SCENARIO / "packs" / "greeting"],
    }
    (tmp_path / "hosts.json").write_text(json.dumps({"all": {"hosts": dict.fromkeys(SERVERS)}}))
    (tmp_path / "host_vars").mkdir()
    for name in SERVERS:
        (tmp_path / "host_vars" / f"{name}.json").write_text(json.dumps({"vllm_packs": packs[name]}, default=str))
    example = CHECKOUT / "examples" / "haproxy"
    hooks = {"vllm_before_drain_tasks": example / "take_out.yml", "vllm_after_verify_tasks": example / "put_back.yml"}
    brief = {"vllm_agreement": False, "vllm_checks": ["models", "known_answer"]}  # the first deploy had all probes
    turns = itertools.cycle(balancers)

    with traffic(lambda: ask(next(turns)), clients=1, most=1500, pause=2) as outcomes:
        run = play("deploy.yml", SERVERS, tmp_path / "hosts.json", haproxy_host="node2", **brief, **hooks)
        run.expect(succeeded=True, node1="deployed", node2="deployed")

    assert [outcome for outcome in outcomes if not (isinstance(outcome, str) and "Paris" in outcome)] == []
    assert len(outcomes) >= 10
    servers = [Node(name) for name in SERVERS]
    assert [server.client().models.list().data[0].owned_by for server in servers] == ["the upgrade"] * 2
    for balancer in balancers:  # both are back in each
        before = [completions(server) for server in servers]
        with ThreadPoolExecutor(4) as pool:
            assert all("Paris" in answer for answer in pool.map(ask, [balancer] * 8))
        assert [completions(server) > count for server, count in zip(servers, before)] == [True, True]


def test_without_hot_path_verification_fails_although_health_is_200():
    node = Node("node3")
    vendor_files = node.checksums(ROOT)

    run = lab.run_playbook("deploy.yml", [node.name], vllm_packs=["cpu_backend", "honor_host"])

    run.expect(succeeded=False, node3="stopped")
    assert "rms_norm" in run.nodes["node3"]["failure"]
    log = node.host.check_output("journalctl --unit vllm --output cat --no-pager")
    assert '"GET /health HTTP/1.1" 200' in log.partition("rms_norm")[0]
    assert not node.host.service("vllm").is_running
    assert node.checksums(ROOT) == vendor_files
