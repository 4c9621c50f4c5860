"""Seeded Qwen3.5 checkpoints that take images, seeded pictures, and what transformers 5 makes of a chat with them."""

import base64
import io
import json
from pathlib import Path

import numpy
from PIL import Image

from tests.support.gpu_node import VOCABULARY
from tests.support.qwen3_5_reference import Answer

MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
TOWER = {"depth": 2, "hidden_size": 48, "intermediate_size": 50, "num_heads": 3, "num_position_embeddings": 25}
# As published, but for the smaller sizes.
PROCESSOR = {
    "size": {"shortest_edge": 64 * 64, "longest_edge": 400 * 400},
    **{"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2},
    **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    **{"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"},
}
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '" + "".join(MARKS.values()) + "' }}"
    "{% endfor %}{% endif %}<end>{% endfor %}"
)


def write_seeing(reference, folder, settings, tower=None, processor=None, **options):
    vision = {**TOWER, "out_hidden_size": settings["hidden_size"], **(tower or {})}
    whole = {"vision_config": vision, **{name: VOCABULARY + number for number, name in enumerate(MARKS)}}
    model = reference.write(folder, {**settings, "vocab_size": VOCABULARY + 8}, whole=whole, **options)
    reference.run(add_marks, model)
    Path(model, "preprocessor_config.json").write_text(json.dumps(PROCESSOR if processor is None else processor))
    return model


def add_marks(model):
    import transformers

    tokenizer = transformers.TokenizersBackend.from_pretrained(model, chat_template=TEMPLATE)
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)


def picture(width, height, seed=0, mode="RGB", kind="PNG", **options):
    """The bytes of a file. Its noise is coarse, so that scaling leaves some."""
    noise = numpy.random.default_rng(seed).integers(0, 256, (height // 5 + 1, width // 5 + 1, 4), dtype=numpy.uint8)
    image, file = Image.fromarray(noise).resize((width, height), Image.NEAREST), io.BytesIO()
    (image if mode == "RGBA" else image.convert("RGB").convert(mode)).save(file, kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def chat(*parts, role="user"):
    """A message of texts, files and ready parts."""
    parts = [image_part(data_url(part)) if isinstance(part, bytes) else part for part in parts]
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def urls(messages):
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return tuple(part["image_url"]["url"] for part in parts if part["type"] == "image_url")


def expected_prompt(model, messages):
    """In the reference's process. Its own `Qwen3VLProcessor` would need torchvision, for video."""
    import transformers

    from tests.support.qwen3_5_reference import image_processor, pixels

    tokenizer, mark = transformers.TokenizersBackend.from_pretrained(model), MARKS["image_token_id"]
    text, *rest = tokenizer.apply_chat_template(messages, tokenize=False).split(mark)
    for grid, after in zip(pixels(model, urls(messages))["image_grid_thw"] if rest else (), rest, strict=True):
        text += mark * (int(grid.prod()) // image_processor(model).merge_size ** 2) + after
    return tokenizer.encode(text)


def ask(server, reference, model, messages, **body):
    """An answer for each choice, with the prompt that transformers would have made."""
    defaults = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 5}
    response = server.post("/v1/chat/completions", messages=messages, **{**defaults, **body})
    prompt, usage = reference.run(expected_prompt, model, messages), response["usage"]
    assert usage["prompt_tokens"] == len(prompt)
    answers = []
    for steps in (choice["logprobs"]["content"] for choice in response["choices"]):
        top = [{_token_id(entry): entry["logprob"] for entry in step["top_logprobs"]} for step in steps]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        answers.append(Answer(prompt, [_token_id(step) for step in steps], top, cached, urls(messages)))
    return answers


def _token_id(entry):
    return int(entry["token"].removeprefix("token_id:"))
