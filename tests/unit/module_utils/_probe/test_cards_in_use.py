"""From a stand-in for the vendor's tool to the preflight's verdict."""

import json
import os
import shlex
import sys

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels import plan
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import preflight
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import gpus, node

from tests.support.nodes import install, program, write

LOST = "Unable to determine the device handle for GPU"
ROCM_CARD = {
    "Card series": "Instinct MI210",
    "Unique ID": "0xabc",
    "VRAM Total Memory (B)": str(64 << 30),
    "VRAM Total Used Memory (B)": str(11 << 20),
    "GPU use (%)": "3",
    "Temperature (Sensor edge) (C)": "N/A",
    "Temperature (Sensor junction) (C)": "41.0",
}
ROCM_SMI = {**{f"card{number}": ROCM_CARD for number in range(4)}, "system": {"Driver version": "6.8.5"}}
AMD_CARD = {"asic": {"market_name": "MI300X", "target_graphics_version": "gfx942"}, "vram": "N/A"}
AMD_SMI = [{"gpu": number, **AMD_CARD} for number in range(4)]


def printing(*lines, status=0):
    return f"printf '%s\\n' {shlex.join(lines)}; exit {status}"


def a100(index):
    return f"{index}, NVIDIA A100, 40960 MiB, 0 MiB, 0 %, 30, GPU-{index}c, 535.1, 8.0"


@pytest.fixture
def observe(tmp_path, monkeypatch):
    def with_tool(tool, script, torch="cuda = '12.1'\nhip = None"):
        monkeypatch.setattr(gpus, "VENDORS", [vendor for vendor in gpus.VENDORS if vendor.tool == tool])
        install(tmp_path, "vllm", "0.6.3")
        write(install(tmp_path, "torch", "2.4.0") / "version.py", torch)
        program(tmp_path / "bin" / tool, script)
        where = {"PATH": f"{tmp_path}/bin"} if tool == "nvidia-smi" else {"ROCM_PATH": str(tmp_path)}
        return node.observe(sys.executable, {"PYTHONPATH": str(tmp_path), **where})

    return with_tool


def verdict(facts, ranks, **env):
    return "\n".join(preflight.problems(facts, "org/model", {"tensor-parallel-size": ranks}, env, "/"))


def test_a_warning_of_the_inforom_fails_no_card(observe):
    script = printing(a100(0), "WARNING: infoROM is corrupted at gpu 0000:3B:00.0", a100(1), status=14)
    assert verdict(observe("nvidia-smi", script), 2) == ""


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"{LOST}1: 0000:3B:00.0: Unknown Error", 15),
        (f"{LOST} 0000:3B:00.0: GPU is lost.  Reboot the system to recover this GPU", 15),
        (f"{LOST}0000:3B:00.0: Unknown Error", 255),
        ("1, " + ", ".join(["[GPU is lost]"] * 8), 15),
    ],
)
def test_a_lost_card_counts_only_if_the_server_would_use_it(observe, line, status):
    healthy = observe("nvidia-smi", printing(*map(a100, range(3))))
    facts = observe("nvidia-smi", printing(a100(0), line, a100(2), status=status))
    assert (verdict(facts, 1), verdict(facts, 2, CUDA_VISIBLE_DEVICES="0,2")) == ("", "")
    assert verdict(facts, 2).startswith("GPU 1 (") and "is sick" in verdict(facts, 1, CUDA_VISIBLE_DEVICES="1")
    assert (facts["kind"], plan._architectures(plan.Nvcc(facts), None)) == (healthy["kind"], ["sm_80"])


@pytest.mark.parametrize("script", [printing(a100(0), status=9), printing(f"{LOST}0000:3B:00.0: lost", status=15)])
def test_a_failure_of_the_driver_still_refuses_the_node(observe, script):
    assert "The GPUs cannot be listed" in verdict(observe("nvidia-smi", script), 1)


def test_a_driver_without_compute_cap(observe):
    refusal = printing('Field "compute_cap" is not a valid field to query.', status=2)
    facts = observe("nvidia-smi", f'case "$2" in *compute_cap*) {refusal};; esac; {printing(a100(0)[:-5])}')
    assert (verdict(facts, 1), [(gpu["uuid"], gpu["arch"]) for gpu in facts["gpus"]]) == ("", [("GPU-0c", None)])


@pytest.mark.parametrize(
    ("tool", "answer", "expected"),
    [
        ("rocm-smi", ROCM_SMI, {"memory_total_mib": 65536, "memory_used_mib": 11, "temperature_c": 41}),
        ("rocm-smi", ROCM_SMI, {"name": "Instinct MI210", "uuid": "GPU-0000000000000abc", "driver": "6.8.5"}),
        ("amd-smi", AMD_SMI, {"name": "MI300X", "arch": "gfx942", "memory_total_mib": None}),
        ("amd-smi", {"gpu_data": AMD_SMI}, {"index": 3, "fault": None}),
    ],
)
def test_an_amd_node(observe, tool, answer, expected):
    facts = observe(
        tool, printing("WARNING: low power state", json.dumps(answer, indent=1)), "cuda = None\nhip = '6.2'"
    )
    assert (facts["platform"], {key: facts["gpus"][3][key] for key in expected}) == ("amd", expected)
    assert (verdict(facts, 4), verdict(facts, 2, HIP_VISIBLE_DEVICES="2,3")) == ("", "")
    assert "ROCR_VISIBLE_DEVICES=2,3 with HIP_VISIBLE_DEVICES=1,2 leaves 1" in verdict(
        facts, 2, ROCR_VISIBLE_DEVICES="2,3", HIP_VISIBLE_DEVICES="1,2"
    )


@pytest.mark.parametrize("printed", ["ERROR: Driver not initialized", '{"card0": ', '{"card0": 1}'])
def test_an_amd_tool_that_lists_nothing(observe, printed):
    assert "cannot be listed" in verdict(observe("rocm-smi", printing(printed)), 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="changes a file's group")
@pytest.mark.parametrize(("hip", "platform"), [("'6.2'", "amd"), ("None", "cpu")])
def test_the_groups_of_an_amd_node_count_if_its_torch_can_use_the_gpus(observe, tmp_path, monkeypatch, hip, platform):
    devices = [write(tmp_path / "dev" / name) for name in ("kfd", "dri/renderD128")]
    for gid, device in enumerate(devices, 1):
        os.chown(device, 0, gid)
    monkeypatch.setattr(gpus, "VENDORS", [gpus.ROCM._replace(devices=[f"{tmp_path}{d}" for d in gpus.ROCM.devices])])
    facts = observe("rocm-smi", printing(json.dumps(ROCM_SMI)), f"cuda = None\nhip = {hip}")
    groups = sorted(device.group() for device in devices if platform == "amd")
    assert (facts["platform"], facts["gpu_groups"]) == (platform, groups)
