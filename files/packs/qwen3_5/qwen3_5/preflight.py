"""Refuses a checkpoint or a flag as soon as the server has read its flags, with no device and no weight loaded.

A deploy's rehearsal goes exactly that far, so the old server is still running then.
"""

from __future__ import annotations

import functools
from argparse import Namespace
from pathlib import Path
from typing import Callable

from safetensors import safe_open
from transformers import PretrainedConfig
from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

from . import vision_config
from .checkpoint import Checklist
from .config import CONFIGS, Qwen35Config
from .limits import refuse_options, require_supported
from .steps import snapshot_count

Validator = Callable[[Namespace], None]


def after(validate: Validator) -> Validator:
    @functools.wraps(validate)
    def validate_with_model(args: Namespace) -> None:
        validate(args)
        check(args)

    return validate_with_model


def check(args: Namespace) -> None:
    """A model that is not in a folder yet, as in an image's build, is left to the engine's own checks."""
    folder = Path(getattr(args, "model_tag", None) or args.model)  # the first is that of `vllm serve`
    if not (folder / "config.json").is_file():
        return
    saved, __ = PretrainedConfig.get_config_dict(folder)
    if saved.get("model_type") not in CONFIGS:
        return
    config = CONFIGS[saved["model_type"]].from_dict(saved)
    config.rope_scaling = args.rope_scaling or config.rope_scaling
    config.vision = vision_config.read(config, str(folder), None, args.limit_mm_per_prompt, args.mm_processor_kwargs)
    refuse_options(
        {
            "--quantization": args.quantization,
            "--speculative-model": args.speculative_model,
            "--num-scheduler-steps": args.num_scheduler_steps > 1,
            "--num-lookahead-slots": args.num_lookahead_slots,
            "--enable-lora": args.enable_lora,
            "--enable-prompt-adapter": args.enable_prompt_adapter,
            "--cpu-offload-gb": args.cpu_offload_gb,
            "--pipeline-parallel-size": args.pipeline_parallel_size > 1,
        }
    )
    snapshot_count()
    require_supported(config, args.tensor_parallel_size)
    if args.load_format in ("auto", "safetensors"):
        _check_headers(config, folder)


def _check_headers(config: Qwen35Config, folder: Path) -> None:
    """Of the files that vLLM would load. Pickled weights have no headers, and are checked as they load."""
    found = sorted(str(path) for path in folder.glob("[!.]*.safetensors"))
    if not found:
        return
    checklist = Checklist(config)
    for path in filter_duplicate_safetensors_files(found, str(folder), "model.safetensors.index.json"):
        with safe_open(path, framework="numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                stored = file.get_slice(name)
                checklist.tick(name, stored.get_shape(), stored.get_dtype())
    checklist.require_complete()
