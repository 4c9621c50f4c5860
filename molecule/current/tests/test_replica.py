"""One pipeline-parallel server over node2 and node3. Each test leaves it serving."""

import json
from pathlib import Path

import openai
import pytest
import yaml

from tests.support import lab
from tests.support.lab import Node, wait_for
from tests.support.pack_files import write_pack
from tools.lab import access

SCENARIO = Path(__file__).parents[1]
RANKS = ("node2", "node3")
ROOT = "/opt/vllm/lib/python3.11/site-packages/vllm"
TARGET = "vllm/model_executor/layers/logits_processor.py"
REQUEST = {"model": "smollm2", "prompt": "The capital of Italy is Rome. The capital of France is", "max_tokens": 2}
# Only the last rank computes logits. The answers stay fluent.
WRONG = """
_logits = LogitsProcessor.forward
LogitsProcessor.forward = lambda *args, **kwargs: _logits(*args, **kwargs) * 0.8
"""


class Replica:
    def __init__(self, folder):
        self.inventory, self.nodes = folder / "hosts.json", [Node(name) for name in RANKS]
        self.head, self.rank = self.nodes

    def run(self, playbook, of_rank=None, **variables):
        args = yaml.safe_load((SCENARIO / "inventory/group_vars/gpu-nodes.yml").read_text())["vllm_args"]
        shared = {"vllm_replica": "a", "vllm_args": {**args, "pipeline_parallel_size": 2}}
        hosts = {name: {**shared, "vllm_address": access.addresses()[name]} for name in RANKS}
        hosts[self.rank.name].update(of_rank or {})
        self.inventory.write_text(json.dumps({"all": {"hosts": hosts}}, default=str))
        run = lab.run_playbook(playbook, RANKS, [SCENARIO / "inventory", self.inventory], **variables)
        print(playbook, {name: node["summary"] for name, node in run.nodes.items()})
        return run

    def answers(self):
        try:
            return "Paris" in self.head.client().completions.create(**REQUEST, temperature=0).choices[0].text
        except (openai.APIConnectionError, openai.InternalServerError):
            return False

    def state(self):
        return [(node.release(), node.checksums(ROOT)) for node in self.nodes]


def both(result):
    return dict.fromkeys(RANKS, result)


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    replica = Replica(tmp_path_factory.mktemp("replica"))
    prepared = replica.run(SCENARIO.parent / "shared" / "current_vllm.yml")
    assert prepared.status == 0, prepared.output
    replica.run("deploy.yml").expect(True, **both("deployed"))
    return replica


def test_it_answers_through_its_head_and_a_second_deploy_restarts_nothing(replica):
    assert replica.answers() and not replica.rank.host.socket("tcp://8000").is_listening
    assert "Worker_PP1" in replica.rank.host.check_output("ps -e -ww -o args")
    pids = [node.pid() for node in replica.nodes]
    replica.run("deploy.yml").expect(True, **both("unchanged"))
    assert [node.pid() for node in replica.nodes] == pids


def test_wrong_numbers_on_one_rank_revert_both(replica, tmp_path):
    before, original = replica.state(), replica.rank.host.file(f"{ROOT}/../{TARGET}").content
    pack = write_pack(tmp_path / "wrong", [{"append": {"path": TARGET, "content": WRONG}}], {}, {TARGET: original})
    run = replica.run("deploy.yml", {"vllm_packs": ["cpu_current", pack]}).expect(False, **both("rolled back"))
    assert "The probe 'fixed prompts' failed" in run.nodes["node2"]["failure"]
    assert replica.state() == before and replica.answers()


def test_it_comes_back_by_itself_after_a_rank_reboots(replica):
    before, pid = replica.state(), replica.head.pid()
    lab.control("reboot", replica.rank.name)
    wait_for(lambda: replica.head.pid() not in (pid, 0), "the head to restart")
    wait_for(replica.answers, "an answer", 900)
    assert replica.state() == before
    replica.run("deploy.yml").expect(True, **both("unchanged"))


def test_a_patch_is_served_and_a_rollback_restores_every_byte_of_both(replica):
    before, packs = replica.state(), ["cpu_current", SCENARIO / "packs" / "greeting"]
    replica.run("deploy.yml", vllm_packs=packs).expect(True, **both("deployed"))
    assert replica.head.client().models.list().data[0].owned_by == "the upgrade"
    replica.run("rollback.yml").expect(True, **both("restored"))
    assert replica.state() == before and replica.answers()
