"""What the collection knows of vLLM itself, beyond its command line and its metrics."""

from __future__ import annotations

import re
from typing import Any, Mapping

from . import parallelism

API_KEY = "VLLM_API_KEY"
FURTHER_KEYS = "FLEETOPS_VLLM_FURTHER_KEYS"  # which the guard reads
# Without the first three, vLLM contacts outside hosts while it starts.
DEFAULT_ENV = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
_CLIENTS_TEXT = re.compile(
    r'Received request |Generated response |Request \S+ details: |The model `.*` does not exist| - "[A-Z]+ \S+ HTTP/'
)


def default_env(flags: Mapping[str, Any]) -> dict[str, str]:
    """A server that spans nodes must be found by them, so vLLM chooses its address, as Ray does."""
    spans = parallelism.may_span_nodes(flags)
    return {name: value for name, value in DEFAULT_ENV.items() if not (spans and name == "VLLM_HOST_IP")}


def quotes_a_client(line: str) -> bool:
    """Whether this line of the log holds a prompt, an answer, a path or a model's name, which may say anything."""
    return _CLIENTS_TEXT.search(line) is not None
