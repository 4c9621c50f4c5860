"""Runs the playbooks against this machine, where stock vLLM serves on the GPU with its own kernels."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.fleet import Run, free_port
from tests.support.local_node import GPU_ENV, LocalNode
from tools.layout import CHECKOUT, CONTROLLER, MODEL

OPTION = "STOCK_PYTHON"
MISSING = f"Set {OPTION} to an interpreter with stock vLLM 0.26 or later, and a torch that sees the GPU."
# All that differs from the defaults: many servers share the card, and FlashInfer need not be there.
ARGS = {"served_model_name": "stock", "gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 2**29}
ENV = {"VLLM_USE_FLASHINFER_SAMPLER": "0", **GPU_ENV}


def stock_site():
    code = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
    return Path(subprocess.check_output([os.environ[OPTION], "-c", code], text=True).strip()).parents[1]


def play(playbook, folder, hosts):
    """Returns each host's part of the report. What Ansible prints is added to `output.log`."""
    inventory = folder / "inventory.json"
    inventory.write_text(json.dumps({"gpu-nodes": {"hosts": hosts}}))
    env = {**os.environ, "ANSIBLE_SHOW_CUSTOM_STATS": "true", "ANSIBLE_CALLBACK_RESULT_FORMAT": "json"}
    argv = [CONTROLLER / "bin" / "ansible-playbook", "-i", inventory, f"{playbook}.yml"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    run = Run(subprocess.run(argv, cwd=CHECKOUT, env=env, text=True, check=False, **streams))
    with (folder / "output.log").open("a") as log:
        log.write(run.output)
    assert run.data, run.output
    return run.data["nodes"]


class StockNode(LocalNode):
    def __init__(self, folder):
        super().__init__(folder, free_port())

    def play(self, playbook, **variables):
        """The host's variables stay in `given`."""
        stock = {"vllm_python": os.environ[OPTION], "vllm_install": "beside", "vllm_args": ARGS, "vllm_env": ENV}
        self.given = {**self.place, **stock, "vllm_model": str(MODEL), **variables}
        return play(playbook, self.folder, {"gpu": self.given})["gpu"]

    def deploy(self, **variables):
        report = self.play("deploy", **variables)
        assert report["result"] == "deployed", report
        return report
