"""Tells verify which kernels this process has bound, which it has called, and which other code has put aside."""

from __future__ import annotations

import json
import logging
import os
from typing import Any

from .layouts import MODEL_OPS

_facts: dict[str, Any] = {}
_namespace: dict[str, Any] = {}  # of vllm._custom_ops
_bound: dict[str, Any] = {}  # what hot_path put there
_seen: dict[str, Any] = {}  # what was there at the last call
_called: set[str] = set()
_left_out: set[str] = set()


def begin(namespace: dict[str, Any], bound: dict[str, Any], left_out: set[str], facts: dict[str, Any]) -> None:
    global _namespace, _bound, _seen, _left_out, _facts
    _namespace, _bound, _seen, _left_out, _facts = namespace, bound, dict(bound), left_out, facts
    _start_afresh()
    os.register_at_fork(after_in_child=_start_afresh)


def note(op: str) -> None:
    """Every op calls this. The file is written only when there is news."""
    if op in _called and _seen.items() <= _namespace.items():
        return
    if op in _left_out and op in MODEL_OPS:
        raise RuntimeError(
            f"The model needs hot_path's {op}, which FLEETOPS_HOT_PATH_OPS leaves out. Add it there, in vllm_env."
        )
    for name, function in _seen.items():
        if _namespace[name] is not function:
            _seen[name] = _namespace[name]
            _called.discard(name)  # a wrapper that still calls the kernel will bring it back
    _called.add(op)
    try:
        _publish()
    except OSError as error:  # verify then misses the call, which is better than losing the requests in flight
        logging.getLogger(__name__).error("hot_path cannot record its call of %s: %s", op, error)


def has(op: str) -> bool:
    """Whether FLEETOPS_HOT_PATH_OPS chose it."""
    return op not in _left_out


def _is_replaced(name: str) -> bool:
    is_switch = getattr(_seen[name], "is_attention_switch", False)  # paged_attention_v2's, which calls one of two
    return _seen[name] is not _bound[name] and name not in _called and not is_switch


def _start_afresh() -> None:
    _called.clear()
    _publish()


def _publish() -> None:
    folder = os.environ.get("FLEETOPS_VLLM_RUN_DIR")
    if folder:
        path = os.path.join(folder, f"{os.getpid()}.hot_path.json")
        with open(f"{path}.tmp", "w", encoding="utf-8") as file:
            json.dump({"replaced": list(filter(_is_replaced, _bound)), "called": sorted(_called), **_facts}, file)
        os.replace(f"{path}.tmp", path)
