"""One bad request gets status 400, and the server goes on. Untouched, vLLM ends, stalls or ignores a field."""

import os

import openai
import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import engine_options, start_server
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
        ({"best_of": 5}, "asks for 5 choices"),
        ({"guided_regex": "(a"}, "cannot take the request"),
        ({"guided_regex": "a", "guided_decoding_backend": "outlines"}, "No module named"),
        ({**BEAMS, "stop": ["."]}, "use_beam_search cannot go with stop,"),
        ({**BEAMS, "repetition_penalty": 1.2}, "use_beam_search cannot go with repetition_penalty"),
        ({**BEAMS, "guided_choice": ["a"]}, "use_beam_search cannot go with guided_choice"),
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
