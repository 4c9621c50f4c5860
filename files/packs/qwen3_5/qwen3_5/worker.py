"""Gives each rank its pool of states, and hands it the scheduler's plan before the model runs."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

from .config import LINEAR, Qwen35Config
from .steps import slots_for


def bind_worker(worker: Any) -> None:
    """For `Worker` and `CPUWorker`. The model runner is left alone, since forks have their own."""
    load_model, prepare, execute = worker.load_model, worker.prepare_worker_input, worker.execute_worker

    @functools.wraps(load_model)
    def load_with_states(self: Any) -> None:
        load_model(self)
        if isinstance(self.model_config.hf_config, Qwen35Config):  # before vLLM gives what is left to the KV cache
            self.model_runner.model.allocate_states(slots_for(self.scheduler_config, self.cache_config))
            _publish(self.model_config.hf_config)

    @functools.wraps(prepare)
    def prepare_with_step(self: Any, execute_model_req: Any) -> Any:
        worker_input, batch = prepare(self, execute_model_req), execute_model_req.seq_group_metadata_list
        return dataclasses.replace(worker_input, state_step=batch[0].state_step) if batch else worker_input

    @functools.wraps(execute)
    def execute_with_step(self: Any, worker_input: Any) -> None:
        execute(self, worker_input)
        if worker_input.state_step is not None:
            self.model_runner.model.states.begin(worker_input.state_step)

    worker.load_model = load_with_states
    worker.prepare_worker_input = prepare_with_step
    worker.execute_worker = execute_with_step


def _publish(config: Qwen35Config) -> None:
    """Tells verify which of hot_path's kernels this rank must have called."""
    if folder := os.environ.get("FLEETOPS_VLLM_RUN_DIR"):
        record = {"experts": config.has_experts, "delta_rule": LINEAR in config.layer_types}
        Path(folder, f"{os.getpid()}.qwen3_5.json").write_text(json.dumps(record))
