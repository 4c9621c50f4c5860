"""The systemd unit. It only runs the launcher, so no flag or variable ever meets systemd's quoting."""

from __future__ import annotations

import os
from typing import Iterable

from .._records.release import Server
from .._store.store import Store
from .containers import ENGINE_SECONDS
from .systemctl import HEADER, is_plain, word

REFUSED = 78  # the launcher's exit status when a restart cannot help
# CUDA fails on a machine with NVSwitch until the fabric manager is up. A node that lacks a unit does not wait for it.
# CUDA also loads its modules and makes their devices at first use, which the sandbox forbids. So root does that first.
_NVIDIA = """After=nvidia-fabricmanager.service nvidia-persistenced.service

[Service]
ExecStartPre=-+/bin/sh -c 'exec >/dev/null 2>&1; command -v nvidia-smi || exit 0; \\
  test -e /dev/nvidiactl && test -e /dev/nvidia0 && test -e /dev/nvidia-uvm && exit 0; \\
  nvidia-smi -L; nvidia-modprobe -u -c 0 && exit 0; modprobe nvidia-uvm; \\
  grep " nvidia-uvm$$" /proc/devices | while read -r major name; do mknod -m 666 /dev/nvidia-uvm c $$major 0; done'
"""


def drop_in(used_paths: Iterable[str]) -> str:
    """What a boot needs, and the file systems behind links too."""
    folders = set()
    for path in (spell(used) for used in used_paths for spell in (os.path.normpath, os.path.realpath)):
        while not is_plain(path):
            path = os.path.dirname(path)
        folders.add(path)
    mounts = "".join(f"RequiresMountsFor={word(path)}\n" for path in sorted(folders))
    return f"{HEADER}\n[Unit]\n{mounts}{_NVIDIA}"


def render(server: Server, store: Store, python: str) -> str:
    """It is in no release. A change reaches a node with its next deploy, and its server at the next start."""
    launcher = f"{word(python)} -IS {word(store.path('launcher'))}"
    mounts = [store.folder, *(path for path in [server.model] if path and path.startswith("/"))]
    needed = "network-online.target" + " docker.service" * bool(server.image and server.image.engine == "docker")
    # An engine's client needs root. The container has the account, and is the sandbox.
    confinement = f"ExecStopPost={launcher} sweep" if server.image else _sandbox(server, store)
    return f"""{HEADER}
[Unit]
Description=vLLM server
Wants={needed}
After={needed}
RequiresMountsFor={" ".join(map(word, mounts))}
# A large model takes minutes to crash, so the window is long.
StartLimitIntervalSec=1800
StartLimitBurst=5

[Service]
Type=simple
SyslogIdentifier={server.name}
ExecStartPre=+{launcher} recover
ExecStart={launcher} serve
TimeoutStartSec=900
# vLLM exits with 0 when its engine dies.
Restart=always
RestartSec=2
RestartPreventExitStatus={REFUSED}
KillMode=control-group
TimeoutStopSec={server.stop_timeout + ENGINE_SECONDS * bool(server.image)}
LimitMEMLOCK=infinity
LimitNOFILE=1048576
TasksMax=infinity
LogRateLimitIntervalSec=0
{confinement}

[Install]
WantedBy=multi-user.target
"""


def _sandbox(server: Server, store: Store) -> str:
    return f"""User={server.user}
SupplementaryGroups={" ".join(server.groups)}
# Devices, shared memory and writable executable memory stay open: GPUs need them.
NoNewPrivileges=yes
ProtectSystem=full
ProtectHome=read-only
ReadWritePaths={word(store.path("home"))} {word(store.path("run"))}
PrivateTmp={"no" if server.needs_tmp else "yes"}
ProtectControlGroups=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictSUIDSGID=yes"""
