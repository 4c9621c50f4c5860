"""An optional kernel that does not build or load leaves no file, and stays in sight."""

import subprocess

import pytest

from tests.support.kernels import ANSWER, LIBRARY
from tests.support.pack_files import write_pack
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow

TARGET = "vllm/libexample.so"
OPTIONAL = {**LIBRARY, "dest": TARGET, "optional": True}
UNDEFINED = 'extern "C" int missing; extern "C" int answer() { return missing; }\n'


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    fleet = PlayedFleet(tmp_path, 1, monkeypatch)
    fleet.node = fleet.hosts["node1"]
    fleet.node.variables["vllm_toolchain"] = "host"
    yield fleet
    fleet.stop()


@pytest.fixture
def good(tmp_path):
    compiler = ["g++", "-shared", "-x", "c++", "-", "-o", tmp_path / "good.so"]
    subprocess.run(compiler, input=ANSWER.replace("42", "7").encode(), check=True)
    return (tmp_path / "good.so").read_bytes()


def deploy(fleet, good, source, kernel=OPTIONAL, **variables):
    steps = [{"copy": {"src": "good.so", "dest": TARGET}}]
    pack = write_pack(fleet.folder / "pack", steps, {"a.cpp": source, "good.so": good}, kernels=[kernel])
    return fleet.play("deploy", vllm_packs=[str(pack)], **variables).data["nodes"]["node1"]


def test_a_binary_that_does_not_load_replaces_no_good_one(fleet, good):
    another = {"vllm_stop_timeout": 3}
    for variables, result in (({}, "deployed"), ({}, "unchanged"), (another, "deployed")):
        line = deploy(fleet, good, UNDEFINED, **variables)
        assert line["result"] == result and "undefined symbol: missing" in line["summary"], line
        assert (fleet.node.site / TARGET).read_bytes() == good
        assert TARGET not in " ".join(line["differences"])
        assert "undefined symbol: missing" in "\n".join(fleet.play("status").report)

    assert deploy(fleet, good, ANSWER)["left_out"] == []
    assert (fleet.node.site / TARGET).read_bytes() != good
    assert "left out" not in "\n".join(fleet.play("status").report)
    fleet.play("rollback")
    assert (fleet.node.site / TARGET).read_bytes() == good
    assert "undefined symbol: missing" in "\n".join(fleet.play("status").report)


def test_correcting_how_it_is_loaded_tries_it_again(fleet, good):
    assert "lacks anwser" in deploy(fleet, good, ANSWER, {**OPTIONAL, "exports": ["anwser"]})["summary"]
    assert deploy(fleet, good, ANSWER, {**OPTIONAL, "exports": ["answer"]})["left_out"] == []
    assert (fleet.node.site / TARGET).read_bytes() != good


def test_a_failed_build_is_reported_in_the_compilers_words(fleet, good):
    summary = deploy(fleet, good, "int broken = undeclared;\n")["summary"]
    assert "a.cpp:1:14: error" in summary and "undeclared" in summary and ".." not in summary
    assert "a.cpp:1:14: error" in "\n".join(fleet.play("status").report)
