"""What the pack extra_fields lets pass: with the pack that knows more fields, and with one that does not."""

import openai
import pytest

from tests.packs.qwen3_parsers.test_http import Server
from tests.packs.qwen3_parsers.test_requests import CLOSED, OFF, SCHEMA, USER, chat_prompt, tokenize
from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess

pytestmark = pytest.mark.slow

# All that one gateway adds to a chat and vLLM 0.6.3 does not know, then what other clients do.
ADDED = {
    "no_stop_trim": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "return_hidden_states": False,
    "include_reasoning": True,
    **{"store": False, "metadata": {"team": "a"}, "prompt_cache_key": "a", "bad_words": [], "trace": "a"},
}
THOUGHT = [USER, {"role": "assistant", "content": "A", "reasoning": "Hm."}, USER]


def serving(*packs):
    with VllmProcess(patched_site(*packs)) as process:
        yield Server(process)


@pytest.fixture(scope="module")
def plain():
    yield from serving("extra_fields", "engine_fixes")


@pytest.fixture(scope="module")
def qwen3():
    yield from serving("cpu_backend", "honor_host", "engine_fixes", "extra_fields", "qwen3_parsers")


def test_fields_that_change_nothing_pass(plain, qwen3):
    for server in (plain, qwen3):
        assert (
            chat_prompt(server, [{**USER, "sent_at": 1}], **ADDED) == chat_prompt(server) == tokenize(server, **ADDED)
        )


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"structured_outputs": {"regex": "a"}}, "cannot honour the field structured_outputs"),
        ({"include_reasoning": False}, "cannot honour the field include_reasoning"),
        ({"functions": [{"name": "write"}]}, "cannot honour the field functions"),
        ({"response_format": {"type": "json_object", "schema": {"type": "object"}}}, "cannot honour the field schema"),
        ({"temprature": 0}, "Did you mean temperature"),
        ({"messages": [USER, {"role": "assistant", "content": "A", "prefix": True}]}, r"messages\[1\].*prefix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_that_would_change_the_answer_are_refused(plain, qwen3, fields, reason):
    for server in (plain, qwen3):
        with pytest.raises(openai.BadRequestError, match=reason):
            chat_prompt(server, **fields)


@pytest.mark.parametrize(
    ("fields", "refusal", "shown"),
    [
        ({"thinking": OFF}, "cannot honour the field thinking", CLOSED),
        ({"enable_thinking": False}, "cannot honour the field enable_thinking", CLOSED),
        ({"messages": THOUGHT}, r"cannot honour the field messages\[1\].reasoning", "<think>Hm.</think>"),
        ({"response_format": SCHEMA}, "Add the pack qwen3_parsers", "Hi"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_is_refused_until_a_pack_honours_it(plain, qwen3, fields, refusal, shown):
    with pytest.raises(openai.BadRequestError, match=refusal):
        chat_prompt(plain, **fields)
    assert shown in chat_prompt(qwen3, **fields)


def test_a_completion_with_a_schema_is_refused_too(plain):
    with pytest.raises(openai.BadRequestError, match="Add the pack qwen3_parsers"):
        plain.client.completions.create(model="qwen", prompt="Hi", extra_body={"response_format": SCHEMA})
