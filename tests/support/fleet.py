"""Nodes in temporary folders, each with the stand-in vLLM and a loopback port, for the real playbooks."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.support.pack_files import write_files, write_pack

ROOT = Path(__file__).resolve().parents[2]
FAKE_VLLM = Path(__file__).with_name("fake_vllm")
# coverage.py is only in this environment.
MODULES_PYTHON = ("FLEETOPS_COVERAGE_START" not in os.environ and os.environ.get("FLEETOPS_PYTHON38")) or sys.executable


def free_port():
    """Below the ephemeral range, where no outgoing connection takes it before the server does."""
    while True:
        port = 20000 + int.from_bytes(os.urandom(2), "big") % 12000
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def release_pack(folder, faults="", version="1", steps=(), **keys):
    """A pack that edits one of the stand-in's files and adds another, which switches `faults` on."""
    own = [
        {"append": {"path": "vllm/__init__.py", "content": f"RELEASE = {version!r}\n"}},
        {"copy": {"content": faults, "dest": "vllm/faults.txt"}},
    ]
    pins = {"vllm/__init__.py": (FAKE_VLLM / "vllm" / "__init__.py").read_bytes()}
    return str(write_pack(folder, [*own, *steps], pins=pins, **keys))


class Host:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.python = str(python)
        self.site = folder / "site"
        self.state = folder / "state"
        self.port = free_port()
        shutil.copytree(FAKE_VLLM, self.site, ignore=shutil.ignore_patterns("__pycache__"))
        model = {"config.json": "{}", "tokenizer.json": "{}", "pytorch_model.bin": "weights" * 1000}
        self.model = write_files(folder / "model", model)
        self.env = {"PYTHONPATH": str(self.site), "PYTHONDONTWRITEBYTECODE": "1"}
        self.variables = {}

    def inventory(self):
        return {
            "ansible_connection": "local",
            "ansible_python_interpreter": MODULES_PYTHON,
            "vllm_python": self.python,
            "vllm_env": self.env,
            "vllm_state_dir": str(self.state),
            "vllm_model": str(self.model),
            "vllm_port": self.port,
            "vllm_service_manager": "process",
            "vllm_stop_timeout": 2,
            **self.variables,
        }

    def http(self, path, body=None, key=None, timeout=60):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        if key:
            request.add_header("Authorization", f"Bearer {key}")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=timeout) as answer:
            return answer.read().decode()

    def debug(self):
        return json.loads(self.http("/debug"))

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def service(self):
        file = self.state / "state.json"
        return (json.loads(file.read_text())["service"] if file.exists() else None) or {}

    def launcher(self, *words, **options):
        return subprocess.run([self.state / "launcher", *words], capture_output=True, text=True, check=False, **options)

    def stop(self):
        if (self.state / "process.json").exists():
            self.launcher("stop")


class Run:
    def __init__(self, finished):
        self.status = finished.returncode
        self.output = finished.stdout
        self.data = None
        for line in self.output.splitlines():
            if line.startswith("\tRUN: "):
                self.data = json.loads(line.partition("RUN: ")[2])["vllm"]

    @property
    def results(self):
        assert self.data, self.output
        return {host: node["result"] for host, node in self.data["nodes"].items()}


class Fleet:
    def __init__(self, folder, count):
        self.folder, self.checkout, self.programs = folder, ROOT, Path(sys.executable).parent
        self.hosts = {f"node{number}": Host(folder / f"node{number}") for number in range(1, count + 1)}

    def command(self, playbook, *words, **variables):
        hosts = {name: host.inventory() for name, host in self.hosts.items()}
        (self.folder / "hosts.json").write_text(json.dumps({"gpu-nodes": {"hosts": hosts}}))
        (self.folder / "variables.json").write_text(json.dumps(variables))
        program = self.programs / "ansible-playbook"
        options = ["-i", self.folder / "hosts.json", "-l", "gpu-nodes", "-e", f"@{self.folder / 'variables.json'}"]
        return [program, f"{playbook}.yml", *options, *words]

    def options(self):
        env = {**os.environ, "ANSIBLE_SHOW_CUSTOM_STATS": "true", "ANSIBLE_CALLBACK_RESULT_FORMAT": "json"}
        env["ANSIBLE_CONFIG"] = str(self.checkout / "ansible.cfg")
        env["ANSIBLE_LOCAL_TEMP"] = env["ANSIBLE_REMOTE_TMP"] = str(self.folder / "tmp")
        if self.checkout != ROOT:  # its modules have today's names, and other lines
            env.pop("FLEETOPS_COVERAGE_START", None)
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return {"cwd": self.checkout, "env": env, "text": True, **streams}

    def run(self, playbook, *words, **variables):
        return Run(subprocess.run(self.command(playbook, *words, **variables), check=False, **self.options()))

    def stop(self):
        for host in self.hosts.values():
            host.stop()
