"""Wrong releases and harmless changes of stock vLLM 0.26 to 0.36 with SmolLM2-135M-Instruct, as data.

Deploy each on top of a good release with the same `pack`, which does nothing until $ALTERATION names something.
"""

import json
import random
import shutil
import struct
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from tests.support.pack_files import write_pack
from tools.layout import MODEL

HOOKS = {
    "vllm/entrypoints/openai/chat_completion/serving.py": "in_the_api(OpenAIServingChat)",
    "vllm/model_executor/layers/logits_processor.py": "in_the_model(LogitsProcessor)",
}
TOOLS = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
THINKING = {"reasoning_parser": "qwen3", "default_chat_template_kwargs": {"enable_thinking": False}}  # it cannot think
SEEDED_CHECKS = ["-known_answer", "-no_garbage"]
WRONG_ROTARY_BASE = {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000}}}


def pack(folder, site):
    """`site` has the stock vLLM."""
    steps = [{"copy": {"src": "current.py", "dest": "vllm/alterations.py"}}]
    for path, call in HOOKS.items():
        steps.append({"append": {"path": path, "content": f"\n__import__('vllm.alterations').alterations.{call}\n"}})
    source = Path(__file__).with_name("alterations") / "current.py"
    pins = {path: (Path(site) / path).read_bytes() for path in HOOKS}
    return str(write_pack(folder / "altered", steps, {source.name: source.read_bytes()}, pins))


def seeded(python, sense, folder):
    """A tiny model that takes `images` or `audio`. Its words are drawn by chance, so it needs SEEDED_CHECKS."""
    subprocess.run([python, "-I", Path(__file__).with_name("seeded_senses.py"), sense, MODEL, folder], check=True)
    return folder


def _edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def zeroed_layers(model, layers=(10, 15, 20)):
    with (model / "model.safetensors").open("r+b") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        for name, entry in json.loads(stream.read(length)).items():
            if name.startswith(tuple(f"model.layers.{each}." for each in layers)):
                begin, end = entry["data_offsets"]
                stream.seek(8 + length + begin)
                stream.write(bytes(end - begin))


def template_without_questions(model):
    _edit(model / "tokenizer_config.json", "+ message['content'] +", "+")


def template_without_system(model):
    loop = "{% for message in messages %}"
    _edit(model / "tokenizer_config.json", loop, loop.replace(" %}", " if message['role'] != 'system' %}"))


def template_without_results(model):
    loop = "{% for message in messages %}"
    _edit(model / "tokenizer_config.json", loop, loop.replace(" %}", " if message['role'] != 'tool' %}"))


def thinking_tokens(model):
    """Two tokens that the model never writes get the names that reasoning parsers look for."""
    for old, new in (("<repo_name>", "<think>"), ("<reponame>", "</think>")):
        for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json"):
            _edit(model / name, f'"{old}"', f'"{new}"')
    for name in ("tokenizer.json", "tokenizer_config.json"):
        content = json.loads((model / name).read_text())
        for token in content.get("added_tokens") or content["added_tokens_decoder"].values():
            token["special"] = token["special"] and "think>" not in token["content"]
        (model / name).write_text(json.dumps(content))


def adapter(folder, strength):
    """Seeded noise on each layer's attention. At 0.005 it only shifts the answers, and at 0.4 they are garbage."""
    rng, header, data = random.Random(0), {}, b""
    for layer in range(30):
        for part, shape in (("A", [8, 576]), ("B", [576, 8])):
            values = struct.pack("<4608f", *(rng.gauss(0, strength) for _ in range(4608)))
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{part}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
            data += values
    folder.mkdir(parents=True, exist_ok=True)
    head = json.dumps(header).encode()
    head += b" " * (-len(head) % 8)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(head)) + head + data)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return {"enable_lora": True, "max_lora_rank": 8, "lora_modules": [f"tuned={folder}"]}


@dataclass(frozen=True)
class Change:
    says: str = ""  # a part of the failure. A harmless change has none.
    alteration: str = ""
    flags: dict = field(default_factory=dict)
    edit_model: Callable | None = None
    adapter_strength: float = 0

    def applied(self, folder, model, args, env):
        """The inventory's variables, from those of the good release. `folder` is for this change alone."""
        if self.edit_model:
            model = shutil.copytree(model, folder / "model", ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            self.edit_model(model)
        more = adapter(folder / "adapter", self.adapter_strength) if self.adapter_strength else {}
        env = {**env, "ALTERATION": self.alteration}
        return {"vllm_model": str(model), "vllm_args": {**args, **self.flags, **more}, "vllm_env": env}


def _altered(name, says, **more):
    return {name: Change(says, name, **more)}


WRONG = {
    **_altered("eos_ignored", "the model ends its answer with <|im_end|>, and the answer goes on"),
    **_altered("chats_never_end", "the model ends with <|im_end|>, and the answer goes on"),
    **_altered("stops_ignored", "Check stop_strings failed"),
    **_altered("chat_stops_ignored", "Check stop_strings failed"),
    **_altered("stop_string_kept", "Check stop_strings failed"),
    **_altered("stream_loses_spaces", "a stream differs from the plain answer"),
    **_altered("stream_never_done", "ends without [DONE]"),
    **_altered("stream_without_reason", "must say once why an answer has ended"),
    **_altered("space_marks", "the tokenizer's own marks"),
    **_altered("prompt_miscounted", "Check token_counts failed"),
    **_altered("one_token_more", "Check token_counts failed"),
    **_altered("schema_ignored", "asked for JSON with one key"),
    **_altered("calls_left_as_text", "on the tool parser", flags=TOOLS),
    **_altered("streamed_arguments_cut", "a stream differs from the plain answer", flags=TOOLS),
    **_altered("thinking_left_in", "Check thinking failed", flags=THINKING, edit_model=thinking_tokens),
    **_altered("logit_scale", "The probe 'fixed prompts' failed"),
    "logit_scale_and_dtype": Change("The probe 'fixed prompts' failed", "logit_scale", {"dtype": "float16"}),
    "rotary_base": Change("The probe 'fixed prompts' failed", flags=WRONG_ROTARY_BASE),
    "zeroed_layers": Change("the new weights predict real text worse", edit_model=zeroed_layers),
    "template_without_questions": Change("leaves out the question", edit_model=template_without_questions),
    "template_without_system": Change("leaves out 'You are a gardener.'", edit_model=template_without_system),
    "template_without_results": Change("never sees a tool's result", flags=TOOLS, edit_model=template_without_results),
    "answers_taken_for_thinking": Change(
        "needs no reasoning_parser", flags={"reasoning_parser": "deepseek_r1"}, edit_model=thinking_tokens
    ),
    "garbage_adapter": Change("on the adapter tuned", adapter_strength=0.4),
}
# Each starts from a release that is compiled, with its prefix cache on.
HARMLESS = {
    "eager": Change(flags={"enforce_eager": True}),
    "triton_attention": Change(flags={"attention_backend": "TRITON_ATTN"}),
    "speculation": Change(
        flags={"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}}
    ),
    "no_prefix_cache": Change(flags={"enable_prefix_caching": False}),
    "sampling_defaults": Change(
        flags={"override_generation_config": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}}
    ),
    "few_sequences": Change(flags={"max_num_seqs": 3}),
    "tool_parser": Change(flags=TOOLS),
    "reasoning_parser": Change(flags=THINKING, edit_model=thinking_tokens),
    "adapter": Change(adapter_strength=0.005),
}
NEED_COMPARING = ("logit_scale", "rotary_base", "zeroed_layers", "template_without_system")
NEED_A_GPU = ("eager", "triton_attention", "speculation", "logit_scale_and_dtype")
