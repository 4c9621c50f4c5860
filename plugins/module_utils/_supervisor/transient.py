"""Runs a command as a short-lived unit with the server's account, sandbox and limits.

systemd itself starts the interpreter, as it will for the server, so SELinux and AppArmor have their say too.
"""

from __future__ import annotations

import glob
import json
import os
import re
import time
from typing import Iterable, Mapping, Sequence

from .._base import children
from .._base.children import Finished

# What decides what a process may do. Other settings run commands, or describe a long-lived service.
_CONFINES = re.compile(
    r"(User|Group|SupplementaryGroups|NoNewPrivileges|(Protect|Private|Restrict|SystemCall|Limit|Device)\w+|\w+Paths"
    r"|MemoryDenyWriteExecute|LockPersonality|TemporaryFileSystem|SELinuxContext|AppArmorProfile"
    r"|CapabilityBoundingSet|AmbientCapabilities)\s*=\s*(.*)"
)
# Like the launcher, it becomes the command, with an environment that never meets systemd's quoting.
_ENTER = """
import json, os, sys
argv, env = json.load(open("command"))
output = os.open("output", os.O_WRONLY)
os.dup2(output, 1), os.dup2(output, 2)
if env.get("HOME", "").startswith("/tmp/"):
    os.makedirs(env["HOME"], exist_ok=True)
os.execve(argv[0], argv, env)
"""
TIMEOUT = 120


def drop_ins(name: str) -> list[str]:
    """Their texts, in the order in which systemd reads them."""
    folders = (f"{top}/systemd/system/{name}.d" for top in ("/usr/lib", "/run", "/etc"))
    paths = {os.path.basename(path): path for folder in folders for path in glob.glob(f"{folder}/*.conf")}
    texts = []
    for __, path in sorted(paths.items()):
        with open(path, encoding="utf-8-sig", errors="replace") as stream:
            texts.append(stream.read())
    return texts


def properties(unit: str, overrides: Iterable[str]) -> list[str]:
    """Without the server's own writable folders, which a rehearsal must leave alone."""
    own = [line for line in unit.splitlines() if not line.startswith("ReadWritePaths=")]
    theirs = [line.strip() for text in overrides for line in re.sub(r"\\\r?\n", " ", text).splitlines()]
    return [f"{found[1]}={found[3]}" for found in map(_CONFINES.fullmatch, own + theirs) if found]


def run(
    name: str, confines: Sequence[str], argv: Sequence[str], timeout: float, env: Mapping[str, str], folder: str
) -> Finished:
    """`folder` belongs to the unit's account, and is the only one that it may write."""
    owner, began = os.stat(folder), time.time()
    for file, text in (("command", json.dumps([list(argv), dict(env)])), ("output", "")):
        with open(os.path.join(folder, file), "w", encoding="utf-8") as stream:
            stream.write(text)
            os.fchown(stream.fileno(), owner.st_uid, owner.st_gid)
    own = [f"WorkingDirectory={folder}", f'ReadWritePaths="{folder}"', f"TimeoutStartSec={max(timeout, 1):.0f}"]
    settings = [f"--property={each}" for each in (*confines, *own, "Type=oneshot", "KillSignal=SIGKILL")]
    _forget(name)  # what a killed run left
    try:
        # A oneshot's start lasts until it ends. --wait would need D-Bus, which a small node may lack.
        command = ["systemd-run", "--quiet", f"--unit={name}", *settings, argv[0], "-IS", "-c", _ENTER]
        started = children.run(command, timeout + TIMEOUT)
        with open(os.path.join(folder, "output"), encoding="utf-8", errors="replace") as stream:
            output = stream.read()
        return Finished(0, output) if started.ok else _failure(name, started, output, began)
    finally:
        _forget(name)


def _failure(name: str, started: Finished, output: str, began: float) -> Finished:
    shown = children.run_checked(["systemctl", "show", "--property=Result,ExecMainStatus", name], TIMEOUT)
    found = dict(line.partition("=")[::2] for line in shown.splitlines())
    result, status = found["Result"], int(found["ExecMainStatus"])
    if result == "success":  # the unit was never made
        return started
    if result == "timeout":
        return Finished(None, output)
    if result == "exit-code" and not output:
        children.run_checked(["journalctl", "--sync"], TIMEOUT)
        journal = ["journalctl", "--quiet", "--output=cat", f"--unit={name}", f"--since=@{began:.6f}"]
        lines = children.run_checked(journal, TIMEOUT).splitlines()
        output = "".join(f"{line}\n" for line in lines if not line.startswith(("Starting ", "Failed to start ")))
        output += (
            "It ran under the unit's account and sandbox, which has a /tmp and /var/tmp of its own. Keep the "
            "interpreter in a folder such as /opt, where that account can read it and SELinux lets systemd run it."
        )
    return Finished(-status if result in ("signal", "core-dump") else status or 1, output)


def _forget(name: str) -> None:
    """systemctl refuses both for a unit that is not loaded."""
    for verb in ("stop", "reset-failed"):
        children.run(["systemctl", verb, name], TIMEOUT)
