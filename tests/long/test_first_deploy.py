"""docs/first-deploy.md, step by step, on real vLLM. With `-s` it prints what that page shows."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.fleet import free_port
from tests.support.pack_files import write_pack
from tools.commands import controller_environment
from tools.layout import CHECKOUT


@pytest.fixture
def demo(tmp_path):
    env = {**controller_environment(), "DEMO_DIR": str(tmp_path / "demo"), "DEMO_PORT": str(free_port())}

    def run(*argv, status=0):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(argv, cwd=CHECKOUT, env=env, text=True, check=False, **streams)
        print("$", *argv, "\n", done.stdout)
        assert done.returncode == status, done.stdout
        return done.stdout

    yield run
    run(sys.executable, "-m", "tools.demo", "stop")


def test_deploy_change_fail_freeze_and_roll_back(demo, tmp_path):
    def play(name, *words, status=0):
        return demo("ansible-playbook", "-i", "inventories/demo", f"{name}.yml", *words, status=status)

    def pid():
        return int(demo(tmp_path / "demo/state/launcher", "status").split()[-1])

    first = re.search(r"deployed  release (\w+)", demo(sys.executable, "-m", "tools.demo", "start"))[1]
    change = ("-e", "vllm_stop_timeout=20", "-e", "vllm_label=second")
    assert "would change" in play("deploy", *change, "--check")
    second = re.search(r"deployed  release (\w+) \(vllm_stop_timeout 30 -> 20\)", play("deploy", *change))[1]

    wrong = {"name": "knows_atlantis", "request": {"path": "/v1/models"}, "expect": ["body.data[0].id == 'atlantis'"]}
    packs = ["cpu_backend", "honor_host", "hot_path", str(write_pack(tmp_path / "picky", [], checks=[wrong]))]
    assert f"It serves release {second} again" in play("deploy", "-e", json.dumps({"vllm_packs": packs}), status=2)

    os.kill(pid(), signal.SIGSTOP)
    assert "The server is frozen" in play("status", status=2)
    assert "not answering)" in play("deploy", *change)
    assert re.search(r"second .* current\n.* possible", play("status"))

    assert f"restored  release {first}" in play("rollback")
    assert "/health" in play("logs", "-e", "vllm_log_lines=5")
    assert "removed" in play("remove")
