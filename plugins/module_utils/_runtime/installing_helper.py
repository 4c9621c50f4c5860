"""Runs under a runtime's interpreter: says which wheels suit it, or installs some. It imports nothing of ours."""

from __future__ import annotations

import compileall
import fcntl
import json
import os
import platform
import subprocess
import sys
import sysconfig
from typing import Any

PIP = ("install", "--quiet", "--no-input", "--disable-pip-version-check", "--no-cache-dir", "--no-compile")
EXACTLY = ("--require-hashes", "--no-deps", "--only-binary=:all:", "--ignore-installed")  # a lock may have pip itself


def describe() -> dict[str, Any]:
    version = platform.python_version()
    markers = {
        "implementation_name": sys.implementation.name,
        "implementation_version": version,
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_release": platform.release(),
        "platform_system": platform.system(),
        "platform_version": platform.version(),
        "python_full_version": version,
        "python_version": "{}.{}".format(*sys.version_info),
        "sys_platform": sys.platform,
    }
    library, release = platform.libc_ver()
    abi = "cp{}{}".format(*sys.version_info) + sys.abiflags
    return {"markers": markers, "abi": abi, "glibc": release if library == "glibc" else None}


def install(pip: str, wanted: str) -> None:
    held = os.open(sys.prefix, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)  # until this process and pip have ended, even if their run is killed
    os.nice(10)
    # In a process of its own: after an install, pip forbids imports.
    status = subprocess.call([sys.executable, pip, *PIP, *EXACTLY, "--requirement", wanted], pass_fds=[held])
    if status:
        sys.exit(status)
    # The server cannot write bytecode here. pip would use one core, and also passes over files that do not compile.
    compileall.compile_dir(sysconfig.get_path("purelib"), quiet=2, workers=min(len(os.sched_getaffinity(0)), 16))


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as question, open(sys.argv[2], "w", encoding="utf-8") as answer:
        request = json.load(question)
        if request:
            install(request["pip"], request["wanted"])
        else:
            json.dump(describe(), answer)
