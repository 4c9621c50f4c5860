"""Two servers of vLLM 0.6.3 on node1, behind the router."""

from pathlib import Path

import pytest

from tests.support import lab
from tests.support.lab import Node
from tests.support.traffic import PROMPT, traffic
from tools.layout import CHECKOUT

PAIR = ("left", "right")
PACKS = ["cpu_backend", "honor_host", "hot_path", CHECKOUT / "molecule/default/packs/greeting"]


def run(playbook, hosts=PAIR, **variables):
    return lab.run_playbook(playbook, hosts, [Path(__file__).parents[1] / "inventory"], **variables)


def pids(node):
    return [node.host.check_output("systemctl show --value --property MainPID vllm-%s", name) for name in PAIR]


def owners(node):
    return {node.client(8080).models.list().data[0].owned_by for __ in range(4)}


def requests(node):
    client = node.client(8080)

    def request():
        chunks = list(
            client.completions.create(model="smollm2", prompt=PROMPT, max_tokens=4, temperature=0, stream=True)
        )
        text = "".join(chunk.choices[0].text for chunk in chunks)
        return (text.startswith(" Paris") and chunks[-1].choices[0].finish_reason == "length") or text

    return traffic(request, clients=2, pause=1)


@pytest.fixture(scope="module")
def node():
    run("deploy.yml").expect(True, left="deployed", right="deployed")
    routed = run("router.yml", ["gateway"])
    assert routed.status == 0 and "left in, right in" in routed.output, routed.output
    yield Node("node1")
    assert run("router.yml", ["gateway"], vllm_router_state="absent").status == 0
    assert run("remove.yml").status == 0 and not Node("node1").host.user("vllm").exists


def test_an_upgrade_and_its_rollback_lose_no_request(node):
    before = pids(node)
    with requests(node) as outcomes:
        run("deploy.yml", vllm_packs=PACKS).expect(True, left="deployed", right="deployed")
        assert owners(node) == {"the upgrade"} and not set(before) & set(pids(node))
        run("rollback.yml").expect(True, left="restored", right="restored")
    print(f"{len(outcomes)} streams")
    assert len(outcomes) > 30 and set(outcomes) == {True}
    assert owners(node) == {"vllm"}


def test_a_failure_and_a_removal_of_one_leave_the_other_serving(node):
    other = pids(node)[1]
    with requests(node) as outcomes:
        failed = run("deploy.yml", ["left"], vllm_packs=PACKS, vllm_require_log=["never written"])
        failed.expect(False, left="rolled back")
        run("remove.yml", ["left"]).expect(True, left="removed")
    print(f"{len(outcomes)} streams")
    assert len(outcomes) > 10 and set(outcomes) == {True}
    assert pids(node) == ["0", other]
