"""Install Docker, Podman and a registry, for the tests of images."""

from __future__ import annotations

import shutil
from pathlib import Path

from .commands import long_step
from .lab import host
from .layout import LOCAL

PODMAN = LOCAL / "podman"
# Program: its Debian package. The tests make their images of this machine's Python and compiler.
PROGRAMS = {
    "dockerd": "docker.io",
    "runc": "runc",
    "docker-registry": "docker-registry",
    "/usr/bin/python3-config": "python3-dev",
    "g++": "g++",
}


def install() -> dict[str, Path]:
    """Each engine's program. Podman is conda-forge's current one, or without micromamba Debian's."""
    host.require_root()
    conda, podman = shutil.which("micromamba"), PODMAN / "bin" / "podman"
    if conda and not podman.exists():
        create = [conda, "create", "--yes", "--prefix", str(PODMAN), "--override-channels", "--channel", "conda-forge"]
        long_step("Installing Podman", "install-podman", [*create, "podman"])
    host.install_programs(PROGRAMS if podman.exists() else {**PROGRAMS, "podman": "podman"})
    found = {"docker": shutil.which("docker"), "podman": podman if podman.exists() else shutil.which("podman")}
    return {name: Path(str(program)).resolve() for name, program in found.items()}


if __name__ == "__main__":
    install()
