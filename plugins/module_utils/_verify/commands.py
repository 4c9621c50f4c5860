"""A check that is the user's own command."""

from __future__ import annotations

import base64
import os
import tempfile
import time
from typing import Any, Mapping, Sequence

from .._base import children, paths
from .._engine.client import Client

OUTPUT = 1 << 20  # characters, from its end


def run(
    command: str | Sequence[str], client: Client, timeout: float, files: Mapping[str, Any] | None = None
) -> dict[str, Any]:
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
    with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as folder:
        for name, (content, is_executable) in (files or {}).items():
            file = os.path.join(folder, paths.relative(name))
            os.makedirs(os.path.dirname(file), exist_ok=True)
            with open(file, "wb") as stream:
                stream.write(base64.b64decode(content))
            os.chmod(file, 0o700 if is_executable else 0o600)
        finished = children.run(argv, timeout, {**inherited, **given}, folder if files else "/")
    return {"rc": finished.status, "output": finished.output[-OUTPUT:], "seconds": time.monotonic() - began}
