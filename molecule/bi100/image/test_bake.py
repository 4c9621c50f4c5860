"""The vendor's image in a Dockerfile: root, with no GPU, no systemd, no model and no privileges."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support import bi100_lab as node
from tests.support.fleet import wait_for
from tools.lab import access
from tools.layout import CHECKOUT

LAUNCHER = "/var/lib/vllm-fleet/launcher"


@pytest.fixture(scope="module", autouse=True)
def baked():
    subprocess.run([sys.executable, "-m", "tools.lab", "reset", node.NODE], cwd=CHECKOUT, check=True)
    node.install_image(["clang++"])
    unset = dict.fromkeys(("vllm_originals", "vllm_legacy_stop", "vllm_legacy_start"), "")
    run = node.playbook(
        "bake",
        ansible_python_interpreter="/opt/node/python-in-container",
        ansible_control_path="none",  # the connection from before the reset is dead
        vllm_model="/mounted/later",
        **unset,
    )
    assert run.results == {node.NODE: "baked"}, run.output
    return run


@contextmanager
def container(command):
    node.ssh(f"/opt/node/container env {command} >/var/log/container.log 2>&1 </dev/null & echo $! >/run/container.pid")
    try:
        yield node.server()
    finally:
        node.ssh("kill -KILL $(cat /run/container.pid)")
        wait_for(lambda: not node.ssh("ss -Hltn sport = 1111"))


def test_the_image_has_the_scripts_files_and_kernels_but_no_server_or_key(baked):
    differing = node.installed_files().items() ^ node.as_found().items()
    assert {path.rpartition("/")[2] for path, _ in differing} == {"listener.py", "api_server.py"}
    assert "verify" in baked.data["nodes"][node.NODE]["summary"]
    assert node.ask("/debug") is None
    assert node.ssh(f"grep -rlF -e {access.API_KEY.read_text()} /var/lib/vllm-fleet /etc || true") == b""


def test_the_launcher_is_the_entrypoint():
    with container(f"VLLM_API_KEY={access.API_KEY.read_text()} {LAUNCHER} --max-model-len 4096") as server:
        assert server["pid"] == 1
        assert server["argv"][:2] == ["--model", "/mounted/later"]
        assert server["argv"][-2:] == ["--max-model-len", "4096"]
        assert server["env"]["VLLM_ATTENTION_BACKEND"] == "XFORMERS"


def test_the_launcher_opens_no_port_without_a_key():
    assert b"launcher: " in node.ssh(f"! /opt/node/container {LAUNCHER} 2>&1")


def test_the_platforms_own_command_works_too():
    command = "python3 -m vllm.entrypoints.openai.api_server --host 0.0.0.0 --port 1111 --reasoning-parser qwen3"
    with container(f"PYTHONPATH={node.COREX_SITE} {command}") as server:
        assert "FLEETOPS_VLLM_RELEASE" not in server["env"]
        assert server["env"]["HOOK"].startswith("/var/lib/vllm-fleet/views/")
