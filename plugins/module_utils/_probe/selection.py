"""Which of a node's GPUs a server takes, by its variables and flags, and how full those are."""

from __future__ import annotations

import os
import shutil
from typing import Any, Mapping

from . import gpus
from .gpus import CUDA, HIP, ROCR, Gpu


def selectors(platform: str, env: Mapping[str, str]) -> list[str]:
    """The variables that choose GPUs. Each chooses among those that the one before has left."""
    names = (ROCR, HIP if HIP in env else CUDA) if platform == "amd" else (CUDA,)
    return [name for name in names if name in env]


def visible_gpus(facts: Mapping[str, Any], env: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that the server would see."""
    numbered = {str(gpu["index"]): gpu for gpu in facts["gpus"]}
    for name in selectors(facts["platform"], env):
        numbered = {str(number): gpu for number, gpu in enumerate(_chosen(numbered, env[name]))}
    return list(numbered.values())


def device_ids(args: Mapping[str, Any]) -> str | None:
    """Ray's workers ignore the flag."""
    ids = args.get("device-ids")
    return None if ids in (None, "") or args.get("distributed-executor-backend") == "ray" else str(ids)


def offered_gpus(facts: Mapping[str, Any], args: Mapping[str, Any], env: Mapping[str, str]) -> list[Gpu]:
    """Those from which the server takes its own, in order. The numbers of device-ids count among the visible ones."""
    visible, ids = visible_gpus(facts, env), device_ids(args)
    if ids is None:
        return visible
    is_all = not selectors(facts["platform"], env)
    return _chosen({str(gpu["index"] if is_all else number): gpu for number, gpu in enumerate(visible)}, ids)


def selecting(platform: str, args: Mapping[str, Any], env: Mapping[str, str]) -> dict[str, str]:
    """`env`, for a program that must see the GPUs which device-ids gives to the server."""
    ids = device_ids(args)
    if ids is None:
        return dict(env)
    name = HIP if platform == "amd" and HIP in env else CUDA
    visible = {str(number): entry for number, entry in enumerate(env[name].split(","))} if name in env else {}
    return {**env, name: ",".join(visible.get(each.strip(), each.strip()) for each in ids.split(","))}


def _chosen(numbered: Mapping[str, Gpu], entries: str) -> list[Gpu]:
    """As in CUDA, the list ends at the first entry that names none."""
    visible: list[Gpu] = []
    for entry in (entry.strip() for entry in entries.split(",")):
        named = [gpu for number, gpu in numbered.items() if entry == number or _is_uuid_of(entry, gpu)]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _is_uuid_of(entry: str, gpu: Gpu) -> bool:
    return entry.startswith("GPU-") and (gpu["uuid"] or "").startswith(entry)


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
