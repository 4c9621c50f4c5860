"""`make demo` with real vLLM, in a folder and on a port of its own."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.altered import Demo
from tools.layout import CHECKOUT


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def make(tmp_path, port, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other tests, torch's threads mostly wait for each other

    def run(target):
        command = ["make", target, f"DEMO_DIR={tmp_path}", f"DEMO_PORT={port}", f"PYTHON={shlex.quote(sys.executable)}"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
        done = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True, timeout=1200, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    yield run
    run("demo-stop")


@pytest.mark.slow
def test_the_demo_answers_changes_nothing_twice_and_reverts_a_wrong_release(make, tmp_path, port):
    def status():
        return subprocess.run(
            [sys.executable, tmp_path / "state" / "launcher", "status"], capture_output=True, text=True, check=False
        ).stdout

    first = make("demo")
    assert re.search(r"^Answer: .*Paris", first, re.MULTILINE)
    assert "make demo-stop" in first
    curl = shlex.split(re.search(r"^Try it: +(curl .*)", first, re.MULTILINE)[1])
    answer = json.loads(subprocess.run([*curl, "--noproxy", "*"], capture_output=True, check=True).stdout)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    running = status()
    pid = re.search(r"running, pid (\d+)", running)[1]
    assert b"OMP_NUM_THREADS=1" in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")

    assert re.search(r"^demo +: ok=\d+ +changed=0 ", make("demo"), re.MULTILINE)
    assert status() == running

    Demo(tmp_path, port).expect_revert("attention_scale")  # tests/long has all the others, and the harmless ones

    make("demo-stop")
    assert "stopped" in status()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
