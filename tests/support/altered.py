"""Releases of real vLLM whose numbers are changed, for better or worse. The demo serves them."""

from pathlib import Path

from tests.support.pack_files import write_pack
from tools.layout import VENDOR_SITE

# Each with a probe that must name it.
WRONG = {
    "rotary_base": "fixed prompts",
    "attention_scale": "fixed prompts",
    "lost_middle": "long context",
    "crossed_caches": "batch",
    "top_p_drops_best": "top-p",
    "zeroed_mlp": "fixed prompts",
    "gelu_for_silu": "fixed prompts",
    "norm_epsilon": "fixed prompts",
    "coarse_cache": "fixed prompts",
    "logit_scale": "fixed prompts",
    "decode_position": "short context",
    "lost_newest": "short context",
    "top_k_ignored": "top-k",
    "temperature_ignored": "temperature",
    "template_without_ends": "chat",
}
HARMLESS = ("reference_ops", "half_activations", "half_cache", "double_norm")
HARMLESS_FLAGS = {"few_sequences": {"max_num_seqs": 3}, "wide_blocks": {"block_size": 32}}
TARGET = "vllm/model_executor/models/llama.py"


def pack(folder):
    steps = [
        {"copy": {"src": "alterations.py", "dest": "vllm/alterations.py"}},
        {"append": {"path": TARGET, "content": "\n__import__('vllm.alterations')\n"}},
    ]
    source = Path(__file__).with_name("alterations") / "alterations.py"
    pins = {TARGET: (VENDOR_SITE / TARGET).read_bytes()}
    return str(write_pack(folder / "altered", steps, {source.name: source.read_bytes()}, pins))
