"""The environment in which the service runs, and in which everything about it is observed."""

from __future__ import annotations

from typing import Mapping

from .._base.children import SYSTEM_PATH


def service_environment(*layers: Mapping[str, object]) -> dict[str, str]:
    """A clean base under `layers`, of which later ones win.

    Nothing is inherited, so a login shell, systemd and a container all start the same server. The user site
    is off because it differs between the account that probes and the account that serves.
    """
    merged = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "PYTHONNOUSERSITE": "1"}
    for layer in layers:
        merged.update((str(name), str(value)) for name, value in layer.items())
    return merged
