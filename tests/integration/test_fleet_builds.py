"""Kernel builds through the real playbook, on several nodes and across a lost connection."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.fleet import Fleet, wait_for
from tests.support.kernels import ANSWER, LIBRARY
from tests.support.nodes import program
from tests.support.pack_files import refusal, write_pack
from tests.support.played_node import PlayedNode

pytestmark = pytest.mark.slow

SELF_TEST = """import ctypes, os, vllm
assert ctypes.CDLL(vllm.__path__[0] + "/libexample.so").answer() == 42
print(os.environ["NODE"], file=open(os.environ["TESTED"], "a"))
"""
FAILING = {
    "name": "nice_to_have",
    "command": "exit 1",
    "inputs": ["a.cpp"],
    "outputs": [{"src": "never.so", "dest": "vllm/"}],
    "optional": True,
}


def kernel_pack(folder, source=ANSWER, wrapper="", more=()):
    steps = [{"copy": {"content": SELF_TEST + wrapper, "dest": "vllm/self_test.py"}}]
    kernel = {**LIBRARY, "dest": "vllm/libexample.so", "self_test": "vllm.self_test"}
    return {"vllm_packs": [str(write_pack(folder / "pack", steps, {"a.cpp": source}, kernels=[kernel, *more]))]}


def fleet_with_compiler(folder, count, before_compiling=":"):
    """Each node's compiler writes the node's name to `compiled`, and its self-test to `tested`."""
    fleet = Fleet(folder, count)
    for name, host in fleet.hosts.items():
        script = f'case " $* " in *" -c "*) echo {name} >>{folder}/compiled; {before_compiling};; esac; exec g++ "$@"'
        host.env.update(CXX=str(program(host.folder / "c++", script)), NODE=name, TESTED=str(folder / "tested"))
        host.variables.update(vllm_rehearse_only=True, vllm_toolchain="host")
    return fleet


def names(file):
    return sorted(file.read_text().split()) if file.exists() else []


def descendants(pid):
    children = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):
            children += map(int, file.read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def test_a_fleet_compiles_each_key_once_and_every_node_tests_it(tmp_path):
    fleet = fleet_with_compiler(tmp_path, 3)
    newcomer = fleet.hosts.pop("node3")
    run = fleet.run("deploy", **kernel_pack(tmp_path))
    assert run.status == 0, run.output
    assert len(names(tmp_path / "compiled")) == 1
    assert names(tmp_path / "tested") == ["node1", "node2"]

    fleet.hosts["node3"] = newcomer
    run = fleet.run("deploy", **kernel_pack(tmp_path, wrapper="# only Python has changed\n", more=[FAILING]))
    assert run.status == 0, run.output
    assert all("nice_to_have" in node["summary"] for node in run.data["nodes"].values())
    assert len(names(tmp_path / "compiled")) == 1
    assert "node3" in names(tmp_path / "tested")

    run = fleet.run("deploy", **kernel_pack(tmp_path, "int broken = undeclared;"))
    assert set(run.results.values()) == {"failed"}
    assert "a.cpp:1:14: error" in run.output
    assert len(names(tmp_path / "compiled")) == 2


def test_a_build_outlives_its_connection_and_the_next_run_picks_it_up(tmp_path):
    hold = tmp_path / "hold"
    hold.touch()
    fleet = fleet_with_compiler(tmp_path, 1, f"while [ -e {hold} ]; do sleep 0.1; done")
    variables, cache = kernel_pack(tmp_path), fleet.hosts["node1"].state / "kernels"
    with subprocess.Popen(fleet.command("deploy", **variables), **fleet.options()) as controller:
        try:
            wait_for(lambda: names(tmp_path / "compiled"))
            module_and_controller = [controller.pid, *descendants(controller.pid)]
            assert len(module_and_controller) > 2
            for pid in module_and_controller:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            controller.wait()
            assert not list(cache.glob("*/result.json"))
        finally:
            hold.unlink()

    run = fleet.run("deploy", **variables)

    assert run.status == 0, run.output
    assert names(tmp_path / "compiled") == names(tmp_path / "tested") == ["node1"]


@pytest.fixture
def node(tmp_path):
    node = PlayedNode(tmp_path / "node")
    node.env.update(NODE="node", TESTED=str(tmp_path / "tested"))
    node.variables["vllm_toolchain"] = "host"
    yield node
    node.close()


def test_a_kernel_with_wrong_numbers_is_caught_while_the_old_server_serves(node, tmp_path):
    node.deploy(*kernel_pack(tmp_path)["vllm_packs"])
    before = node.debug()["pid"], (node.site / "vllm/libexample.so").read_bytes()
    wrong = kernel_pack(tmp_path, ANSWER.replace("42", "41"))["vllm_packs"]
    assert "failed its self-test" in refusal(node.deploy, *wrong)
    assert (node.debug()["pid"], (node.site / "vllm/libexample.so").read_bytes()) == before


def test_deleting_the_cache_tries_a_failed_optional_build_again(node, tmp_path):
    outputs = [{"src": "out.bin", "dest": "vllm/", "load": "none"}]
    flaky = {**FAILING, "command": f"cp {tmp_path}/out.bin .", "outputs": outputs}
    packs = kernel_pack(tmp_path, more=[flaky])["vllm_packs"]
    node.deploy(*packs)
    (tmp_path / "out.bin").write_text("built")
    assert node.deploy(*packs)["result"] == "unchanged"

    shutil.rmtree(node.state / "kernels")
    node.deploy(*packs)

    assert (node.site / "vllm/out.bin").read_text() == "built"
    assert node.deploy(*packs)["result"] == "unchanged"


def test_a_fleet_runs_a_shell_script_once_and_leaves_its_other_writes_behind(tmp_path):
    fleet = Fleet(tmp_path, 2)
    script = """cd "$(python3 -c 'import vllm; print(*vllm.__path__)')"
    date +%N >stamp; echo >>"$MODEL_DIR/config.json"; echo >/var/tmp/fleetops-test-note
    """
    pack = write_pack(tmp_path / "pack", [{"shell": {"src": "run.sh"}}], {"run.sh": script})
    first, second = fleet.hosts.values()
    second.env = first.env  # one kind of node has vLLM at one path
    run = fleet.run("deploy", "--diff", vllm_packs=[str(pack)], vllm_install="beside", vllm_rehearse_only=True)
    assert run.status == 0, run.output
    stamps = [file.read_text() for host in (first, second) for file in host.state.glob("views/*/packages/vllm/stamp")]
    assert len(stamps) == 2 and len(set(stamps)) == 1
    assert not os.path.exists("/var/tmp/fleetops-test-note")
    assert (first.model / "config.json").read_text() == "{}"
