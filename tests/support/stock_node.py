"""Runs the playbooks against this machine, where stock vLLM serves on the GPU with its own kernels."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.fleet import Run, free_port
from tools.layout import CHECKOUT, CONTROLLER, MODEL

OPTION = "STOCK_PYTHON"
MISSING = f"Set {OPTION} to an interpreter with stock vLLM 0.26 or later, and a torch that sees the GPU."
# All that differs from the defaults: many servers share the card, and FlashInfer need not be there.
ARGS = {"served_model_name": "stock", "gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 2**29}
ENV = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    **{name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES") if name in os.environ},
}


def stock_site():
    code = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
    return Path(subprocess.check_output([os.environ[OPTION], "-c", code], text=True).strip()).parents[1]


class StockNode:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.state, self.port = folder, folder / "state", free_port()

    def play(self, playbook, **variables):
        """Returns the node's part of the report. What Ansible prints is added to `output.log`."""
        host = {
            "ansible_connection": "local",
            "ansible_become": False,
            "ansible_python_interpreter": "{{ ansible_playbook_python }}",
            "vllm_service_manager": "process",
            "vllm_state_dir": str(self.state),
            "vllm_port": self.port,
            "vllm_python": os.environ[OPTION],
            "vllm_install": "beside",
            "vllm_model": str(MODEL),
            "vllm_args": ARGS,
            "vllm_env": ENV,
            **variables,
        }
        inventory = self.folder / "inventory.json"
        inventory.write_text(json.dumps({"gpu-nodes": {"hosts": {"gpu": host}}}))
        env = {**os.environ, "ANSIBLE_SHOW_CUSTOM_STATS": "true", "ANSIBLE_CALLBACK_RESULT_FORMAT": "json"}
        argv = [CONTROLLER / "bin" / "ansible-playbook", "-i", inventory, f"{playbook}.yml"]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        run = Run(subprocess.run(argv, cwd=CHECKOUT, env=env, text=True, check=False, **streams))
        with (self.folder / "output.log").open("a") as log:
            log.write(run.output)
        assert run.data, run.output
        return run.data["nodes"]["gpu"]

    def deploy(self, **variables):
        report = self.play("deploy", **variables)
        assert report["result"] == "deployed", report
        return report

    def stop(self):
        """For good: a server that is only stopped keeps its share of the GPU."""
        if (self.state / "process.json").exists():
            subprocess.run([os.environ[OPTION], self.state / "launcher", "stop"], check=True, stdout=subprocess.DEVNULL)
        shutil.rmtree(self.state, ignore_errors=True)
