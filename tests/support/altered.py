"""Releases of real vLLM whose numbers are changed, for better or worse. The demo serves them."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.fleet import Run
from tests.support.pack_files import write_pack
from tools import install
from tools.commands import controller_environment
from tools.layout import CHECKOUT, VENDOR_SITE

# Each with a probe that must name it.
WRONG = {
    "rotary_base": "fixed prompts",
    "attention_scale": "fixed prompts",
    "lost_middle": "at a long context",
    "crossed_caches": "batch",
    "top_p_drops_best": "top-p",
    "zeroed_mlp": "fixed prompts",
    "gelu_for_silu": "fixed prompts",
    "norm_epsilon": "fixed prompts",
    "coarse_cache": "fixed prompts",
    "logit_scale": "fixed prompts",
    "decode_position": "short context",
    "lost_newest": "short context",
    "top_k_ignored": "top-k",
    "temperature_ignored": "temperature",
    "template_without_ends": "chat",
}
HARMLESS = ("reference_ops", "half_activations", "half_cache", "double_norm")
HARMLESS_FLAGS = {"few_sequences": {"max_num_seqs": 3}, "wide_blocks": {"block_size": 32}}
TARGET = "vllm/model_executor/models/llama.py"


def pack(folder):
    steps = [
        {"copy": {"src": "alterations.py", "dest": "vllm/alterations.py"}},
        {"append": {"path": TARGET, "content": "\n__import__('vllm.alterations')\n"}},
    ]
    source = Path(__file__).with_name("alterations") / "alterations.py"
    pins = {TARGET: (VENDOR_SITE / TARGET).read_bytes()}
    return str(write_pack(folder / "altered", steps, {source.name: source.read_bytes()}, pins))


class Demo:
    """The demo's inventory, in a folder and on a port of its own."""

    def __init__(self, folder, port):
        self.folder, self.pack = folder, pack(folder)
        self.env = {**controller_environment(), "DEMO_DIR": str(folder), "DEMO_PORT": str(port)}
        self.env |= {"ANSIBLE_SHOW_CUSTOM_STATS": "true", "ANSIBLE_CALLBACK_RESULT_FORMAT": "json"}
        if not (folder / "site").exists():
            install.copy_vllm(folder / "site")

    def play(self, playbook, alteration="", flags=None, **variables):
        """Returns the node's part of the report."""
        given = yaml.safe_load((CHECKOUT / "inventories/demo/group_vars/gpu-nodes.yml").read_text())["demo_0_6_3"]
        variables = {
            "vllm_packs": [*given["packs"], self.pack],
            "vllm_env": {
                "PYTHONPATH": str(self.folder / "site"),
                "VLLM_CPU_KVCACHE_SPACE": "1",
                "OMP_NUM_THREADS": "1",
                "ALTERATION": alteration,
            },
            "vllm_args": {**given["args"], **(flags or {})},
            **variables,
        }
        argv = ["ansible-playbook", "-i", "inventories/demo", f"{playbook}.yml", "-e", json.dumps(variables)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        run = Run(subprocess.run(argv, cwd=CHECKOUT, env=self.env, text=True, check=False, **streams))
        assert run.data, run.output
        node = run.data["nodes"]["demo"]
        print(playbook, alteration, flags or "", node["result"], node["summary"], node.get("agreement"))
        return node

    def expect_revert(self, alteration):
        node = self.play("deploy", alteration)
        assert node["result"] == "rolled back", node
        assert any(WRONG[alteration] in name for name in re.findall(r"The probe '(.*?)' failed", node["failure"])), node

    def expect_agreement(self, name, **variables):
        node = self.play("deploy", name, HARMLESS_FLAGS.get(name), **variables)
        assert node["result"] == "deployed" and node["summary"].endswith(
            "Its answers match those of the last good release"
        ), node
