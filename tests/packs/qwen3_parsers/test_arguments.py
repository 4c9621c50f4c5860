import pytest

from files.packs.qwen3_parsers.qwen3_parsers.arguments import typed

DEFINITIONS = {"a/b": {"type": "object"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, " -3 ", -3),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "1e-2", 0.01),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '[1,\n "a"]', [1, "a"]),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        ({"type": "array"}, "[{'name': 'tea', 'hot': True}]", [{"name": "tea", "hot": True}]),
        ({"type": "array"}, """('True (1,)', "it's", '\\'\\xe9\\n', -1.5,)""", ["True (1,)", "it's", "'é\n", -1.5]),
        ({"type": ["object", "null"]}, "{'a': (None, false), 'b': {},\n}", {"a": [None, False], "b": {}}),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["integer", "null"]}, "None", None),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "5", 5),
        ({"oneOf": [{"const": True}]}, "true", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "{}", {}),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({}, "[1]", [1]),
        ({"type": "int"}, "3", 3),
        ({"type": "INTEGER"}, "3", 3),
        ({"type": "float"}, "3.5", 3.5),
        ({"type": "dict"}, "{'a': 1}", {"a": 1}),
        ({"type": "List[int]"}, "[1]", [1]),
        ({"type": [{}], "enum": [], "anyOf": 3, "$ref": "other.json"}, "1", 1),
    ],
)
def test_typed_by_the_schema(schema, text, value):
    found = typed(text, "key", {"properties": {"key": schema}, "$defs": DEFINITIONS})
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "string"}, "true"),
        ({"type": "str"}, "1"),
        ({"type": ["string", "null"]}, "12"),
        ({"type": ["string", "null"]}, "none"),
        ({"type": ["string", "null"]}, '"quoted"'),
        ({"enum": ["1", "2"]}, "2"),
        ({"type": "integer"}, "3.5"),
        ({"type": "integer"}, "true"),
        ({"type": "integer"}, ""),
        ({"type": "boolean"}, "1"),
        ({"type": "number"}, "NaN"),
        ({"type": "number"}, "1e999"),
        ({"type": "object"}, "[]"),
        ({"type": "array"}, '["\\ud800"]'),
        pytest.param({"type": "array"}, "[" * 100_000, id="deep"),
        ({}, "word"),
        ({}, "(1)"),
        ({"type": "string"}, "['a']"),
        ({"type": "object"}, "['a']"),
        ({"type": "object"}, "{1: 'a'}"),
        ({"type": "array"}, "{'a', 'b'}"),
        ({"type": "array"}, "[b'a']"),
        ({"type": "array"}, "['a]"),
        ({"type": "array"}, "['\\ud800']"),
        ({"type": "array"}, "[print('a')]"),
        pytest.param({"type": "array"}, "[" + "1+" * 100_000 + "'a']", id="long sum"),
    ],
)
def test_left_as_text(schema, text):
    assert typed(text, "key", {"properties": {"key": schema}}) == text


@pytest.mark.parametrize("tool_schema", [None, {}, {"properties": ["key"]}, {"properties": {"other": {}}}])
def test_an_undeclared_parameter_is_a_string(tool_schema):
    assert typed("1", "key", tool_schema) == "1"


def test_further_parameters_have_the_type_of_additional_properties():
    schema = {"properties": {"name": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    assert [typed("1", key, schema) for key in ("name", "key")] == ["1", 1]
