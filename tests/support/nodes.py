"""Small stand-ins for a node's software, and facts to plan with."""

import shutil
import sys
from pathlib import Path

COREX_TOOLS = Path(__file__).with_name("corex_tools")


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def program(path, script):
    return write(path, f"#!/bin/sh\n{script}\n", 0o755)


def nvidia_smi(host, count):
    """Gives the host that many cards."""
    rows = (f"{n}, NVIDIA H100, 81559 MiB, 1234 MiB, 0 %, 30 C, GPU-{n}abc, 570.1, 9.0" for n in range(count))
    tool = program(host.folder / "bin/nvidia-smi", "\n".join(f"echo '{row}'" for row in rows))
    host.env["PATH"] = f"{tool.parent}:/usr/bin:/bin"


def install(site, name, version, init="raise SystemExit('imported')\n"):
    """A distribution that, by default, ends whatever imports it."""
    write(site / name / "__init__.py", init)
    write(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    return site / name


def corex_image(folder, tools=("ixsmi", "clang++")):
    """The layout of the BI-V100 image in `folder`, with a vLLM. Returns the link that COREX_HOME should name."""
    real = folder / "corex-3.2.3"
    install(real / "lib64/python3/dist-packages", "vllm", "0.6.3+corex.3.2.3")
    (real / "lib").symlink_to("lib64")
    (real / "bin").mkdir()
    for tool in tools:
        shutil.copy(COREX_TOOLS / tool, real / "bin")
    (folder / "corex").symlink_to(real.name)
    return folder / "corex"


def gpu(index=0, **changes):
    card = {"index": index, "name": "Iluvatar BI-V100", "uuid": f"GPU-{index}abc", "arch": "ivcore10", "fault": None}
    return {**card, **changes}


def compiler(path, version):
    return {"path": path, "version": version, "error": None}


def facts(**changes):
    """What the probe says of a BI-V100 node."""
    return {
        "platform": "corex",
        "toolchain": "corex",
        "python": {
            "executable": sys.executable,
            "path": ["/site"],
            "abi": "cpython-310-x86_64-linux-gnu",
            "include": "/usr/local/include/python3.10",
            "has_headers": True,
        },
        "env": {},
        "machine": {"arch": "x86_64", "libc": "glibc 2.31", "cpu_features": "aaaa"},
        "gpus": [gpu(index) for index in range(8)],
        "gpu_error": None,
        "corex": {"root": "/usr/local/corex", "version": "3.2.3"},
        "packages": {"triton": "2.3.1"},
        "roots": {"vllm": [{"path": "/"}], "triton": [{"path": "/site/triton"}]},
        "torch": {"path": "/site/torch", "version": "2.1.0+corex.3.2.3", "cxx11_abi": False, "cpu_only": False},
        "toolchains": {
            "host": compiler("/usr/bin/g++", "g++ 9.4.0"),
            "corex": compiler("/usr/local/corex/bin/clang++", "clang version 16.0.6"),
        },
        "ninja": None,
        **changes,
    }
