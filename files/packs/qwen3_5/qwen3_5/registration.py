"""Makes the model known to transformers and to vLLM."""

from __future__ import annotations

from typing import Any

from transformers import AutoConfig

from .config import CONFIGS

ARCHITECTURES = (
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
)


def register(registry: Any) -> None:
    for model_type, config in CONFIGS.items():
        AutoConfig.register(model_type, config, exist_ok=True)
    for architecture in ARCHITECTURES:
        registry.register_model(architecture, "vllm.qwen3_5.model:Qwen35ForCausalLM")
