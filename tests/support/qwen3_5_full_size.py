"""Qwen3.6-35B-A3B's shape, in the reference's process, whose defaults it is. Only one layer is in memory at a time."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file, save_file

from tests.support.gpu_node import write_tokenizer
from tests.support.qwen3_5_images import MARKS, PROCESSOR, add_marks
from tests.support.qwen3_5_reference import differences, seed_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = "model.language_model"
# With small embeddings, 40 random layers are chaotic: transformers differs from itself by 1 once it rounds to float16.
EMBEDDING_SPREAD = 16


def write_shape(folder, **settings):
    """All but the weights and the image processor."""
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    text = {"max_position_embeddings": 262144, "eos_token_id": 0, "rope_parameters": rope, **settings}
    config = transformers.Qwen3_5MoeConfig(text_config=text, architectures=["Qwen3_5MoeForConditionalGeneration"])
    config.vision_config.out_hidden_size = config.text_config.hidden_size
    config.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer, marks = (
        json.loads((folder / "tokenizer.json").read_text()),
        {getattr(config, n): MARKS[n] for n in MARKS},
    )
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update({marks.get(n, f"<{n}>"): n for n in range(len(vocabulary), config.text_config.vocab_size)})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_checkpoint(folder, **settings):
    """Seeded, in bfloat16 and the published layout, with a file for each part. Returns their bytes."""
    write_shape(folder, **settings)
    add_marks(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))

    def write(name, part):
        weights = {f"{name}.{key}": weight for key, weight in part.to_empty(device=DEVICE).state_dict().items()}
        for key, weight in weights.items():
            seed_weight(key, weight)
            if name == f"{TEXT}.embed_tokens":
                weight.normal_(0, EMBEDDING_SPREAD)
        save_file({key: weight.bfloat16() for key, weight in weights.items()}, folder / f"{name}.safetensors")
        part.to("meta")
        return dict.fromkeys(weights, f"{name}.safetensors")

    parts = _parts(_hollow(folder))
    with ThreadPoolExecutor(4) as pool:
        files = {key: file for written in pool.map(write, parts, parts.values()) for key, file in written.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    torch.cuda.empty_cache()
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def distances(folder, answer, spoiled=None):
    """As `Reference.distances`, for text. In the layer `spoiled`, each expert gets half of its neighbour's weights."""
    model = _hollow(folder)
    text = model.model.language_model
    text.rotary_emb = type(text.rotary_emb)(text.config).to(DEVICE)
    names = {part: name for name, part in _parts(model).items()}

    def fill(part, _inputs):
        stored = load_file(folder / f"{names[part]}.safetensors", DEVICE)
        part.load_state_dict({key: stored[f"{names[part]}.{key}"].float() for key in part.state_dict()}, assign=True)
        if names[part] == f"{TEXT}.layers.{spoiled}":
            part.mlp.experts.down_proj.copy_(part.mlp.experts.down_proj.roll(1, 0))

    def empty(part, _inputs, _output):
        part.to("meta")

    for part in names:
        part.register_forward_pre_hook(fill)
        part.register_forward_hook(empty)
    with torch.no_grad():
        tokens = torch.tensor([[*answer.prompt, *answer.ids[:-1]]], device=DEVICE)
        hidden = text(tokens, use_cache=False).last_hidden_state[0, -len(answer.ids) :]
        return differences(model.lm_head(hidden), answer.top)


def _hollow(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.Qwen3_5MoeForConditionalGeneration._from_config(
            config, experts_implementation="eager"
        ).eval()


def _parts(model):
    layers = [f"{TEXT}.layers.{number}" for number in range(model.config.text_config.num_hidden_layers)]
    names = "model.visual", f"{TEXT}.embed_tokens", *layers, f"{TEXT}.norm", "lm_head"
    return {name: model.get_submodule(name) for name in names}
