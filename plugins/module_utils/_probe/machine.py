"""The machine: what decides whether another node's binary runs here, and how many compilers fit beside a server."""

from __future__ import annotations

import os
import platform
import re
from typing import Iterator, TypedDict

from .._base import digests

# These come and go with the kernel and the microcode, and no compiler emits code for them.
_NO_INSTRUCTIONS = re.compile(
    r"ibrs|ibpb|stibp|ssbd|amd_|pti$|md_clear|flush_l1d|arch_|hypervisor|tsc_|\w*_tsc$|hwp|cpuid|split_lock|user_shstk"
)
# c10::Error's constructor takes a std::string, whose mangled name tells the two C++ ABIs apart.
_ERROR_CONSTRUCTOR = re.compile(rb"_ZN3c105ErrorC[12]ENS_14SourceLocationE(Ss|NSt7__cxx11)")
_ROCM_BUILD = re.compile(r"^hip\b.*= ['\"]", re.MULTILINE)


class Machine(TypedDict):
    arch: str
    libc: str
    cpu_features: str  # a digest


class Torch(TypedDict):
    path: str
    version: str | None
    cxx11_abi: bool | None
    cpu_only: bool


def cpu_features(cpuinfo: str) -> list[str]:
    found = re.search(r"^(?:flags|Features|cpu|isa)\s*:(.*)$", cpuinfo, re.MULTILINE)
    return sorted(flag for flag in found[1].split() if not _NO_INSTRUCTIONS.match(flag)) if found else []


def cxx11_abi(libc10: bytes) -> bool | None:
    found = _ERROR_CONSTRUCTOR.search(libc10)
    return found[1] != b"Ss" if found else None


def _read(path: str, limit: int = -1) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read(limit)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def observe_machine() -> Machine:
    features = cpu_features(_read("/proc/cpuinfo", 8192).decode())
    return Machine(
        arch=platform.machine(),
        libc=" ".join(platform.libc_ver()).strip() or "unknown",
        cpu_features=digests.of_value(features)[:12],
    )


def observe_torch(path: str, version: str | None) -> Torch:
    """Read from torch's files, since importing it takes seconds."""
    about = _read(os.path.join(path, "version.py")).decode(errors="replace")
    # The metadata of a wheel from PyPI leaves out the `+cu121` that version.py has.
    own_version = re.search(r"^__version__ = ['\"](.+)['\"]", about, re.MULTILINE)
    return Torch(
        path=path,
        version=version if version and "+" in version else own_version[1] if own_version else version,
        cxx11_abi=cxx11_abi(_read(os.path.join(path, "lib", "libc10.so"))),
        cpu_only=bool(re.search(r"^cuda\b.*= None", about, re.MULTILINE)) and not _ROCM_BUILD.search(about),
    )


# A translation unit with torch's headers takes about this much; one without, far less.
MIB_PER_HEAVY_JOB = 3072
MIB_PER_LIGHT_JOB = 1024
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _text(*path: str) -> str:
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
    groups = dict(line.split(":", 2)[1:] for line in _text(root, "proc/self/cgroup").splitlines())
    for controller, limit_file, usage_file, reclaimable in _CGROUP_FILES:
        parts = groups.get(controller, "").strip("/").split("/")
        for depth in range(len(parts) + 1):
            folder = os.path.join(root, "sys/fs/cgroup", controller, *parts[:depth])
            limit, usage = _text(folder, limit_file), _text(folder, usage_file)
            if limit.isdigit() and usage.isdigit():
                yield int(limit) - int(usage) + _field(_text(folder, "memory.stat"), reclaimable)


def available_mib(root: str = "/") -> int:
    return max(0, min([_field(_text(root, "proc/meminfo"), "MemAvailable") << 10, *_room_in_cgroups(root)])) >> 20


def jobs(cores: int, memory_mib: int, mib_per_job: int, ceiling: int | None) -> int:
    return max(1, min(cores, memory_mib // mib_per_job, ceiling or cores))
