"""Reasons to refuse a node before anything on it changes."""

from __future__ import annotations

import os
from typing import Any, Iterator, Mapping

from .._base import paths
from .._base.errors import FleetError, refuse
from .._engine import parallelism, reading
from .._engine.dialect import Dialect
from .._model import folder as model_folder
from .._probe.node import vllm_folder
from .._probe.selection import device_ids, offered_gpus, selectors, visible_gpus
from .._records.image import Image
from .._runtime import runtime as runtimes
from .._runtime.runtime import Runtime

STATE_DIR_MIB = 256
ROOT_MIB = 64
NOT_READY = "This node is not ready. Nothing was changed."


def _software(facts: Mapping[str, Any]) -> Iterator[str]:
    python = facts["python"]
    if not facts["roots"]["vllm"]:
        yield (
            f"{python['executable']} finds no vLLM in {', '.join(python['path'])}. "
            "Set vllm_python to the interpreter that has it, or PYTHONPATH in vllm_env."
        )
    triton = facts["packages"]["triton"] or ""
    if any(gpu["arch"] == "ivcore10" for gpu in facts["gpus"]) and ("corex" in triton or triton == "2.1.0"):
        yield (
            f"Triton {triton} in {facts['roots']['triton'][0]['path']} is CoreX's build for later cards, and hangs "
            "a BI-V100 for good. Remove it, and restore the standard Triton of the vendor's image."
        )


def _uses_gpus(args: Mapping[str, Any], env: Mapping[str, str]) -> bool:
    return "cpu" not in (args.get("device"), env.get("VLLM_TARGET_DEVICE"))


def gpus(facts: Mapping[str, Any], args: Mapping[str, Any], env: Mapping[str, str]) -> Iterator[str]:
    if not _uses_gpus(args, env):
        return
    try:
        needed = parallelism.local_gpus(args)
    except FleetError as error:
        yield str(error)
        return
    if (facts["platform"] == "cpu" and needed == 1) or facts.get("has_other_gpus"):
        return
    if facts["gpu_error"]:
        yield f"The GPUs cannot be listed: {facts['gpu_error']}\nCheck the driver, or reboot the node."
        return
    if "MIG-" in env.get("CUDA_VISIBLE_DEVICES", ""):  # the tool lists whole cards only
        return
    visible, ids = offered_gpus(facts, args, env), device_ids(args)
    if ids and len(visible) < len(ids.split(",")):
        yield (
            f"device-ids is {ids}, and the server sees {len(visible_gpus(facts, env))} GPUs. "
            "Give their numbers, which start at 0, each once and with commas between them."
        )
    elif len(visible) < needed:
        limits = [f"{name}={env[name]}" for name in selectors(facts["platform"], env)]
        chosen = " with ".join([*limits, f"device-ids {ids}"] if ids else limits)
        limit = f", of which {chosen} leaves {len(visible)}" if chosen else ""
        yield (
            f"The server needs {needed} GPU{'s' * (needed > 1)}, but the node has {len(facts['gpus'])}{limit}. "
            "Lower tensor-parallel-size or another parallel size in vllm_args, or make more GPUs visible."
        )
    for gpu in visible[:needed]:
        if gpu["fault"]:
            yield (
                f"GPU {gpu['index']} ({gpu['name']}) is sick: {gpu['fault']}. "
                "Reset or replace it, or leave it out with CUDA_VISIBLE_DEVICES in vllm_env."
            )


def _tritons_compiler(
    runtime: Runtime, facts: Mapping[str, Any], args: Mapping[str, Any], env: Mapping[str, str]
) -> Iterator[str]:
    """Triton compiles its driver at first use, which comes after the old server's stop."""
    if facts["platform"] not in ("nvidia", "amd") or not facts["roots"]["triton"] or not _uses_gpus(args, env):
        return
    if not Dialect.installed(vllm_folder(facts)).needs_triton(args, env):
        return
    if lack := runtime.lack_for_extensions(facts):
        series = ".".join(facts["python"]["version"].split(".")[:2])
        yield (
            f"This vLLM needs Triton, which compiles C code as the server starts, and {lack} Install gcc, libc6-dev "
            f"and python{series}-dev, or with dnf gcc and python{series}-devel. CC in vllm_env names another compiler."
        )


def _disk(path: str, needed_mib: int) -> Iterator[str]:
    free_mib = paths.free(os.path.abspath(path)) >> 20
    if free_mib < needed_mib:
        yield f"The disk of {path} has {free_mib} MiB free, and a deploy needs {needed_mib} MiB there. Free some space."


def problems(
    facts: Mapping[str, Any],
    model: str | None,
    args: Mapping[str, Any],
    env: Mapping[str, Any],
    state_dir: str,
    image: Image | None = None,
) -> list[str]:
    """Every reason to refuse. Without a model nothing is served here, as in an image build, and GPUs do not count."""
    found = [*_software(facts), *_disk(state_dir, STATE_DIR_MIB)]
    for root in facts["roots"]["vllm"]:
        is_in_place = os.access(root["path"], os.W_OK) and not paths.is_within(root["path"], state_dir)
        if is_in_place:  # otherwise it is served beside, or refused as read-only
            found += _disk(root["path"], ROOT_MIB)
    if model is not None:
        runtime = runtimes.of_facts(facts, env, image)
        texts = {name: str(value) for name, value in env.items()}
        found += [*gpus(facts, args, texts), *_tritons_compiler(runtime, facts, args, texts)]
        found += model_folder.problems(model, args, vllm_folder(facts))
        if os.path.isabs(model) and not os.path.exists(model):
            found += runtime.if_model_is_missing
    return found


def model_and_args(
    facts: Mapping[str, Any], model: str | None, args: Mapping[str, Any]
) -> tuple[str | None, Mapping[str, Any]]:
    """Only this vLLM's parser tells a pasted command's model from a value of the flag before it."""
    if model is not None:
        return model, args
    return reading.model_among(args, Dialect.installed(vllm_folder(facts)))


def refuse_unready(
    facts: Mapping[str, Any],
    model: str | None,
    args: Mapping[str, Any],
    env: Mapping[str, Any],
    state_dir: str,
    image: Image | None = None,
) -> None:
    flags = reading.read(args, Dialect.installed(vllm_folder(facts))).read
    found = problems(facts, model or None, flags, env, state_dir, image)
    refuse(NOT_READY, found, node=facts)
