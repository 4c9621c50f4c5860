"""The model behind vLLM's HTTP server, with a tokenizer that transformers 5 has saved."""

import json
import shutil
import urllib.error

import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import CACHING, engine_options
from tests.packs.qwen3_5.engines import prepare
from tests.support.gpu_node import Server, seeded_prompt
from tests.support.qwen3_5_reference import Answer
from tests.support.vllm_process import parse_server_args, serve

pytestmark = pytest.mark.slow

TEXT = "It's 2026, café!<|im_end|>\n<end>"


def start(model, **options):
    from vllm import AsyncEngineArgs, AsyncLLMEngine

    prepare()
    options = engine_options(model, max_model_len=1024, disable_log_requests=True, **CACHING, **options)
    flags = ["--served-model-name", "seeded", "--return-tokens-as-token-ids", "--reasoning-parser", "qwen3"]
    return serve(
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**options)), parse_server_args(["--model", model, *flags])
    )


@pytest.fixture(scope="module")
def server(patched, model):
    return Server(patched.run(start, model).removesuffix("/v1"), "")


def test_usage_has_the_restored_tokens(server, matching):
    prompt = seeded_prompt(100)
    for restored in (0, 96):
        answer = server.complete(prompt, tokens=4)
        matching([Answer(prompt, choice["ids"], choice["top"]) for choice in answer["choices"]])
        assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": restored}


def test_echo_twice_gives_the_same_scores(server):
    body = {"prompt": seeded_prompt(100, seed=1), "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 1}
    first, second = (server.post("/v1/completions", **body)["choices"][0]["logprobs"] for _ in range(2))
    assert len(first["token_logprobs"]) == 101
    assert second["token_logprobs"][1:] == pytest.approx(first["token_logprobs"][1:], abs=1e-4)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize("kind", ["image_url", "audio_url", "video_url"])
def test_media_get_400_and_the_server_lives_on(server, path, kind):
    text, media = {"type": "text", "text": " one" * 7}, {"type": kind, kind: {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(urllib.error.HTTPError) as refused:
        server.post(path, messages=[{"role": "user", "content": [text, media]}])
    assert refused.value.code == 400
    assert f"messages[0] has a part of type '{kind}'" in json.load(refused.value)["message"]
    answer = server.post("/v1/chat/completions", messages=[{"role": "user", "content": [text]}], max_tokens=1)
    assert answer["usage"]["prompt_tokens"] == 8


def test_the_parts_of_a_message_are_joined_as_by_the_template(server):
    contents = [{"type": "text", "text": " one"}, {"type": "text", "text": " cache"}], " one cache"
    parts, whole = (server.post("/tokenize", messages=[{"role": "user", "content": each}]) for each in contents)
    assert parts == whole


def test_sampling_that_a_request_leaves_out_is_the_checkpoints(patched, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 2.0, "top_k": 1}))
    server = Server(patched.run(start, str(folder)).removesuffix("/v1"), "")
    for path, body in (
        ("/v1/completions", {"prompt": "one"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "one"}]}),
    ):
        greedy, default, wide = (
            server.post(path, **body, max_tokens=12, ignore_eos=True, seed=1, **more)["choices"]
            for more in ({"temperature": 0}, {}, {"top_k": -1})
        )
        assert greedy == default != wide


def test_the_checkpoints_sampling_holds_where_it_is_transformers_default_but_not_for_scores(patched, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 1.0, "top_k": 50}))
    server = Server(patched.run(start, str(folder)).removesuffix("/v1"), "")
    chat = {"messages": [{"role": "user", "content": "one"}], "max_tokens": 1, "seed": 1, "logprobs": True}
    default, given = (
        server.post("/v1/chat/completions", **chat, **more)["choices"] for more in ({}, {"temperature": 1, "top_k": 50})
    )
    assert default == given
    scoring = {"prompt": seeded_prompt(20), "max_tokens": 0, "echo": True, "logprobs": 0}
    default, whole = (server.post("/v1/completions", **scoring, **more)["choices"] for more in ({}, {"top_k": -1}))
    assert default == whole


def encode(folder):
    from vllm.transformers_utils.tokenizer import get_tokenizer

    tokenizer = get_tokenizer(folder)
    return tokenizer.encode(TEXT), set(tokenizer.all_special_tokens)


def save_and_encode(model, folder, name):
    """In the reference's process."""
    import transformers

    tokenizer = getattr(transformers, name).from_pretrained(model, extra_special_tokens=["<|im_end|>"])
    tokenizer.save_pretrained(folder)
    return tokenizer.encode(TEXT), set(tokenizer.all_special_tokens)


@pytest.mark.parametrize("name", ["TokenizersBackend", "Qwen2Tokenizer", "Qwen3_5Tokenizer"])
def test_a_tokenizer_that_transformers_5_has_saved(patched, reference, model, tmp_path, name):
    expected = reference.run(save_and_encode, model, str(tmp_path), name)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["tokenizer_class"] == name
    assert patched.run(encode, str(tmp_path)) == expected
