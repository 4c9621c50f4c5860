"""What qwen3_5's check makes of the records that a server's processes publish."""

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
