"""What a machine needs to host the lab."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from ..commands import ToolError, exclusive, long_step, output
from ..layout import LOCAL
from . import cgroups

# Program: the Debian package that has it.
PROGRAMS = {
    "systemd-nspawn": "systemd-container",
    "mmdebstrap": "mmdebstrap",
    "ip": "iproute2",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "unshare": "util-linux",
    "mount": "mount",
}


def require_root() -> None:
    if os.geteuid() != 0:
        raise ToolError(f"The lab needs root, and this is user {os.geteuid()}. Run the command with sudo.")


def install_programs(programs: dict[str, str]) -> None:
    packages = sorted({package for program, package in programs.items() if not shutil.which(program)})
    if not packages:
        return
    if not shutil.which("apt-get"):
        raise ToolError(f"The lab needs what Debian packages as {', '.join(packages)}. Install them, then try again.")
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *packages]
    with exclusive(LOCAL / "apt.lock", "another run of apt"):
        long_step("Updating apt's package lists", "apt", ["apt-get", "update"], environment)
        long_step(f"Installing {', '.join(packages)}", "apt", install, environment)


def _try(ability: str, *argv: str | Path) -> None:
    try:
        output(*argv)
    except ToolError as error:
        raise ToolError(f"The lab needs {ability}. Use a machine or a privileged container. {error}") from error


def prepare() -> None:
    """Install the programs that the lab needs. Raises ToolError, with the reason, where no lab can run."""
    require_root()
    _try("mount, network and PID namespaces", "unshare", "--mount", "--net", "--pid", "--fork", "true")
    cgroups.require_writable()
    LOCAL.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=LOCAL) as folder:
        for name in ("lower", "upper", "work", "root"):
            Path(folder, name).mkdir()
        mount = ["mount", "-t", "overlay", "overlay", "-o", "lowerdir=lower,upperdir=upper,workdir=work", "root"]
        _try(f"overlay mounts on the file system of {LOCAL}", "unshare", "--mount", f"--wd={folder}", *mount)
    install_programs(PROGRAMS)
    _try("bridges", "unshare", "--net", "ip", "link", "add", "probe", "type", "bridge")
    _try("veth links", "unshare", "--net", "ip", "link", "add", "probe", "type", "veth", "peer", "name", "peer")
