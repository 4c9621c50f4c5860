"""Puts the kernels in the place of vLLM's ops. The last lines of `vllm/_custom_ops.py` call this in every process."""

from __future__ import annotations

import os
from typing import Any, Callable

from . import delta_rule, experts, library, ops, prefill, projection, record
from .layouts import MODEL_OPS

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
# Those that vLLM does not have: engine_fixes calls the first, and a model's pack imports the others.
OWN_OPS: dict[str, Callable[..., None]] = {
    "prefill_attention": prefill.prefill_attention,
    "project": projection.project,
    "route_experts": experts.route_experts,
    "routed_experts": experts.routed_experts,
    "delta_rule_decode": delta_rule.decode,
    "delta_rule_prefill": delta_rule.prefill,
}
FUNCTIONS = {**{name: getattr(ops, name) for name in OPS}, **OWN_OPS}
OPTION = "FLEETOPS_HOT_PATH_OPS"


def chosen_ops() -> list[str]:
    """Reads the option: a list of ops, in which `all` adds every op and `-NAME` takes one out again."""
    setting = os.environ.get(OPTION, "all")
    chosen: set[str] = set()
    for word in setting.replace(",", " ").split():
        if word == "all":
            chosen.update(FUNCTIONS)
        elif word in FUNCTIONS:
            chosen.add(word)
        elif word[0] == "-" and word[1:] in FUNCTIONS:
            chosen.discard(word[1:])
        else:
            raise ImportError(f"{OPTION} names {word!r}; expected all, NAME or -NAME, of {', '.join(FUNCTIONS)}.")
    if not chosen:
        raise ImportError(f"{OPTION}={setting!r} chooses no op. Name some, as in all,-rms_norm, or remove hot_path.")
    return [name for name in FUNCTIONS if name in chosen]


def bind(namespace: dict[str, Any]) -> None:
    if "_paged_attention_v2_binding" in namespace:
        raise ImportError("hot_path would undo paged_attention_v2's switch. List hot_path before it in vllm_packs.")
    names = chosen_ops()
    bound = {name: FUNCTIONS[name] for name in names if name not in MODEL_OPS}
    namespace.update(bound)
    namespace["HOT_PATH_RECORD"] = facts = {
        "ops": [name for name in names if name in OPS],
        "own_ops": [name for name in names if name in OWN_OPS],
        "device": library.DEVICE,
        "variant": library.VARIANT,
        "library": library.PATH,
    }
    record.begin(namespace, bound, set(FUNCTIONS) - set(names), facts)
