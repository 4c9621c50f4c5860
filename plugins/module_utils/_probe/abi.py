"""What decides whether a binary from one node runs on another: the CPU, the C library and torch's build."""

from __future__ import annotations

import os
import platform
import re
from typing import TypedDict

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
