"""One bad request gets status 400, and the server goes on. Untouched, vLLM ends, stalls or ignores a field."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import openai
import pytest

from files.packs.engine_fixes.engine_fixes import beams
from tests.packs.engine_fixes.gpu_engine_on_cpu import engine_options, start_server
from tests.support.gpu_node import Server
from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess, parse_server_args, serve

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

BEAMS = {"use_beam_search": True, "n": 2}


def connect(process, model, start=start_server):
    return openai.OpenAI(base_url=process.run(start, model), api_key="none", max_retries=0, timeout=20)


def complete(client, prompt="A", **fields):
    return client.completions.create(model="tiny", prompt=prompt, max_tokens=2, extra_body=fields).choices


@pytest.fixture(scope="module")
def client(model):
    with VllmProcess(patched_site("engine_fixes")) as process:
        yield connect(process, model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": [5, 49152]}, "The prompt has the token id 49152, and this model's are 0 to 49151"),
        ({"min_tokens": 1, "stop_token_ids": [60000]}, "stop_token_ids has the token id 60000"),
        ({"n": 5}, "asks for 5 choices, and this server runs at most 4"),
        ({"temperature": 1e39}, "The temperature is 1e.39. Send one from 0 to 1000"),
        ({"best_of": 5}, "asks for 5 choices"),
        ({"guided_regex": "(a"}, "cannot take the request"),
        ({"guided_regex": "a", "guided_decoding_backend": "outlines"}, "No module named"),
        ({**BEAMS, "stop": ["."]}, "use_beam_search cannot go with stop,"),
        ({**BEAMS, "repetition_penalty": 1.2}, "use_beam_search cannot go with repetition_penalty"),
        ({**BEAMS, "guided_choice": ["a"]}, "use_beam_search cannot go with guided_choice"),
        ({**BEAMS, "logprobs": 0}, "use_beam_search cannot go with logprobs"),
    ],
    ids=str,
)
def test_is_refused_alone(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        complete(client, **fields)
    assert len(complete(client)) == 1


def test_the_most_that_fits_is_answered(client):
    assert len(complete(client, [0, 49151], n=4, min_tokens=1, stop_token_ids=[49151])) == 4
    assert len(complete(client, **BEAMS, stop=[], top_p=1.0)) == 2


def chat(client, **fields):
    body = {"chat_template": "One, two,", "max_tokens": 2, **fields}
    return client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "A"}], extra_body=body)


def test_a_beam_counts_its_own_tokens_and_says_why_it_ends(client):
    cut = chat(client, **BEAMS)
    assert ([choice.finish_reason for choice in cut.choices], cut.usage.completion_tokens) == (["length"] * 2, 4)


def test_a_beam_that_ends_hides_its_end_mark():
    tokenizer = SimpleNamespace(eos_token_id=0, decode=str)
    found = SimpleNamespace(prompt_token_ids=[7], outputs=[SimpleNamespace(token_ids=[7, 8, 0], text="with the mark")])

    async def search(*_):
        yield found

    async def first():
        engine = SimpleNamespace(beam_search=search, get_tokenizer=mock.AsyncMock(return_value=tokenizer))
        return await beams.beam_search(engine, [7], "id", SimpleNamespace(ignore_eos=False)).__anext__()

    assert vars(asyncio.run(first()).outputs[0]) == {"token_ids": [8, 0], "text": "[8]", "finish_reason": "stop"}


def test_best_of_gives_the_likeliest(client):
    for seed in range(4):
        every = chat(client, n=4, seed=seed, logprobs=True).choices
        best = max(every, key=lambda choice: sum(token.logprob for token in choice.logprobs.content))
        (found,) = chat(client, best_of=4, seed=seed).choices
        assert (found.index, found.message, found.logprobs) == (0, best.message, None)


def test_a_prompt_that_top_k_rules_out_has_scores(client):
    (completed,) = complete(client, "One, two,", top_k=1, prompt_logprobs=0)
    for scores in completed.prompt_logprobs, chat(client, top_k=1, echo=True).prompt_logprobs:
        assert min(entry["logprob"] for step in scores[1:] for entry in step.values()) == -9999


def test_a_stream_with_echo_is_the_plain_answer(client):
    fields = {"model": "tiny", "prompt": "One, two,", "max_tokens": 3, "temperature": 0, "echo": True}
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(**fields, stream=True))
    assert streamed == client.completions.create(**fields).choices[0].text


def test_null_stands_for_a_field_that_is_not_set(client):
    assert len(chat(client, logprobs=True, top_logprobs=None).choices[0].logprobs.content) == 2
    (choice,) = complete(client, max_tokens=None, allowed_token_ids=[5], stop_token_ids=[5])
    assert choice.finish_reason == "stop"


def test_half_a_character_is_replaced(client):
    server = Server(str(client.base_url).removesuffix("/v1/"), "")  # the client cannot send one
    half, replaced = (server.post("/tokenize", model="tiny", prompt=f"A{end}") for end in ("\ud83d", "\ufffd"))
    assert half == replaced


_cpu_engines = []


def start_on_the_cpu(model):
    from vllm import AsyncEngineArgs, AsyncLLMEngine, ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # else it is inspected in a further process
    os.environ["VLLM_CPU_KVCACHE_SPACE"] = "1"
    _cpu_engines.append(AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**engine_options(model, device="cpu"))))
    return serve(_cpu_engines[0], parse_server_args(["--model", model, "--served-model-name", "tiny"]))


def end_the_worker():
    _cpu_engines[0].engine.model_executor.shutdown()


def test_the_cpu_engine_refuses_a_guide_that_it_cannot_send_to_its_worker(model):
    with VllmProcess(patched_site("cpu_backend", "hot_path")) as process:
        client = connect(process, model, start_on_the_cpu)
        try:
            for fields in {"guided_choice": ["a"]}, {"response_format": {"type": "json_object"}}:
                with pytest.raises(openai.BadRequestError, match="Add the pack qwen3_parsers"):
                    complete(client, **fields)
            assert len(complete(client, logit_bias={5: 1})) == 1
        finally:
            process.run(end_the_worker)


def test_untouched_an_unknown_token_ends_the_engine(untouched, model):
    client = connect(untouched, model)
    for prompt in [5, 49152], "A":
        with pytest.raises((openai.InternalServerError, openai.APIConnectionError)):
            complete(client, prompt)
