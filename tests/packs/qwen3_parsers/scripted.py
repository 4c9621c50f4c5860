"""vLLM's real HTTP layer over an engine that says what it is told to. Runs in a VllmProcess."""

import functools
import itertools
import types

from tests.support.vllm_process import parse_server_args, serve
from tools.layout import MODEL

# As Qwen3.5's does, it opens the tag for the model, or closes it when thinking is off.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is true %}{{ '<think>\\n' }}"
    "{% elif enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


class ScriptedEngine:
    errored = False

    def __init__(self):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, chat_template=TEMPLATE)
        self.tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        self.choices, self.finish_reason, self.prompt = [], None, None

    async def get_model_config(self):
        hf_config = types.SimpleNamespace(model_type="qwen3")
        return types.SimpleNamespace(
            max_model_len=4096, multimodal_config=None, hf_config=hf_config, embedding_mode=True
        )

    async def get_tokenizer(self, lora_request=None):
        return self.tokenizer

    async def is_tracing_enabled(self):
        return False

    async def generate(self, inputs, params, request_id, **_):
        from vllm.outputs import CompletionOutput, RequestOutput
        from vllm.sampling_params import RequestOutputKind

        prompt = inputs["prompt_token_ids"]
        self.prompt = self.tokenizer.decode(prompt)
        streamed = params.output_kind == RequestOutputKind.DELTA
        choices = self.choices if streamed else [["".join(chunks)] for chunks in self.choices]
        for step, texts in enumerate(itertools.zip_longest(*choices, fillvalue=""), 1):
            outputs = [
                CompletionOutput(
                    index, text, self._encode(text), None, None, self.finish_reason if step >= len(chunks) else None
                )
                for index, (text, chunks) in enumerate(zip(texts, choices))
            ]
            finished = all(output.finished() for output in outputs)
            yield RequestOutput(request_id, None, prompt if step == 1 else None, None, outputs, finished)

    def _encode(self, text):
        return self.tokenizer.backend_tokenizer.encode(text).ids


@functools.lru_cache(maxsize=None)
def engine():
    return ScriptedEngine()


def script(choices, finish_reason):
    """What the next requests get: a list of chunks for each choice."""
    engine().choices, engine().finish_reason = choices, finish_reason


def last_prompt():
    return engine().prompt


def arguments(flags):
    return parse_server_args(["--model", "qwen", "--disable-log-requests", *flags])


def start_server(*flags):
    return serve(engine(), arguments(flags))
