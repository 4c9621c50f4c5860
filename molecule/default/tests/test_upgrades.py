"""Later releases of real vLLM. Two nodes take part in a rollout, since every start costs half a minute."""

from pathlib import Path

from tests.support import lab
from tests.support.lab import Node
from tests.support.traffic import ask, traffic
from tools.layout import CHECKOUT

SCENARIO = Path(__file__).parents[1]
PACKS = ["cpu_backend", "honor_host", "hot_path"]
ROOT = "/usr/local/corex/lib64/python3/dist-packages/vllm"
PAIR = ("node1", "node2")


def test_a_kernel_that_makes_the_model_talk_nonsense_is_rolled_back():
    canary, other = map(Node, PAIR)
    release, files, other_pid = canary.release(), canary.checksums(ROOT), other.pid()

    packs = [*PACKS, SCENARIO / "packs" / "wrapping_silu"]
    run = lab.run_playbook("deploy.yml", PAIR, vllm_packs=packs, vllm_agreement=False)

    run.expect(succeeded=False, node1="rolled back", node2="held")
    assert "known_answer" in run.nodes["node1"]["failure"]
    assert (canary.release(), canary.checksums(ROOT)) == (release, files)
    assert "Paris" in ask(canary.client())
    assert other.pid() == other_pid


def test_a_rolling_upgrade_behind_haproxy_loses_no_request():
    balancer, hooks = Node("node3"), CHECKOUT / "examples" / "haproxy"
    lab.run_playbook(SCENARIO / "haproxy.yml", [balancer.name]).expect(succeeded=True)
    upgrade = {"vllm_packs": [*PACKS, SCENARIO / "packs" / "greeting"], "haproxy_host": balancer.name}
    upgrade.update(vllm_before_drain_tasks=hooks / "take_out.yml", vllm_after_verify_tasks=hooks / "put_back.yml")
    upgrade.update(vllm_agreement=False)
    client = balancer.client(port=8080)

    with traffic(lambda: ask(client), clients=1, most=1500, pause=1) as outcomes:
        lab.run_playbook("deploy.yml", PAIR, **upgrade).expect(succeeded=True, node1="deployed", node2="deployed")

    assert [outcome for outcome in outcomes if not (isinstance(outcome, str) and "Paris" in outcome)] == []
    assert len(outcomes) >= 10
    # One turn of the round robin: both upgraded nodes are back in it.
    owners = sorted(client.models.list().data[0].owned_by for _ in lab.NODES)
    assert owners == ["the upgrade", "the upgrade", "vllm"]


def test_without_hot_path_verification_fails_although_health_is_200():
    """Last, because it leaves the node stopped."""
    lab.control("reset", "node3")
    node = Node("node3")
    vendor_files = node.checksums(ROOT)

    run = lab.run_playbook("deploy.yml", [node.name], vllm_packs=["cpu_backend", "honor_host"])

    run.expect(succeeded=False, node3="stopped")
    assert "rms_norm" in run.nodes["node3"]["failure"]
    log = node.host.check_output("journalctl --unit vllm --output cat --no-pager")
    assert '"GET /health HTTP/1.1" 200' in log.partition("rms_norm")[0]
    assert not node.host.service("vllm").is_running
    assert node.checksums(ROOT) == vendor_files
