"""Guided decoding without vLLM. Any choice of allowed tokens must fit, and a good answer must be allowed."""

import json
import pickle
import random
import re

import jsonschema
import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from files.packs.qwen3_parsers.qwen3_parsers.calls import CallExtractor
from files.packs.qwen3_parsers.qwen3_parsers.guides.automaton import Automaton
from files.packs.qwen3_parsers.qwen3_parsers.guides.forms import Form, Tool
from files.packs.qwen3_parsers.qwen3_parsers.guides.guide import Guide, Thinking
from files.packs.qwen3_parsers.qwen3_parsers.guides.vocabulary import vocabulary_of
from files.packs.qwen3_parsers.qwen3_parsers.reasoning import ReasoningSplitter
from tests.packs.qwen3_parsers.outputs import SCHEMA, TAGS, call
from tools.layout import MODEL

WORDS = ['"', '",', '"}', '":', "]", "}", "]}", "null", "10", "é", "\\n", '\\"', "\n</parameter>\n", "<parameter="]
WORDS += [tag.removesuffix("write>") for tag in TAGS]
END = 0


def piece_tokenizer(decoder):
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS, "a", "▁b"]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


VOCABULARY = vocabulary_of(piece_tokenizer(decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])))
SIZE = len(VOCABULARY.ids) + 3  # a model has more logits than its tokenizer has tokens


def started(form, thinking=None):
    guide = Guide(form, thinking)
    guide.start(VOCABULARY, {END})
    return guide


def babble(guide, seed, errors="strict"):
    """The text of a model that knows nothing, and likes whole words."""
    rng, output = random.Random(seed), []
    while len(output) < 3000:
        allowed = guide(output, torch.zeros(SIZE)).isfinite().nonzero().flatten().tolist()
        token = rng.choices(allowed, [20 if token > 256 or token == END else 1 for token in allowed])[0]
        if token == END:
            return b"".join(map(VOCABULARY.spell, output)).decode(errors=errors)
        output.append(token)
    raise AssertionError("It never ends")


def allows(form, text):
    automaton = Automaton()
    return automaton.accepts(automaton.after(automaton.start(form.grammar()), text.encode()))


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = record(["n"], n=INTEGER, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})
PET = {"oneOf": [record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"}, name=STRING)]}
FITTING = [
    (STRING, ["", 'é😀"\\\n\x01/']),
    ({"type": "string", "minLength": 3, "maxLength": 4}, ["a😀é", 'ab\n"']),
    ({"type": "string", "pattern": "^[a-z]+@x$", "maxLength": 5}, ["abc@x"]),
    ({"type": "string", "pattern": "^(ab)*$", "minLength": 3, "maxLength": 5}, ["abab"]),
    ({"type": "string", "pattern": "é|^1", "maxLength": 4}, ["xéx", "1x"]),
    ({"type": "string", "pattern": r"^[^\W_]\S\W\s.$"}, ["aé- é"]),
    ({"type": "string", "format": "date"}, ["2024-02-29", "1999-12-31"]),
    ({"type": "string", "format": "ipv4"}, ["10.0.255.1"]),
    ({"type": "string", "format": "ipv6"}, ["::1", "2001:db8::8a2e:370"]),
    ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"]),
    ({"type": "number"}, [0, -1.5, 1e-07]),
    ({"type": "integer", "minimum": 95, "maximum": 1203}, [95, 100, 999, 1203]),
    ({"type": "integer", "exclusiveMinimum": -21, "exclusiveMaximum": 7.5, "multipleOf": 7}, [-14, 0, 7]),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.001, 0.999]),
    ({"type": "number", "minimum": -0.25, "maximum": -0.2}, [-0.25, -0.2, -0.21]),
    ({"type": "number", "minimum": 1000, "multipleOf": 0.5, "maximum": 1e6}, [1000, 1000.5]),
    ({"enum": ["a", "ab", 1, None, [1], {"a": True}]}, ["a", "ab", 1, None, [1], {"a": True}]),
    ({"type": "string", "enum": ["a", "abc", 1], "minLength": 2}, ["abc"]),
    ({"type": ["integer", "null"], "minimum": 3, "maximum": 4}, [3, None]),
    ({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}, [[True, False], [True] * 3]),
    ({"type": "array", "prefixItems": [STRING, INTEGER], "items": False}, [[], ["a"], ["a", 1]]),
    (record(["b"], a=STRING, b=INTEGER, c=False, d={"type": "null"}), [{"b": 1}, {"a": "", "b": 1, "d": None}]),
    ({**record([], a=INTEGER), "additionalProperties": {"type": "null"}, "minProperties": 1}, [{"ab": None}, {"a": 1}]),
    ({"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": INTEGER}, [{}, {"y": 1}]),
    ({"type": "object"}, [{}, {"a": [1, {"b": None}], "": "c"}]),
    ({}, [1, "a", [[]]]),
    (TREE, [{"n": 1, "children": [{"n": 2, "children": []}, {"n": 3}]}]),
    (PET, [{"kind": "cat", "lives": 9}, {"kind": "dog", "name": "Rex"}]),
    ({"$defs": {"a/b": {"maximum": 5}}, "$ref": "#/$defs/a~1b", "allOf": [INTEGER, {"minimum": 4}]}, [4, 5]),
    ({"allOf": [record(a=INTEGER), record(a={"enum": [1, "x"]}, b=STRING)]}, [{"a": 1, "b": ""}]),
    ({**record([], a=STRING, b=INTEGER), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": ""}, {"b": 1}]),
    (record(pattern=STRING, type=INTEGER, **{"not": STRING}), [{"pattern": "(", "type": 1, "not": ""}]),
]


@pytest.mark.parametrize(("schema", "examples"), FITTING, ids=lambda value: json.dumps(value)[:60])
def test_a_schema_allows_what_fits_and_nothing_else(schema, examples):
    form = Form(schema)
    for example in examples:
        assert allows(form, json.dumps(example, ensure_ascii=False))
        assert allows(form, json.dumps(example, ensure_ascii=False, indent=2)) or "enum" in schema
    guide = started(form)
    for seed in range(8):
        jsonschema.validate(json.loads(babble(guide, seed)), schema, format_checker=jsonschema.FormatChecker())


def test_escapes_count_as_the_characters_that_they_stand_for():
    form = Form({"type": "string", "maxLength": 2})
    assert allows(form, json.dumps("é😀"))
    assert not allows(form, json.dumps("é😀a"))
    assert not allows(form, r'"\ud83d"')


def test_exactly_the_integers_in_bounds():
    form = Form({"type": "integer", "minimum": -103, "exclusiveMaximum": 120, "multipleOf": 3})
    automaton = Automaton()
    start = automaton.start(form.grammar())
    allowed = [n for n in range(-1100, 1100) if automaton.accepts(automaton.after(start, b"%d" % n))]
    assert allowed == list(range(-102, 120, 3))


def nested(depth):
    return STRING if depth == 0 else {"type": "array", "items": nested(depth - 1)}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (record(a={"not": STRING}), "keyword 'not'"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "object", "maxProperties": 1}, "maxProperties"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "two branches"),
        ({"oneOf": [record(a=STRING), record([], b=STRING)]}, "two branches"),
        ({"type": "str"}, "'type' cannot be 'str'"),
        ({"required": True}, "'required' cannot be True"),
        ({"pattern": "("}, "unterminated subpattern"),
        ({"pattern": "^(?!a)"}, "look-arounds"),
        ({"pattern": "(?i)a"}, "flags"),
        ({"pattern": "a{99999999}"}, "too large"),
        ({"pattern": "a.{40}$"}, "too large"),
        ({"$ref": "other.json"}, "no path in this schema"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no answer fits"),
        (record(a={"type": "string", "pattern": "^abc$", "maxLength": 2}), "no answer fits"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "alternatives"),
        (nested(400), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(schema, reason):
    with pytest.raises(ValueError, match=f"^The JSON schema cannot be enforced: .*{reason}"):
        Guide(Form(schema))


@pytest.mark.parametrize(
    "pattern", [r"\d{3}-[A-F]+", r"(yes|no|)\.", r"[^a]{2}é?", r"(a*)*b", r"^😀|[\u4e00-\u9fff]{2}$"]
)
def test_a_pattern(pattern):
    guide = started(Form(pattern=pattern))
    assert all(re.fullmatch(pattern, babble(guide, seed)) for seed in range(8))


def test_choices():
    guide = started(Form(choices=["a", "ab", "é."]))
    assert {babble(guide, seed) for seed in range(300)} == {"a", "ab", "é."}


PARAMETERS = record(
    ["path", "either", "pet"],
    path={"type": "string", "minLength": 1, "maxLength": 30},
    either={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 500}]},
    pet=PET,
    mode={"enum": ["1", 2]},
    anything={"maximum": 0},
)


@pytest.mark.parametrize("must_call", [True, False])
def test_the_parser_reads_a_guided_call_as_one_that_fits(must_call):
    schemas = {"write": PARAMETERS, "ping": None}
    guide = started(Form(tools=[Tool(*each, strict=True) for each in schemas.items()], must_call=must_call))
    called = set()
    for seed in range(30):
        content, calls = CallExtractor(schemas).feed(babble(guide, seed), last=True)
        assert "<tool_call>" not in content
        assert not must_call or (calls and not content)
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[name] or {"const": {}})
            called.add(name)
    assert called == set(schemas)


def test_calls_beside_other_answers():
    tools = [Tool("write", SCHEMA, strict=True)]
    one = call(path="a < b\n", count=2, tags=["é"])
    assert allows(Form(tools=tools), f"Sure.\n\n{one}\n{one}")
    assert not allows(Form(tools=tools), call(count="two"))
    assert not allows(Form(tools=tools), call(count="two").replace("<tool_call>", ""))
    assert not allows(Form(tools=tools, must_call=True, several_calls=False), f"{one}\n{one}")
    assert [allows(Form(INTEGER, tools=tools), text) for text in (one, "3", "Three")] == [True, True, False]
    assert [allows(Form(tools=()), text) for text in (one, "a < b")] == [False, True]


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    parameters = record(tags={"type": "array", "uniqueItems": True, "required": True})
    assert allows(Form(tools=[Tool("write", parameters, strict=False)], must_call=True), call(tags=[1]))
    with pytest.raises(ValueError, match="The parameters of the tool 'write' cannot be enforced"):
        Guide(Form(tools=[Tool("write", parameters, strict=True)]))


@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize("most_tokens", [None, 3])
def test_the_form_holds_after_the_thinking(opened, most_tokens):
    guide = started(Form(PET), Thinking(opened, most_tokens))
    parts = [ReasoningSplitter(opened).feed(babble(guide, seed, "replace"), last=True) for seed in range(12)]
    assert any(reasoning for reasoning, _ in parts)
    for reasoning, answer in parts:
        jsonschema.validate(json.loads(answer), PET)
        assert most_tokens is None or len(reasoning) <= most_tokens * max(map(len, WORDS))


def test_a_copy_for_each_step_gives_the_same_answer():
    guide = started(Form(TREE), Thinking(True, 5))
    assert babble(lambda *step: pickle.loads(pickle.dumps(guide))(*step), 1, "replace") == babble(guide, 1, "replace")


def test_a_byte_level_vocabulary_spells_what_its_tokenizer_decodes():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    tokenizer.add_tokens([AddedToken("é <think>", special=False)])
    text = 'Tab\t"naïve" 😀 中文\n\n  é <think>'
    assert b"".join(map(vocabulary_of(tokenizer).spell, tokenizer.encode(f"{text}<|im_end|>"))).decode() == text


def test_another_kind_of_tokenizer_is_refused():
    with pytest.raises(ValueError, match="neither a byte-level nor a SentencePiece"):
        vocabulary_of(piece_tokenizer(decoders.WordPiece()))
