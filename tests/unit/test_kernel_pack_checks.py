"""What the checks of hot_path and paged_attention_v2 make of the records that a server's processes publish."""

from pathlib import Path

import jmespath
import pytest
import yaml

PACKS = Path(__file__).resolve().parents[2] / "files" / "packs"
BOUND = ["rms_norm", "reshape_and_cache", "paged_attention_v1", "paged_attention_v2"]


def failing(pack, *records, platform="nvidia", max_model_len=262144):
    checks = yaml.safe_load((PACKS / pack / "pack.yml").read_text())["checks"]
    server = {"platform": platform, "args": {"max-model-len": max_model_len}}
    answer = {"processes": [{"records": {pack: record}} for record in records]}
    return [
        check["name"].removeprefix(f"{pack}_")
        for check in checks
        if "inspect" in check
        and ("when" not in check or jmespath.search(check["when"], server))
        and any(jmespath.search(expression, answer) is not True for expression in check["expect"])
    ]


@pytest.mark.parametrize(
    ("ops", "called", "replaced", "expected"),
    [
        pytest.param(BOUND, ["rms_norm", "paged_attention_v1"], [], [], id="healthy"),
        pytest.param(BOUND, ["paged_attention_v2"], [], [], id="a model with norms of its own"),
        pytest.param(BOUND, ["rms_norm"], [], ["attention_called"], id="FlashAttention"),
        pytest.param(BOUND, ["paged_attention_v1"], ["rms_norm"], ["called"], id="rms_norm rebound"),
        pytest.param(["rms_norm"], [], [], ["called"], id="the only op is never called"),
        pytest.param(["rms_norm"], ["rms_norm"], [], [], id="attention left to vLLM"),
        pytest.param(["copy_blocks", "paged_attention_v2"], [], [], [], id="ops that a short request does not need"),
    ],
)
def test_hot_path(ops, called, replaced, expected):
    frontend = {"ops": ops, "called": [], "replaced": []}
    assert failing("hot_path", frontend, {"ops": ops, "called": called, "replaced": replaced}) == expected


@pytest.mark.parametrize(
    ("reached", "server", "expected"),
    [
        (32801, {}, []),
        (8301, {}, ["longer_context_called"]),
        (8301, {"max_model_len": 32768}, []),
        (3, {"max_model_len": 32768}, ["long_context_called"]),
        (3, {"platform": "cpu"}, []),
        (None, {"max_model_len": 4096}, ["called"]),
    ],
)
def test_paged_attention_v2(reached, server, expected):
    frontend = {"backend": "compiled"}
    worker = {**frontend, "reached": reached} if reached else frontend
    assert failing("paged_attention_v2", frontend, worker, **server) == expected
