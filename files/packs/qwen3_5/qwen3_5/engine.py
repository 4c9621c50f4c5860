"""Checks an engine's options against the model before any weight is loaded, and chooses its scheduler."""

from __future__ import annotations

from typing import Any

from vllm.core.scheduler import Scheduler

from .config import Qwen35Config
from .limits import refuse_options, require_supported
from .scheduler import StateScheduler
from .steps import snapshot_count


def scheduler_class(engine: Any) -> Any:
    config = engine.model_config.hf_config
    if not isinstance(config, Qwen35Config):
        return Scheduler
    scheduling = engine.scheduler_config
    unsupported = {
        "--quantization": engine.model_config.quantization,
        "--speculative-model": engine.speculative_config,
        "--num-scheduler-steps": scheduling.is_multi_step,
        "--num-lookahead-slots": scheduling.num_lookahead_slots,
        "--enable-lora": engine.lora_config,
        "--enable-prompt-adapter": engine.prompt_adapter_config,
        "--cpu-offload-gb": engine.cache_config.cpu_offload_gb,
        "VLLM_ALLOW_DEPRECATED_BLOCK_MANAGER_V1": not scheduling.use_v2_block_manager,
        "VLLM_USE_RAY_SPMD_WORKER": scheduling.send_delta_data,
    }
    refuse_options(unsupported)
    require_supported(config, engine.parallel_config.tensor_parallel_size)
    snapshot_count()
    return StateScheduler
