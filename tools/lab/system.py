"""The nodes' operating system: the bottom layer of every node's disk, built once."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from ..commands import long_step
from .interpreter import Interpreter
from .names import SYSTEM

SUDO_USER = "deployer"
PACKAGES = (
    *("systemd", "systemd-sysv", "dbus", "openssh-server", "sudo", "procps", "iproute2"),
    *("python3", "g++", "haproxy", "socat", "rsync"),
)


def _host_release() -> dict[str, str]:
    pairs = (line.partition("=") for line in Path("/etc/os-release").read_text().splitlines())
    return {key: value.strip("\"'") for key, _, value in pairs}


def distribution(release: dict[str, str]) -> list[str]:
    """mmdebstrap's arguments for the host's own release, where the host's interpreter is sure to run."""
    if codename := release.get("UBUNTU_CODENAME"):
        return ["--components=main,universe", codename]
    if release.get("ID") == "debian":
        return [release.get("VERSION_CODENAME") or "testing"]
    return ["bookworm"]


def build(python: Interpreter) -> None:
    """Build it, unless the same recipe has been built before."""
    packages = [*PACKAGES, *([f"{python.name}-dev"] if python.from_distribution else [])]
    recipe = [
        "--variant=minbase",
        f"--include={','.join(packages)}",
        f'--customize-hook=chroot "$1" useradd --create-home --shell /bin/bash --password "*" {SUDO_USER}',
        '--customize-hook=chroot "$1" systemctl disable haproxy.service',
        '--customize-hook=chroot "$1" systemctl mask console-getty.service apt-daily.timer apt-daily-upgrade.timer',
        '--customize-hook=rm "$1"/etc/ssh/ssh_host_* && : > "$1"/etc/resolv.conf',
        *distribution(_host_release()),
    ]
    stamp = SYSTEM.with_suffix(".json")
    if SYSTEM.is_dir() and stamp.exists() and stamp.read_text() == json.dumps(recipe):
        return
    stamp.unlink(missing_ok=True)
    if SYSTEM.exists():
        shutil.rmtree(SYSTEM)
    # mmdebstrap mounts /proc and /dev in its target. In a namespace, those mounts cannot outlive it.
    command = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "mmdebstrap", "--mode=root"]
    long_step("Building the nodes' operating system", "lab-system", [*command, *recipe, SYSTEM])
    stamp.write_text(json.dumps(recipe))
