"""Wrong and harmless releases of real vLLM under default settings, then load, a hang and a comparison.

With `-s` it prints the sizes that docs/figures.md gives.
"""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.altered import HARMLESS, HARMLESS_FLAGS, WRONG, Demo
from tests.support.fleet import free_port, is_alive, wait_for


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    demo = Demo(tmp_path_factory.mktemp("demo"), free_port())
    assert demo.play("deploy", vllm_label="right")["summary"].endswith(
        "It answers alike when asked again, and had no earlier release or reference to match"
    )
    yield demo
    demo.play("remove")


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_release_reverts(demo, name):
    demo.expect_revert(name)


@pytest.mark.parametrize("name", [*HARMLESS, *HARMLESS_FLAGS])
@pytest.mark.parametrize("run", range(5))
def test_a_harmless_release_is_deployed(demo, name, run):
    """Each is compared with the one before, so two roundings meet."""
    demo.expect_agreement(name, vllm_stop_timeout=31 + run)


def test_a_repair_needs_no_excuse(demo):
    assert demo.play("deploy", "zeroed_mlp", vllm_expect_change=True)["result"] == "deployed"
    assert "it predicts the fixed text better" in demo.play("deploy")["summary"]


def test_load_and_a_frozen_server(demo):
    node = demo.play("deploy", vllm_load={"concurrency": 2, "requests": 2, "max_tokens": 8}, vllm_hang_timeout=60)
    assert 1850 < node["load"]["prompt_tokens"] <= 2040

    def status():
        return subprocess.run(
            [demo.folder / "state/launcher", "status"], capture_output=True, text=True, check=False
        ).stdout

    pid = int(status().split()[-1])
    os.kill(pid, signal.SIGSTOP)
    with socket.create_connection(("127.0.0.1", int(demo.env["DEMO_PORT"]))):
        wait_for(lambda: not is_alive(pid), 200)
    wait_for(lambda: "running" in status())
    assert demo.play("verify")["result"] == "verified"


def test_compare(demo):
    found = demo.play("deploy")["release"]
    variants = {
        "one at a time": {"args": {"max_num_seqs": 1}},
        "wrong scale": {"env": {"ALTERATION": "attention_scale"}},
    }
    load = {"prompt_tokens": 150, "max_tokens": 24, "requests": 8}
    node = demo.play("compare", vllm_variants=variants, vllm_load=load, vllm_compare_dir=str(demo.folder))
    assert (node["result"], node["release"]) == ("compared", found)
    serial, wrong, _ = json.loads(next(Path(demo.folder).glob("demo-*.json")).read_text())["variants"]
    assert (serial["answers"], serial["figures"]["tokens_per_second"]["verdict"]) == ("agree", "worse")
    assert wrong["answers"].startswith("The answers differ")
