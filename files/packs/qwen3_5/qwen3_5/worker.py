"""Gives each rank its pool of states, and hands it the scheduler's plan before the model runs."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from vllm.worker.model_runner import ModelRunner

from .config import LINEAR, Qwen35Config
from .continuing import Continuing
from .decoding import most_tokens
from .steps import slots_for


def bind_worker(worker: Any) -> None:
    """For `Worker` and `CPUWorker`. The model runner's file is left alone, since forks have their own."""
    load_model, prepare, execute = worker.load_model, worker.prepare_worker_input, worker.execute_worker
    prepare_input = worker.prepare_input

    @functools.wraps(load_model)
    def load_with_states(self: Any) -> None:
        load_model(self)
        if isinstance(self.model_config.hf_config, Qwen35Config):  # before vLLM gives what is left to the KV cache
            self.model_runner.model.allocate_states(slots_for(self.scheduler_config, self.cache_config))
            if isinstance(self.model_runner, ModelRunner):
                self.model_runner.prepare_model_input = Continuing(self.model_runner)
            if self.model_config.hf_config.vision and self.device_config.device_type != "cpu":
                _measure_with_tower(self.model_runner, self.model_config)
            _publish(self.model_config.hf_config)

    @functools.wraps(prepare)
    def prepare_with_step(self: Any, execute_model_req: Any) -> Any:
        worker_input, batch = prepare(self, execute_model_req), execute_model_req.seq_group_metadata_list
        return dataclasses.replace(worker_input, state_step=batch[0].state_step) if batch else worker_input

    @functools.wraps(execute)
    def execute_with_step(self: Any, worker_input: Any) -> None:
        execute(self, worker_input)
        if (step := worker_input.state_step) is not None:
            model = self.model_runner.model
            model.states.begin(step)
            model.may_run_ahead, model.needs_logits = step.may_run_ahead, step.needs_logits
            if model.sight:
                model.sight.views = step.sights.views if step.sights else []

    @functools.wraps(prepare_input)
    def prepare_with_shifts(self: Any, execute_model_req: Any = None) -> Any:
        """The positions are an input of a CUDA graph, so the graph needs no knowledge of pictures."""
        inputs = prepare_input(self, execute_model_req)
        if inputs is None or (step := inputs[1].state_step) is None or step.sights is None:
            return inputs
        positions, shifts = inputs[0].input_positions, step.sights.shifts
        shifted = positions + positions.new_tensor(shifts + [0] * (len(positions) - len(shifts)))  # a graph's padding
        return dataclasses.replace(inputs[0], input_positions=shifted), *inputs[1:]

    worker.load_model = load_with_states
    worker.prepare_worker_input = prepare_with_step
    worker.execute_worker = execute_with_step
    worker.prepare_input = prepare_with_shifts


def _measure_with_tower(runner: Any, model_config: Any) -> None:
    """The KV cache gets what vLLM's trial run leaves, so that run must include the largest picture."""
    profile_run = runner.profile_run

    def profile_with_tower() -> None:
        with torch.inference_mode():
            runner.model.tower.rehearse(min(most_tokens(model_config.hf_config.vision), model_config.max_model_len))
        profile_run()

    runner.profile_run = profile_with_tower


def _publish(config: Qwen35Config) -> None:
    """Tells verify which of hot_path's kernels this rank must have called."""
    if folder := os.environ.get("FLEETOPS_VLLM_RUN_DIR"):
        record = {"experts": config.has_experts, "delta_rule": LINEAR in config.layer_types}
        Path(folder, f"{os.getpid()}.qwen3_5.json").write_text(json.dumps(record))
