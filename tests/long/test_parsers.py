"""The command line and its rehearsal, against the real parser of each version that has a lock, and of 0.6.3."""

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._engine import argv
from ansible_collections.fleetops.vllm.plugins.module_utils._engine.dialect import Dialect, Takes

from tests.support.nodes import write
from tests.support.real_parsers import RealParser
from tools import install, runtimes

OLD = install.VLLM_VERSION


@pytest.fixture(scope="module", params=[OLD, *runtimes.SERIES])
def vllm(request, tmp_path_factory):
    node = RealParser(tmp_path_factory.mktemp("node"), request.param)
    yield node
    node.close()


def test_false_turns_off_every_switch_and_short_flags_are_vllms_own(vllm, capfd):
    (switches, short, spellings), dialect = vllm.survey(), Dialect(vllm.read)
    read = {flag: [each.negates or each.name, each.takes is Takes.NOTHING] for flag, each in dialect.options.items()}
    assert {flag: read.get(flag) for flag in spellings} == spellings
    given = {name for name in switches if dialect.off(name)}
    assert {name for name, default in switches.items() if default} - given == set()
    assert {name for name in given if switches[name] is False} == set()  # such a server keeps its command line
    assert "enable-chunked-prefill" in given
    assert ("enable-prefix-caching" in given) == (vllm.series != OLD)
    assert {name for name in short.keys() & argv.SHORT if f"--{argv.SHORT[name]}" not in short[name]} == set()
    assert dialect.needs_gpu_numbers == (vllm.series in (OLD, "0.10", "0.19"))

    args = {**dict.fromkeys(switches, False), "disable_log_stats": False, "-tp": 4}
    args.update({"enable-auto-tool-choice": True, "tool-call-parser": "hermes"})
    if vllm.series != OLD:
        args.update({"compilation-config.cudagraph_copy_inputs": True, "trust-remote-code": True})
        args.update({"reasoning-parser": "qwen3"})
    assert vllm.rehearse(args)
    assert "[WARNING]" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"enable_auto_tool_choice": True, "tool_call_parser": "hermez"}, "hermez"),
        ({"reasoning_parser": "qwen33"}, "qwen33"),
        ({"chat_template": "/no/such/template.jinja"}, "/no/such/template.jinja"),
        ({"chat_template": "{% for each in messages %}"}, "The chat template in vllm_args does not compile"),
        ({"enable_prefx_caching": False}, "Did you mean enable-prefix-caching?"),
        ({"enforce_eager": "never"}, "enforce-eager is a switch"),
    ],
)
def test_a_mistake_that_the_parser_accepts_is_refused(vllm, args, named):
    assert named in vllm.refusal(args)


def test_a_false_that_leaves_its_switch_on_is_refused(vllm):
    name = (
        "enable-sliding-window" if "--enable-sliding-window" in Dialect(vllm.read).options else "use-v2-block-manager"
    )
    if f"--{name}" not in Dialect(vllm.read).options:
        pytest.skip("false turns off every switch of this version")
    assert f"{name}: false does not turn it off" in vllm.refusal({name: False})


def test_abbreviations_and_a_quoted_false_pass(vllm):
    args = {"tensor_parallel": 2, "enforce_eager": "false", "enable_chunked_prefill": "False"}
    assert vllm.rehearse({**args, "chat_template": "{% generation %}{{ messages }}{% endgeneration %}"})


def test_the_template_of_a_model_in_the_hubs_cache_must_compile(vllm, tmp_path, monkeypatch):
    cache = tmp_path / "models--org--name"
    write(cache / "refs/main", "0" * 40)
    write(cache / "snapshots" / ("0" * 40) / "tokenizer_config.json", '{"chat_template": "{% for a in b %}"}')
    monkeypatch.setitem(vllm.env, "HF_HUB_CACHE", str(tmp_path))
    assert "tokenizer_config.json does not compile" in vllm.refusal({"tokenizer": "org/name"})
