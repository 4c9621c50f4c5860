"""What qwen3_5's checks make of a server's answers, and of the records that its processes publish."""

import jmespath
import pytest
import yaml

from tools.layout import CHECKOUT

DELTA_RULE = ["delta_rule_prefill", "delta_rule_decode"]


@pytest.mark.parametrize(
    ("experts", "called", "passes"),
    [
        (True, [*DELTA_RULE, "routed_experts"], True),
        (False, DELTA_RULE, True),
        (True, DELTA_RULE, False),
        (False, DELTA_RULE[:1], False),
        (False, DELTA_RULE[1:], False),
    ],
)
def test_each_rank_must_have_called_the_kernels_of_its_layers(experts, called, passes):
    checks = yaml.safe_load((CHECKOUT / "files" / "packs" / "qwen3_5" / "pack.yml").read_text())["checks"]
    (check,) = (check for check in checks if "inspect" in check)
    rank = {"hot_path": {"called": called}, "qwen3_5": {"experts": experts, "delta_rule": True}}
    answer = {"processes": [{"records": {"hot_path": {"called": []}}}, {"records": rank}]}
    assert all(jmespath.search(expression, answer) is True for expression in check["expect"]) == passes


@pytest.mark.parametrize(
    ("status", "body", "passes"),
    [
        (200, {"choices": [{"logprobs": {"content": [{"logprob": -1.5}, {"logprob": -0.1}]}}]}, True),
        (200, {"choices": [{"logprobs": {"content": [{"logprob": -1.5}, {"logprob": -9999.0}]}}]}, False),
        (400, {"message": "... but this server runs the text model only."}, True),
        (400, {"message": "This server cannot take images: its tokenizer lacks the special tokens"}, False),
        (500, None, False),
    ],
)
def test_a_picture_must_be_answered_unless_the_server_is_for_text(status, body, passes):
    checks = yaml.safe_load((CHECKOUT / "files" / "packs" / "qwen3_5" / "pack.yml").read_text())["checks"]
    (expression,) = next(check["expect"] for check in checks if check["name"] == "qwen3_5_image")
    assert jmespath.search(expression, {"status": status, "body": body}) is passes
