"""Token counts as the `openai` client sees them, from the real engine with chunked prefill and prefix caching."""

import openai
import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import BLOCK, CACHING, start_server

# The client deprecates /v1/completions, which vLLM still serves.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

COMMON = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def clients(patched, untouched, model):
    urls = [process.run(start_server, model, **CACHING) for process in (patched, untouched)]
    return [openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) for url in urls]


def usage_of(create, stream, **request):
    if not stream:
        return create(**{**COMMON, **request}).usage
    return list(create(**{**COMMON, **request}, stream=True, stream_options={"include_usage": True}))[-1].usage


def chat(client, text, stream=False, **request):
    return usage_of(client.chat.completions.create, stream, messages=[{"role": "user", "content": text}], **request)


def complete(client, text, stream=False, **request):
    return usage_of(client.completions.create, stream, prompt=text, **request)


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("ask", [chat, complete])
def test_cached_tokens(clients, ask, stream):
    patched, untouched = clients
    text = f"{stream} {ask.__name__}" + " word" * 22
    first, second = (ask(patched, text, stream, max_tokens=2) for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < second.prompt_tokens_details.cached_tokens
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // BLOCK * BLOCK
    assert [ask(untouched, text, stream, max_tokens=2).prompt_tokens_details for _ in range(2)] == [None, None]


@pytest.mark.parametrize(("more", "counts"), [({}, [3]), ({"continuous_usage_stats": True}, [0, 1, 2, 3, 3])])
def test_a_stream_gives_its_usage_once_or_as_the_sum_so_far(clients, more, counts):
    request = {**COMMON, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "stream": True}
    events = clients[0].chat.completions.create(**request, stream_options={"include_usage": True, **more})
    assert [event.usage.completion_tokens for event in events if event.usage] == counts


def test_prefill_chunks_are_not_completion_tokens(clients):
    patched, untouched = (complete(client, " long" * 200, stream=True, max_tokens=3) for client in clients)
    assert (patched.prompt_tokens, patched.completion_tokens) == (200, 3)
    assert untouched.completion_tokens == 3 + 3 * 200


def test_a_stream_counts_every_choice(clients):
    counts = [chat(client, "Hi", True, max_tokens=3, n=2, temperature=1).completion_tokens for client in clients]
    assert counts == [6, 3]


def test_a_stream_counts_every_prompt(clients):
    prompts = [" left" * 20, " right" * 40]
    patched, untouched = clients
    complete(patched, prompts, max_tokens=3)
    plain, streamed = (complete(patched, prompts, stream, max_tokens=3) for stream in (False, True))
    assert plain == streamed
    assert (plain.prompt_tokens, plain.completion_tokens, plain.prompt_tokens_details.cached_tokens) == (60, 6, 48)
    assert complete(untouched, prompts, stream=True, max_tokens=3).completion_tokens == 3


def test_max_completion_tokens(clients):
    patched, untouched = clients
    assert chat(patched, "Hi", max_completion_tokens=3).completion_tokens == 3
    assert chat(patched, "Hi", stream=True, max_completion_tokens=3, max_tokens=9).completion_tokens == 3
    assert chat(patched, "Hi", max_completion_tokens=None, max_tokens=2).completion_tokens == 2
    with pytest.raises(openai.BadRequestError, match=r"extra_forbidden.*max_completion_tokens"):
        chat(untouched, "Hi", max_completion_tokens=3)


@pytest.mark.parametrize(
    ("limit", "message"), [(0, "greater than or equal to 1"), ("x", "valid integer"), (5000, "maximum context length")]
)
def test_a_bad_max_completion_tokens_is_refused(clients, limit, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(clients[0], "Hi", max_completion_tokens=limit)
