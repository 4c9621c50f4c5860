import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import machine

from tests.support.nodes import write

GIB = 1 << 30


@pytest.mark.parametrize(
    ("cores", "memory_mib", "ceiling", "expected"),
    [(64, 16384, None, 5), (64, 16384, 32, 5), (64, 16384, 2, 2), (2, 500_000, None, 2), (64, 100, None, 1)],
)
def test_jobs_are_capped_by_memory(cores, memory_mib, ceiling, expected):
    assert machine.jobs(cores, memory_mib, machine.MIB_PER_HEAVY_JOB, ceiling) == expected


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_gib"),
    [
        ("", {}, 64),
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": GIB}, 64),
        ("0::/a/b", {"a/memory.max": 8 * GIB, "a/memory.current": 6 * GIB, "a/memory.stat": f"inactive_file {GIB}"}, 3),
        ("4:memory:/hidden", {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": 2 * GIB}, 2),
    ],
)
def test_a_containers_limit_counts(tmp_path, cgroup, files, expected_gib):
    write(tmp_path / "proc/meminfo", f"MemFree: 1 kB\nMemAvailable:   {64 << 20} kB\n")
    write(tmp_path / "proc/self/cgroup", cgroup)
    for name, value in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, f"{value}\n")
    assert machine.available_mib(str(tmp_path)) == expected_gib << 10
