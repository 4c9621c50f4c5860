"""How many compilers a node can run at once, next to a server that must not be killed for memory."""

from __future__ import annotations

import os
import re
from typing import Iterator

# A translation unit with torch's headers takes about this much; one without, far less.
MIB_PER_HEAVY_JOB = 3072
MIB_PER_LIGHT_JOB = 1024
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8") as stream:
            return stream.read().strip()
    except OSError:  # a node has the files of one cgroup version, and a container only some of those
        return ""


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _room_in_cgroups(root: str) -> Iterator[int]:
    """Bytes left under each limit above this process. /proc/meminfo shows a container its host's memory."""
    groups = dict(line.split(":", 2)[1:] for line in _read(root, "proc/self/cgroup").splitlines())
    for controller, limit_file, usage_file, reclaimable in _CGROUP_FILES:
        parts = groups.get(controller, "").strip("/").split("/")
        for depth in range(len(parts) + 1):
            folder = os.path.join(root, "sys/fs/cgroup", controller, *parts[:depth])
            limit, usage = _read(folder, limit_file), _read(folder, usage_file)
            if limit.isdigit() and usage.isdigit():
                yield int(limit) - int(usage) + _field(_read(folder, "memory.stat"), reclaimable)


def available_mib(root: str = "/") -> int:
    return max(0, min([_field(_read(root, "proc/meminfo"), "MemAvailable") << 10, *_room_in_cgroups(root)])) >> 20


def jobs(cores: int, memory_mib: int, mib_per_job: int, ceiling: int | None) -> int:
    return max(1, min(cores, memory_mib // mib_per_job, ceiling or cores))
