import os

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import gpus

from tests.support.nodes import program


@pytest.mark.parametrize(
    ("vendor", "row", "expected"),
    [
        (
            gpus.ILUVATAR,
            "0, Iluvatar MR-V50, 16384 MiB, 116 MiB, 0 %, 30 C",
            {"arch": "ivcore11", "memory_total_mib": 16384, "memory_used_mib": 116, "uuid": None, "fault": None},
        ),
        (
            gpus.ILUVATAR,
            "3, Iluvatar BI-V100, 32768 MiB, 0 MiB, 7 %, 41 C, GPU-1, 3.2.1",
            {"index": 3, "arch": "ivcore10", "driver": "3.2.1", "utilization_percent": 7, "temperature_c": 41},
        ),
        (gpus.ILUVATAR, "0, Iluvatar BI-V150, 32768 MiB, 0 MiB, 0 %, 41 C", {"arch": "ivcore11"}),
        (gpus.ILUVATAR, "0, Iluvatar TG-V200, 32768 MiB, 0 MiB, 0 %, 41 C", {"arch": None}),
        (gpus.ILUVATAR, "0, Iluvatar BI-V100, 32768 MiB, 0 MiB, 0 %, 0 C", {"fault": "its temperature reads 0 C"}),
        (
            gpus.NVIDIA,
            "0, NVIDIA H100 80GB HBM3, 81559 MiB, 1 MiB, 0 %, 28, GPU-5c, 580.65.06, 9.0",
            {"arch": "sm_90", "temperature_c": 28, "fault": None},
        ),
        (
            gpus.NVIDIA,
            "0, NVIDIA GB10, [N/A], [N/A], [N/A], 35, GPU-5c, 580.65.06, 12.1",
            {"arch": "sm_121", "memory_total_mib": None, "fault": None},
        ),
        (
            gpus.NVIDIA,
            "1, NVIDIA A100, 40960 MiB, 0 MiB, 0 %, [GPU requires reset], GPU-5c, 535.1, 8.0",
            {"fault": "its temperature.gpu reads [GPU requires reset]"},
        ),
    ],
)
def test_rows(vendor, row, expected):
    (gpu,) = gpus.parse(vendor, f"WARNING: infoROM is corrupted\n\n{row}\r\n")
    assert {key: gpu[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("script", "finding"),
    [
        ("echo 'couldn t communicate with the driver'; exit 9", "exited with 9:\ncouldn t communicate"),
        ("echo 'No devices were found'", "listed no GPU"),
        ("echo '0, half a row'", "printed '0, half a row'"),
    ],
)
def test_a_failing_tool_is_a_finding(tmp_path, script, finding):
    cards, error = gpus.observe(gpus.NVIDIA, str(program(tmp_path / "smi", script)), os.environ, 60)
    assert cards == []
    assert finding in error


def test_a_hanging_tool_is_a_finding(tmp_path):
    cards, error = gpus.observe(gpus.ILUVATAR, str(program(tmp_path / "smi", "sleep 600")), os.environ, 0.1)
    assert cards == []
    assert "gave no answer within 0.1 s" in error


@pytest.mark.skipif(os.geteuid() != 0, reason="changes a file's group")
def test_device_groups_leave_out_root_and_unnamed_ones(tmp_path, monkeypatch):
    for number, gid in enumerate((0, 1, 54321)):
        (tmp_path / f"card{number}").touch()
        os.chown(tmp_path / f"card{number}", 0, gid)
    monkeypatch.setattr(gpus, "VENDORS", [gpus.NVIDIA._replace(devices=[f"{tmp_path}/card*"])])
    assert (gpus.device_groups("nvidia"), gpus.device_groups("cpu")) == ([(tmp_path / "card1").group()], [])
