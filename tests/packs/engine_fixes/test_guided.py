"""The guides of qwen3_parsers in the real engine, whose seeded model would fit no form by itself."""

import concurrent.futures
import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import CACHING, start_server
from tests.packs.qwen3_parsers.scripted import TEMPLATE
from tests.packs.qwen3_parsers.test_http import CODER, REASONING, plain_answer, streamed_answer

pytestmark = pytest.mark.slow


class Order(pydantic.BaseModel):
    dish: Literal["tea", "crème brûlée"]
    count: int = pydantic.Field(ge=10, le=20)
    note: str = pydantic.Field(max_length=6)


SCHEMA = Order.model_json_schema()
FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": SCHEMA, "strict": True}}]
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Tea," + " please" * 70}], "seed": 1}


@pytest.fixture(scope="module")
def client(patched, model):
    url = patched.run(start_server, model, *REASONING, *CODER, **CACHING)
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120)


def ask(client, thinking=False, n=1, extra=None, **request):
    """Asks plainly and with streaming, and requires the same answers."""
    body = {"chat_template": TEMPLATE, "thinking": thinking, **(extra or {})}
    request = {**CHAT, "max_tokens": 200, "n": n, "extra_body": body, **request}
    plain = [plain_answer(choice) for choice in client.chat.completions.create(**request).choices]
    events = [event.choices[0] for event in client.chat.completions.create(**request, stream=True)]
    assert sorted(streamed_answer([each for each in events if each.index == i]) for i in range(n)) == sorted(plain)
    return plain


@pytest.mark.parametrize("thinking", [False, True])
def test_each_choice_fits_the_schema(client, thinking):
    for answer in ask(client, thinking, n=2, response_format=FORMAT):
        jsonschema.validate(json.loads(answer.content), SCHEMA)
        assert (bool(answer.reasoning), answer.finish_reason) == (thinking, "stop")


def test_the_clients_own_parser_in_a_batch_with_other_forms(client):
    def parse():
        return client.chat.completions.parse(**CHAT, response_format=Order, logprobs=True, top_logprobs=3)

    def complete(**extra):
        return client.completions.create(model="tiny", prompt=["A", "B"], seed=1, extra_body=extra).choices

    with concurrent.futures.ThreadPoolExecutor() as pool:
        parsed = pool.submit(parse)
        forms = [{"guided_regex": r"\d{3}é"}, {"guided_choice": ["on", "off"]}, {"guided_json": '{"const": [7]}'}, {}]
        answers = list(pool.map(lambda form: complete(**form), forms))
    assert isinstance(parsed.result().choices[0].message.parsed, Order)
    for pattern, choices in zip([r"\d{3}é", "on|off", r"\[7\]"], answers):
        assert all(re.fullmatch(pattern, choice.text) for choice in choices)
    assert answers[-1] == complete()


def test_json_object(client):
    closing = {"logit_bias": {18: 9, 109: 20}}  # a quote and a brace, without which this model would not end
    assert isinstance(json.loads(ask(client, response_format={"type": "json_object"}, **closing)[0].content), dict)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "order"}}], ids=str)
def test_a_forced_call_after_thinking(client, choice):
    request = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "response_format": FORMAT}
    (answer,) = ask(client, {"type": "enabled", "budget_tokens": 5}, **request)
    ((name, arguments),) = answer.calls
    jsonschema.validate(arguments, SCHEMA)
    assert (name, answer.content, bool(answer.reasoning)) == ("order", "", True)


@pytest.mark.parametrize("calls", [True, False])
def test_with_tools_and_a_schema_the_model_chooses(client, calls):
    bias = {44: 50 if calls else -50}  # "<"
    (answer,) = ask(client, tools=TOOLS, parallel_tool_calls=False, response_format=FORMAT, logit_bias=bias)
    assert (bool(answer.calls), bool(answer.content)) == (calls, not calls)
    jsonschema.validate(answer.calls[0][1] if calls else json.loads(answer.content), SCHEMA)


def test_a_budget_ends_the_thinking_of_a_free_answer(client):
    body = {"chat_template": TEMPLATE, "thinking": {"type": "enabled", "budget_tokens": 7}}
    answer = client.chat.completions.create(**CHAT, max_tokens=30, extra_body=body)
    assert answer.usage.completion_tokens_details.reasoning_tokens == 8  # with the newline before the tag
    assert answer.choices[0].message.content


def test_a_special_stop_token_may_end_an_answer_that_fits(client):
    extra = {"guided_regex": r"\d{3}", "stop_token_ids": [1]}
    (choice,) = client.completions.create(model="tiny", prompt="A", logit_bias={1: 100}, extra_body=extra).choices
    assert re.fullmatch(r"\d{3}", choice.text)
    assert choice.stop_reason == 1
