"""The parsers without vLLM."""

import json
import random

import pytest

from files.packs.qwen3_parsers.qwen3_parsers.calls import CallExtractor
from files.packs.qwen3_parsers.qwen3_parsers.reasoning import ReasoningSplitter
from tests.packs.qwen3_parsers.outputs import SCHEMA, call, chunks_of, mangled, well_formed

ONE = call(count=1)
BARE = ONE.replace("<tool_call>\n", "")
CALLED = [("write", {"count": 1})]


def parse(chunks, opened=False, cut_off=False, expect_calls=True):
    splitter, extractor = ReasoningSplitter(opened, expect_calls), CallExtractor({"write": SCHEMA})
    reasoning, content, calls = "", "", []
    for number, chunk in enumerate(chunks, 1):
        thought, answer = splitter.feed(chunk, number == len(chunks), cut_off)
        said, called = extractor.feed(answer, number == len(chunks))
        reasoning, content, calls = reasoning + thought, content + said, calls + called
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def parse_every_way(text, **options):
    whole = parse([text], **options)
    assert parse([*text, ""], **options) == whole
    for at in range(len(text)):
        assert parse([text[:at], text[at:]], **options) == whole
    return whole


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "content"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\nYes.", False, "Hm.\n\nSo.", "Yes."),
        ("Hm.\n</think>\n\n    indented\n", True, "Hm.", "    indented\n"),
        ("\n<think>\nHm.</think>Yes.", True, "Hm.", "Yes."),
        ("<think>\n\n</think>\n\nYes.", False, "", "Yes."),
        ("</think>Yes.", True, "", "Yes."),
        (" \nYes. ", False, "", " \nYes. "),
        ("Use <think> and </think>.", False, "", "Use <think> and </think>."),
        ("A <think> B</think>C</think>", True, "A <think> B", "C</think>"),
        ("Hm, cut off at </thi", True, "Hm, cut off at </thi", ""),
        ("<thi", False, "", "<thi"),
        ("\n", False, "", "\n"),
        ("", True, "", ""),
    ],
)
def test_reasoning(text, opened, reasoning, content):
    assert parse_every_way(text, opened=opened) == (reasoning, content, [])


def test_a_call_inside_reasoning_counts_only_if_it_ends_the_output():
    assert parse_every_way(f"Use <tool_call>.\n{ONE}", opened=True) == ("Use <tool_call>.", "", CALLED)
    assert parse_every_way(f"Try {ONE}</think>No.", opened=True) == (f"Try {ONE}", "No.", [])
    assert parse_every_way(f"Try {ONE} or not", opened=True) == (f"Try {ONE} or not", "", [])
    assert parse_every_way(f"Try {ONE}", opened=True, cut_off=True) == (f"Try {ONE}", "", [])
    assert parse_every_way(f"Try {ONE}", opened=True, expect_calls=False) == (f"Try {ONE}", "", [])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Sure.\n\n{ONE}\n", "Sure.", CALLED),
        (f"{ONE}\n{ONE}", "", CALLED * 2),
        (f"A {ONE} B {ONE}\n\nC\n", "A\nB\nC\n", CALLED * 2),
        (f"I use <tool_call> tags. <tool_call>\n{ONE}", "I use <tool_call> tags. <tool_call>", CALLED),
        (BARE, "", CALLED),
        (f"Sure.\n{BARE}\n{BARE}\n{ONE}\nDone.", "Sure.\nDone.", CALLED * 3),
        ("<function=write></function></tool_call>", "", [("write", {})]),
        (f"Use <function=write> so: {ONE}", "Use <function=write> so:", CALLED),
        (f"<function=write></function>{ONE}", "<function=write></function>", CALLED),
        (f"<function={BARE}", "<function=", CALLED),
        (call("now"), "", [("now", {})]),
        (call("unknown", count=1), "", [("unknown", {"count": "1"})]),
        ("<tool_call><function=write><parameter=count>1</parameter></function></tool_call>", "", CALLED),
        (ONE.replace("</parameter>\n", ""), "", CALLED),
        (ONE.replace("</function>\n", ""), "", CALLED),
        (ONE.replace("</tool_call>", "") + ONE, "", CALLED * 2),
        (f"{ONE}\n{ONE}".replace("</tool_call>\n<tool_call>", ""), "", CALLED * 2),
        (call(path="a", count=1).replace("</parameter>\n", "", 1), "", [("write", {"path": "a", "count": 1})]),
    ],
)
def test_calls(text, content, calls):
    assert parse_every_way(text) == ("", content, calls)


@pytest.mark.parametrize(
    "value",
    ["", "\n", "  def f():\n\n\treturn 1\n", "007", '{"a": 1}', "null", "a</parameter>b", "</tool_call>", "<think>é"],
)
def test_a_string_arrives_as_written(value):
    assert parse_every_way(call(path=value)) == ("", "", [("write", {"path": value})])


@pytest.mark.parametrize("line", ["<parameter=count>", "<parameter=path>", "<parameter=other>", "<parameter="])
def test_a_line_in_a_value_neither_cuts_it_nor_replaces_an_argument(line):
    arguments = {"count": 1, "path": f"Format:\n{line}\n2"}
    assert parse_every_way(call(**arguments)) == ("", "", [("write", arguments)])


def test_a_call_with_two_values_for_a_parameter_is_text():
    text = call(path="a\n<parameter=count>\n2", count=1)
    assert parse_every_way(text) == ("", text, [])


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "write"}\n</tool_call>',
        "<tool_call><function=></function></tool_call>",
        "<tool_call><function= ></function></tool_call>",
        "A <tool_call><function=write>stray</function></tool_call> B",
        "<function=write></function>",
        BARE.replace("write", "unknown"),
        BARE.replace("write", "wri"),
        BARE.replace("</function>", ""),
        BARE.replace("</function>", "</function><function=unknown></function>"),
        BARE[:-1],
    ],
)
def test_what_is_no_call_stays_text(text):
    assert parse_every_way(text) == ("", text, [])


def test_a_call_that_is_cut_off_is_never_released():
    second = call(path="/tmp/build", count=2)
    complete = second.index("</function>") + len("</function>")
    for at in range(1, len(second)):
        _, content, calls = parse([*ONE, "\n", *second[:at]], cut_off=True)
        if at < complete:
            assert (content, calls) == (second[:at], CALLED)
        else:
            assert (content, calls) == ("", [*CALLED, ("write", {"path": "/tmp/build", "count": 2})])


def test_text_and_calls_are_released_without_waiting_for_the_end():
    splitter, extractor = ReasoningSplitter(opened=True), CallExtractor({})
    assert [splitter.feed(text) for text in ("Hm <", "b", "</think>\nA<")] == [("Hm ", ""), ("<b", ""), ("", "A<")]
    assert extractor.feed("See <tool_call> tags") == ("See <tool_call> tags", [])
    assert CallExtractor({"write": SCHEMA}).feed("See <function=write> or") == ("See <function=write> or", [])
    assert extractor.feed(call("now")) == ("", [("now", "{}")])


@pytest.mark.parametrize("seed", range(4))
def test_any_chunking_gives_the_same_result(seed):
    rng = random.Random(seed)
    for _ in range(250):
        opened, cut_off = rng.random() < 0.5, rng.random() < 0.5
        text, meaning = well_formed(rng, opened)
        assert parse(chunks_of(rng, text), opened) == meaning, text
        text = mangled(rng, opened)
        assert parse(chunks_of(rng, text), opened, cut_off) == parse([text], opened, cut_off), text
