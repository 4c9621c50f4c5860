import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import expressions
from ansible_collections.fleetops.vllm.plugins.plugin_utils._judge import verification
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import checks

from tests.support.pack_files import refusal

GOOD = {"name": "x", "request": {"path": "/"}, "expect": ["status == `200`"]}
SHIPPED = {check["name"]: check for check in checks.catalogue()["checks"]}


def answer(text="", status=200, **body):
    return {"status": status, "text": text, "body": body, "events": [], "done": False}


def chat(text, **message):
    return answer(text, choices=[{"message": message}])


def weather(arguments):
    return chat("", tool_calls=[{"function": {"name": "get_weather", "arguments": arguments}}])


def cached(details):
    return {"first": answer(), "second": answer(usage={"prompt_tokens_details": details})}


def test_the_shipped_checks_are_valid():
    written = [check for check in SHIPPED.values() if "feature" not in check]
    assert [problem for check in written for problem in checks.validate(check, check["name"])] == []


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("chat", answer("Paris."), answer("Rome.")),
        ("two_choices", answer(choices=[{"text": "a"}, {"text": "b"}]), answer(choices=[{"text": "a"}, {"text": ""}])),
        ("long_prompt", *(answer("capital", usage={"prompt_tokens": count}) for count in (1610, 512))),
        ("cached_prefix", cached({"cached_tokens": 16}), cached(None)),
        ("tool_call", weather('{"city": "Paris"}'), weather('{"city": ')),
        ("reasoning", chat("42", reasoning_content="17+25"), chat("<think>17+25</think>42")),
        ("image", answer("It is Red."), answer("A coloured square.")),
        ("malformed", *({"a": answer(status=404), "b": answer(status=status)} for status in (400, 500))),
    ],
)
def test_an_optional_check_tells_right_from_wrong(name, right, wrong):
    assert list(verification.failures(SHIPPED[name], right)) == []
    assert [problem.split(":")[0] for problem in verification.failures(SHIPPED[name], wrong)] == [
        f"Check {name} failed"
    ]


def test_an_expectation_must_be_true_and_not_merely_truthy():
    assert "status is 500" in next(verification.failures({**GOOD, "expect": ["status"]}, answer(status=500)))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"expects": []}, "Did you mean expect?"),
        ({"expect": []}, "could never fail"),
        ({"expect": ["status == 200"]}, "backticks"),
        ({"expect": ["upper(text) == 'A'"]}, "upper(), which does not exist"),
        ({"request": {"path": "v1"}}, "must start with /"),
        ({"inspect": "processes"}, "exactly one of"),
    ],
)
def test_a_bad_check_is_refused(changes, expected):
    assert expected in refusal(checks.resolve, [{**GOOD, **changes}])


def test_names_resolve_once_each_and_a_typo_gets_a_hint():
    names = [check["name"] for check in checks.resolve(["default", "models", "image"])]
    assert names == [*checks.catalogue()["default"], "image"]
    assert "Did you mean tool_call?" in refusal(checks.resolve, ["toolcall"])


@pytest.mark.parametrize(
    "text", ["", " \n", "!!!!", "aaaaaaaa", " the the the the the the", "a\ufffd\ufffdb\ufffdcd", "., ;a-- ,."]
)
def test_garbage(text):
    assert expressions.is_garbage(text)


@pytest.mark.parametrize(
    "loop", ["!" * 29, " !" * 29, " the" * 9, "的" * 24, " and then it was over," * 6, "-" * 40, "\n0" * 25]
)
@pytest.mark.parametrize("shape", [" it regulates temperature{}", " it keeps{} and carries food to each of the cells"])
def test_a_loop_is_garbage_wherever_it_starts(shape, loop):
    assert expressions.is_garbage(shape.format(loop))


@pytest.mark.parametrize("rule", ["|" + "-" * 60 + "|:" + "-" * 50 + ":|", "+" + "=" * 80 + "+", "─" * 70])
def test_a_table_with_wide_rules_is_no_garbage(rule):
    assert not expressions.is_garbage(f"| Use {' ' * 50}| Share |\n{rule}\n| Cooling | 1 |\n| Food | 2 |\n{rule}")
    assert expressions.is_garbage(rule)


@pytest.mark.parametrize(
    "text", ["Paris.", " it regulates the body's temperature.\n\n1. It helps", "水是生命之源。它参与代谢。"]
)
def test_not_garbage(text):
    assert not expressions.is_garbage(text)
