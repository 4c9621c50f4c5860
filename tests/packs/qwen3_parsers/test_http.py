"""The parsers as the `openai` client sees them."""

import json
import random
from typing import NamedTuple

import openai
import pytest

from tests.packs.qwen3_parsers.outputs import TOOLS, call, chunks_of, mangled, well_formed
from tests.packs.qwen3_parsers.scripted import last_prompt, script, start_server
from tests.support.vllm_process import untouched_process

pytestmark = pytest.mark.slow

REASONING = ("--reasoning-parser", "qwen3")
CODER = ("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder")
QUESTION = {"role": "user", "content": "Is <think> a tag? <think>"}
ONE = call(count=1)
CALLED = [("write", {"count": 1})]


class Answer(NamedTuple):
    reasoning: str
    content: str
    calls: list
    finish_reason: str


class Server:
    def __init__(self, process, *flags):
        self.process = process
        url = process.run(start_server, *flags)
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60)

    def create(self, messages=(QUESTION,), thinking=None, extra=None, **request):
        body = {"chat_template_kwargs": {"enable_thinking": thinking}, **(extra or {})}
        return self.client.chat.completions.create(model="qwen", messages=messages, extra_body=body, **request)

    def ask_many(self, choices, finish_reason="stop", **request):
        """Asks plainly and with streaming, and requires the same answers."""
        self.process.run(script, choices, finish_reason)
        plain = [plain_answer(choice) for choice in self.create(n=len(choices), **request).choices]
        events = [event.choices[0] for event in self.create(n=len(choices), stream=True, **request)]
        streamed = [streamed_answer([event for event in events if event.index == n]) for n in range(len(choices))]
        assert streamed == plain, choices
        return plain

    def ask(self, text, finish_reason="stop", **request):
        return self.ask_many([list(text) if isinstance(text, str) else text], finish_reason, **request)[0]


def plain_answer(choice):
    message = choice.message
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls]
    return Answer(message.reasoning_content or "", message.content or "", calls, choice.finish_reason)


def streamed_answer(events):
    assert not any(event.finish_reason for event in events[:-1])
    calls = {}
    for part in (part for event in events for part in event.delta.tool_calls or []):
        name, arguments = calls.get(part.index, (part.function.name, ""))
        calls[part.index] = name, arguments + (part.function.arguments or "")
    assert list(calls) == list(range(len(calls)))
    return Answer(
        "".join(getattr(event.delta, "reasoning_content", "") for event in events),
        "".join(event.delta.content or "" for event in events),
        [(name, json.loads(arguments)) for name, arguments in calls.values()],
        events[-1].finish_reason,
    )


@pytest.fixture(scope="module")
def server(patched):
    return Server(patched, *REASONING, *CODER)


def test_untouched_vllm_has_none_of_it():
    untouched = untouched_process()
    with pytest.raises(SystemExit):
        Server(untouched, *REASONING)
    with pytest.raises(TypeError, match="'qwen3_coder' which has not been registered"):
        Server(untouched, *CODER)
    with pytest.raises(openai.BadRequestError, match=r"extra_forbidden.*reasoning_content"):
        Server(untouched).create([QUESTION, {"role": "assistant", "content": "A", "reasoning_content": "B"}])


def test_an_unknown_reasoning_parser_is_refused(patched):
    with pytest.raises(SystemExit):
        Server(patched, "--reasoning-parser", "deepseek_r1")


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning"),
    [
        (None, "<think>\nHm.\n</think>\n\nYes.", "Hm."),
        (True, "Hm.\n</think>\n\nYes.", "Hm."),
        (False, "Yes.", ""),
        (None, "Yes.", ""),
    ],
)
def test_reasoning(server, thinking, text, reasoning):
    assert server.ask(text, thinking=thinking) == (reasoning, "Yes.", [], "stop")


def test_reasoning_that_is_cut_off(server):
    assert server.ask("Hm, </th", "length", thinking=True) == ("Hm, </th", "", [], "length")


def test_reasoning_then_text_then_calls(server):
    arguments = {"path": "a\n  b\n", "count": 2, "tags": ["é", 1]}
    answer = server.ask(f"Hm.\n</think>\n\nSure.\n\n{call(**arguments)}\n{ONE}", thinking=True, tools=TOOLS)
    assert answer == ("Hm.", "Sure.", [("write", arguments), *CALLED], "tool_calls")


def test_a_call_that_is_cut_off(server):
    begun = ONE[:-30]
    assert server.ask(begun, "length", tools=TOOLS) == ("", begun, [], "length")
    assert server.ask(f"{ONE}\n{begun}", "length", tools=TOOLS) == ("", begun, CALLED, "length")


def test_without_tools_a_call_is_text(server):
    assert server.ask(ONE) == ("", ONE, [], "stop")


@pytest.mark.parametrize(
    "guide", [{"response_format": {"type": "json_object"}}, {"extra": {"guided_regex": ".*"}}], ids=["json", "regex"]
)
def test_guided_output_follows_the_reasoning_unless_there_is_no_room(server, patched, guide):
    assert server.ask("Hm.</think>{}", thinking=True, **guide) == ("Hm.", "{}", [], "stop")
    assert server.ask("{}", max_tokens=31, **guide) == ("", "{}", [], "stop")
    assert patched.run(last_prompt).endswith("</think>\n\n")
    with pytest.raises(openai.BadRequestError, match="Switch it off, or raise max_tokens"):
        server.ask("{}", thinking=True, max_tokens=31, **guide)


@pytest.mark.parametrize("flags", [REASONING, REASONING + CODER], ids=["alone", "with qwen3_coder"])
def test_a_named_tool_gets_its_arguments_whole_or_not_at_all(patched, flags):
    server = Server(patched, *flags)
    request = {"thinking": True, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "write"}}}
    assert server.ask_many([list('Hm.</think>{"count": 1}')] * 2, **request) == [("Hm.", "", CALLED, "stop")] * 2
    assert server.ask('Hm.</think>{"count": 1', "length", **request) == ("Hm.", '{"count": 1', [], "length")


def test_parallel_tool_calls(server):
    assert server.ask(ONE + call(count=2), tools=TOOLS, parallel_tool_calls=False) == ("", "", CALLED, "tool_calls")
    assert server.ask(ONE + ONE, tools=TOOLS, parallel_tool_calls=True).calls == CALLED * 2


@pytest.mark.parametrize(
    ("thinking", "chunks", "count"),
    [
        (True, [" one", " two", "</think>", "Yes"], 2),
        (None, ["<think>", " one", " two", " three", "</think>", "Yes"], 3),
        (True, [" one", " two"], 2),
        (True, [" one", ONE], 1),
        (False, ["Yes", "</think>"], 0),
    ],
)
def test_usage_counts_the_reasoning_tokens_of_all_choices(server, patched, thinking, chunks, count):
    patched.run(script, [chunks] * 2, "stop")
    request = {"thinking": thinking, "tools": TOOLS, "n": 2}
    *_, last = server.create(**request, stream=True, stream_options={"include_usage": True})
    for usage in (server.create(**request).usage, last.usage):
        assert usage.completion_tokens_details.reasoning_tokens == 2 * count


def test_continuing_a_message_inside_its_reasoning(server):
    begun = {"role": "assistant", "content": "<think>\nFirst" + " this" * 20}
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    answer = server.ask(" and that.</think>Yes.", messages=[QUESTION, begun], extra=extra)
    assert answer.reasoning == " and that."
    assert answer.content == begun["content"] + "Yes."  # vLLM repeats the message that it continues


def test_the_clients_own_stream_helper_and_the_next_turn(server, patched):
    patched.run(script, [list(f"<think>Hm.</think>{ONE}{ONE}")], "stop")
    with server.client.chat.completions.stream(model="qwen", messages=[QUESTION], tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0].message
    message = server.create(tools=TOOLS).choices[0].message
    assert message.content is None
    assert streamed.reasoning_content == "Hm."
    assert len({each.id for each in streamed.tool_calls + message.tool_calls if each.type == "function"}) == 4
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
    for earlier in (message, streamed):
        server.create([QUESTION, earlier, result], tools=TOOLS)
        assert '<think>Hm.</think>write{"count": 1}write{"count": 1}<|im_end|>' in patched.run(last_prompt)


def test_each_flag_does_only_its_own_job(patched):
    text = f"<think>Hm.</think>{ONE}"
    assert Server(patched).ask(text) == ("", text, [], "stop")
    assert Server(patched, *REASONING).ask(text) == ("Hm.", ONE, [], "stop")
    assert Server(patched, *CODER).ask(text, tools=TOOLS) == ("", "<think>Hm.</think>", CALLED, "tool_calls")


def test_reasoning_before_a_hermes_call(patched):
    server = Server(patched, *REASONING, "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    thinking = ["<think>", "Use ", "<tool_call>", ".", "</think>", "\n\n"]
    body = ["\n", '{"name": "write"', ', "arguments": ', '{"path": "', "a", "b", '"}}', "\n"]
    answer = server.ask([*thinking, "<tool_call>", *body, "</tool_call>", ""], tools=TOOLS)
    assert answer == ("Use <tool_call>.", "", [("write", {"path": "ab"})], "tool_calls")


@pytest.mark.parametrize("seed", range(20))
def test_any_chunking_of_interleaved_choices_gives_the_plain_answer(server, seed):
    rng = random.Random(seed)
    opened = rng.random() < 0.5
    text, meaning = well_formed(rng, opened)
    choices = [chunks_of(rng, each) for each in (text, mangled(rng, opened), mangled(rng, opened))]
    answers = server.ask_many(choices, rng.choice(["stop", "length"]), thinking=opened or None, tools=TOOLS)
    assert answers[0][:3] == meaning
