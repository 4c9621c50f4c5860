"""Puts the kernels in the place of vLLM's ops. The last lines of `vllm/_custom_ops.py` call this in every process."""

from __future__ import annotations

import json
import os
from typing import Any

from . import library, ops

OPS = (
    "rms_norm",
    "fused_add_rms_norm",
    "silu_and_mul",
    "rotary_embedding",
    "reshape_and_cache",
    "topk_softmax",
    "paged_attention_v1",
    "paged_attention_v2",
    "copy_blocks",
    "swap_blocks",
)
OPTION = "FLEETOPS_HOT_PATH_OPS"


def chosen_ops() -> list[str]:
    """Reads the option: a list of ops, in which `all` adds every op and `-NAME` takes one out again."""
    setting = os.environ.get(OPTION, "all")
    chosen: set[str] = set()
    for word in setting.replace(",", " ").split():
        if word == "all":
            chosen.update(OPS)
        elif word in OPS:
            chosen.add(word)
        elif word[0] == "-" and word[1:] in OPS:
            chosen.discard(word[1:])
        else:
            raise ImportError(f"{OPTION} names {word!r}; expected all, NAME or -NAME, of {', '.join(OPS)}.")
    if not chosen:
        raise ImportError(f"{OPTION}={setting!r} chooses no op. Name some, as in all,-rms_norm, or remove hot_path.")
    return [name for name in OPS if name in chosen]


def bind(namespace: dict[str, Any]) -> None:
    if "_paged_attention_v2_binding" in namespace:
        raise ImportError("hot_path would undo paged_attention_v2's switch. List hot_path before it in vllm_packs.")
    names = chosen_ops()
    namespace.update({name: getattr(ops, name) for name in names})
    record = {"ops": names, "device": library.DEVICE, "variant": library.VARIANT, "library": library.PATH}
    namespace["HOT_PATH_RECORD"] = record
    _publish(record)
    os.register_at_fork(after_in_child=lambda: _publish(record))


def _publish(record: dict[str, Any]) -> None:
    """Tells verify what this process bound."""
    folder = os.environ.get("FLEETOPS_VLLM_RUN_DIR")
    if folder:
        path = os.path.join(folder, f"{os.getpid()}.hot_path.json")
        with open(f"{path}.tmp", "w", encoding="utf-8") as file:
            json.dump(record, file)
        os.replace(f"{path}.tmp", path)
