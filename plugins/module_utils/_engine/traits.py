"""What the collection knows of vLLM itself, beyond its command line and its metrics."""

from __future__ import annotations

import re
from typing import Any, Callable, Mapping

from .._base.errors import FleetError

API_KEY = "VLLM_API_KEY"
# Without the first three, vLLM contacts outside hosts while it starts.
DEFAULT_ENV = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
_CLIENTS_TEXT = re.compile(
    r'Received request |Generated response |Request \S+ details: |The model `.*` does not exist| - "[A-Z]+ \S+ HTTP/'
)


def binds_everywhere(read: Callable[[str], bytes | None]) -> bool:
    """vLLM 0.6.3's habit. `read` gives a file of the release."""
    return b'sock.bind(("", args.port))' in (read("vllm/entrypoints/openai/api_server.py") or b"")


def quotes_a_client(line: str) -> bool:
    """Whether this line of the log holds a prompt, an answer, a path or a model's name, which may say anything."""
    return _CLIENTS_TEXT.search(line) is not None


def ranks(flags: Mapping[str, Any]) -> int:
    """How many workers the server has. Each takes a GPU."""
    count = 1
    for name in ("tensor-parallel-size", "pipeline-parallel-size"):
        size = "1" if flags.get(name) is None else str(flags[name])
        if not size.isdecimal() or int(size) < 1:
            raise FleetError(f"{name} in vllm_args is {size!r}. Give a whole number of 1 or more.")
        count *= int(size)
    return count


def may_span_nodes(flags: Mapping[str, Any]) -> bool:
    return flags.get("distributed-executor-backend") == "ray"
