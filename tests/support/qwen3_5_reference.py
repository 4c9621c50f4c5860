"""transformers 5 as the reference for Qwen3.5: it writes seeded checkpoints, and says what they should answer.

vLLM 0.6.3 needs transformers 4, so the reference has a process of its own, on this interpreter's torch.
"""

import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.gpu_node import VOCABULARY, write_tokenizer
from tests.support.vllm_process import VllmProcess
from tools import environments

SITE_OPTION = "FLEETOPS_REFERENCE_SITE"

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [3, 3, 2]},
    "eos_token_id": 0,
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
DENSE = {"intermediate_size": 96}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}


class Answer(NamedTuple):
    prompt: list
    ids: list
    top: list  # for each of `ids`, {token id: log-probability}
    cached: int = 0
    images: tuple = ()  # as data URLs


def reference_site():
    """The folder with transformers 5. The first call installs locks/reference.txt."""
    if SITE_OPTION in os.environ:
        return Path(os.environ[SITE_OPTION])
    site = environments.programs("reference").parent / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    assert site.is_dir(), f"The reference was installed for another Python. Set {SITE_OPTION} to one for this one."
    return site


class Reference(VllmProcess):
    def __init__(self):
        super().__init__(reference_site())

    def write(self, folder, settings, **options):
        self.run(_write, str(folder), settings, **options)
        return str(folder)

    def distances(self, model, answer):
        """For each generated token, the largest difference between a log-probability and that in float32."""
        return self.run(_distances, str(model), answer.prompt, answer.ids, answer.top, answer.images)

    def distance(self, model, answers):
        return max(max(self.distances(model, answer)) for answer in answers)


def _write(folder, settings, text_only=False, fused=True, dtype=torch.float32, seed=0, shard="50GB", whole=None):
    """By default in the published layout: beside a vision model, and with each layer's experts in two tensors.

    `whole` has the settings outside the text model.
    """
    import transformers

    family = "Qwen3_5Moe" if "num_experts" in settings else "Qwen3_5"
    if text_only:
        config = getattr(transformers, f"{family}TextConfig")(**settings)
    else:
        tied = settings.get("tie_word_embeddings", False)
        config = getattr(transformers, f"{family}Config")(
            text_config=settings, tie_word_embeddings=tied, **(whole or {"vision_config": _VISION})
        )
    torch.manual_seed(seed)
    model = getattr(transformers, family + ("ForCausalLM" if text_only else "ForConditionalGeneration"))(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            seed_weight(name, weight)
    model.to(dtype).save_pretrained(folder, save_original_format=not fused, max_shard_size=shard)
    write_tokenizer(folder)


def seed_weight(name, weight):
    """No weight keeps its initial value, and some heads remember thousands of tokens."""
    if name.endswith("A_log"):
        weight.copy_(torch.linspace(-8, 1, len(weight))[torch.randperm(len(weight))])
    elif "visual" in name and weight.dim() == 1:
        weight.normal_(1.0 if "norm" in name and name.endswith("weight") else 0.0, 0.3)
    elif "patch_embed" in name:
        weight.normal_(0, weight[0].numel() ** -0.5)
    elif weight.dim() == 1:
        weight.normal_(1.0 if name.endswith("linear_attn.norm.weight") else 0.0, 0.3)
    else:
        weight.normal_(0, weight.shape[-1] ** -0.5)


@functools.lru_cache(maxsize=2)
def _load(folder):
    import transformers

    transformers.logging.disable_progress_bar()
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    # Its default for experts takes only sizes that are multiples of 4.
    model = getattr(transformers, architecture).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    torch.backends.cudnn.allow_tf32 = False
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def image_processor(folder):
    import transformers

    settings, _ = transformers.Qwen2VLImageProcessorPil.get_image_processor_dict(folder)
    return transformers.Qwen2VLImageProcessorPil(**settings)


def pixels(folder, images):
    from transformers.image_utils import load_image

    return image_processor(folder)([load_image(url) for url in images], return_tensors="pt")


def _distances(folder, prompt, ids, top, images, piece=4096):
    """A long prompt goes through transformers' own cache in pieces, to bound the memory."""
    model, cache = _load(folder), None
    tokens = torch.tensor([[*prompt, *ids[:-1]]], device=model.device)
    last, seen = (len(prompt) - 1) // piece * piece, {}
    model.model.rope_deltas = None  # it keeps those of the last pictures
    if images:
        kinds = (tokens == model.config.image_token_id).int()
        last, seen = 0, {**pixels(folder, images).to(model.device), "mm_token_type_ids": kinds}
    with torch.no_grad():
        for start in range(0, last, piece):
            cache = model(tokens[:, start : start + piece], past_key_values=cache, logits_to_keep=1).past_key_values
        expected = model(tokens[:, last:], past_key_values=cache, logits_to_keep=len(ids), **seen).logits[0]
    return differences(expected, top)


def differences(logits, top):
    steps = zip(logits.log_softmax(-1).cpu(), top, strict=True)
    return [
        float((row[list(step)] - torch.tensor(list(step.values()))).abs().nan_to_num(1e9).max()) for row, step in steps
    ]
