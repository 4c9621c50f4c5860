"""How full the GPUs are that a server sees."""

from __future__ import annotations

import os
import shutil
from typing import Any, Mapping

from . import gpus
from .selection import offered_gpus


def fullest(service_env: Mapping[str, str], flags: Mapping[str, Any] | None = None) -> int | None:
    """In MiB. None where no tool tells."""
    env = {**service_env}
    for name in ("PATH", "LD_LIBRARY_PATH"):  # a container may show the driver only to the shell that Ansible runs in
        env[name] = os.pathsep.join(filter(None, (service_env.get(name), os.environ.get(name))))
    for vendor in gpus.VENDORS:
        tool = shutil.which(vendor.tool, path=env["PATH"])
        if tool:
            found = {"platform": vendor.platform, "gpus": gpus.observe(vendor, tool, env, gpus.DEADLINE)[0]}
            cards = offered_gpus(found, flags or {}, service_env)
            return max(filter(None, (card["memory_used_mib"] for card in cards)), default=None)
    return None
