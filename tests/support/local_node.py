"""This machine as a node that needs neither root nor systemd."""

import os
import shutil
import subprocess
import sys

GPU_ENV = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES") if name in os.environ}


class LocalNode:
    def __init__(self, folder, port):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.state, self.port = folder, folder / "state", port
        self.place = {
            "ansible_connection": "local",
            "ansible_become": False,
            "ansible_python_interpreter": "{{ ansible_playbook_python }}",
            "vllm_service_manager": "process",
            "vllm_state_dir": str(self.state),
            "vllm_port": self.port,
        }

    def stop(self):
        """For good: a server that is only stopped keeps its share of the GPU."""
        if (self.state / "process.json").exists():  # after a failed first deploy the launcher has nothing to stop
            subprocess.run([sys.executable, self.state / "launcher", "stop"], check=False, stdout=subprocess.DEVNULL)
        shutil.rmtree(self.state, ignore_errors=True)
