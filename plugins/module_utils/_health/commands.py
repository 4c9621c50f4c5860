"""A check that is the user's own command."""

from __future__ import annotations

import os
import time
from typing import Any, Sequence

from .._base import children
from .._engine.client import Client

OUTPUT = 1 << 20  # characters, from its end


def run(command: str | Sequence[str], client: Client, timeout: float) -> dict[str, Any]:
    """The address and the key reach it in its environment, so neither meets a shell's quoting, or shows in `ps`."""
    given = {
        "FLEETOPS_VLLM_URL": client.url,
        "FLEETOPS_VLLM_MODEL": client.model or "",
        "FLEETOPS_VLLM_API_KEY": client.key or "",
        "OPENAI_BASE_URL": client.url + "/v1",
        "OPENAI_API_KEY": client.key or "none",  # OpenAI's client refuses an empty one
    }
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    began = time.monotonic()
    argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    finished = children.run(argv, timeout, {**inherited, **given})
    return {"rc": finished.status, "output": finished.output[-OUTPUT:], "seconds": time.monotonic() - began}
