"""Flags are judged as the node's vLLM reads them. The sources are those of the real 0.6.3 and of current vLLM."""

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._engine import argv, loaders, reading, traits
from ansible_collections.fleetops.vllm.plugins.module_utils._engine.dialect import Dialect
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import preflight
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import selection
from ansible_collections.fleetops.vllm.plugins.module_utils._records.image import Image

from tests.support.nodes import facts, gpu, program, write
from tests.support.pack_files import refusal
from tools import runtimes
from tools.layout import VENDOR_SITE

OLD, NEW = str(VENDOR_SITE / "vllm"), str(runtimes.SOURCES / "vllm")


@pytest.fixture(scope="module", autouse=True)
def _installed():
    runtimes.sources()


def read(args, vllm=NEW):
    return reading.read(args, Dialect.installed(vllm)).read


def words(args, vllm):
    dialect = Dialect.installed(vllm)
    return argv.build("python", False, None, "::1", 1, reading.read(args, dialect).passed, dialect.off)[7:]


@pytest.mark.parametrize(
    ("vllm", "args", "meant", "line"),
    [
        (OLD, {"tensor_parallel": 8}, {"tensor-parallel-size": 8}, "--tensor-parallel 8"),
        (OLD, {"-t": 8}, {"tensor-parallel-size": 8}, "-t 8"),
        (OLD, {"tokenizer": "a/b"}, {"tokenizer": "a/b"}, "--tokenizer a/b"),
        (OLD, {"max": 1}, {"max": 1}, "--max 1"),
        (OLD, {"enforce_eager": "false"}, {"enforce-eager": False}, ""),
        (OLD, {"enforce_eager": "True"}, {"enforce-eager": True}, "--enforce-eager"),
        (OLD, {"enable_chunked": "false"}, {"enable-chunked-prefill": False}, "--enable-chunked false"),
        (OLD, {"enable_chunked": False}, {"enable-chunked-prefill": False}, "--enable-chunked-prefill false"),
        (OLD, {"quantization": "None", "seed": 0}, {"quantization": None, "seed": 0}, "--quantization None --seed 0"),
        (NEW, {"-dpm": True}, {"data-parallel-multi-port-external-lb": True}, "-dpm"),
        (NEW, {"-dc.a.b": "2"}, {"diffusion-config": {"a": {"b": 2}}}, "-dc.a.b 2"),
        (NEW, {"-n2": True, "-O3": True}, {"nnodes": "2", "-O3": True}, "-O3 -n2"),
        (NEW, {"device_mem": 0.5}, {"gpu-memory-utilization": 0.5}, "--device-mem 0.5"),
        (NEW, {"ssl_certf": "/c"}, {"ssl-certfile": "/c"}, "--ssl-certf /c"),
        (NEW, {"enable_prefix_caching": "no"}, {"enable-prefix-caching": False}, "--no-enable-prefix-caching"),
        (NEW, {"enable_flashinfer_au": 0}, {"enable-flashinfer-autotune": False}, "--no-enable-flashinfer-autotune"),
        (NEW, {"disable_prefix_caching": True}, {"enable-prefix-caching": False}, "--disable-prefix-caching"),
        (NEW, {"enforce_eager": None, "enforce_eag": True}, {"enforce-eager": True}, "--enforce-eag"),
    ],
)
def test_we_read_what_vllm_reads_and_it_gets_the_users_spelling(vllm, args, meant, line):
    assert read(args, vllm) == meant
    assert words(args, vllm) == line.split()


@pytest.mark.parametrize(
    "args",
    [
        {"spec_model": "/draft"},
        {"spec_mod": "/draft", "-sc": '{"method": "eagle"}'},
        {"speculative_conf.model": "/draft"},
    ],
)
def test_a_draft_model_is_found_in_every_spelling(args):
    assert loaders.draft_model(read(args)) == "/draft"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"api_k": "s3cret"}, "Set vllm_api_key"),
        ({"hf_tok": "s3cret"}, "Set HF_TOKEN"),
        ({"hos": "0.0.0.0"}, "hos is short for host, which does not belong there. Set vllm_host"),
        ({"otlp_traces_endpoint": "https://me:s3cret@example.com"}, "has a URL with a login"),
        ({"por": 1}, "Set vllm_port"),
        ({"conf": "/a.yml"}, "conf is short for config"),
        ({"tensor_parallel": 2, "-tp": 4}, "both set tensor-parallel-size"),
        ({"enforce_eager": True, "no_enforce_eager": True}, "both set enforce-eager"),
        ({"-cc": {"mode": 0}, "-cc.backend": "x"}, "Put backend into that mapping"),
        ({"-sc": {"model": "/a"}, "spec_model": "/b"}, "Put model into that mapping"),
    ],
)
def test_reserved_and_contradicting_flags_are_refused(args, message):
    found = refusal(read, args)
    assert message in found
    assert "s3cret" not in found


@pytest.mark.parametrize(
    ("args", "model", "rest"),
    [
        ({"--dtype": ["half", "/m"], "--seed": 1}, "/m", {"--dtype": "half", "--seed": 1}),
        ({"--async-scheduling": "a/b"}, "a/b", {"--async-scheduling": True}),
        ({"-O3": "/m", "--lora-modules": ["a=/a", "b=/b"]}, "/m", {"-O3": True, "--lora-modules": ["a=/a", "b=/b"]}),
        ({"--served-model-name": ["a", "/m"], "--download-dir": "/d", "enforce_eager": "false"}, None, None),
    ],
)
def test_the_model_is_the_word_that_its_flag_does_not_take(args, model, rest):
    assert reading.model_among(args, Dialect.installed(NEW)) == (model, rest or args)


@pytest.mark.parametrize(
    "args", [{"kv_transfer_config": {"kv_role": "kv_both"}}, {"kv_transfer.kv_role": "kv_both"}, {"nnod": 2}]
)
def test_a_server_that_others_must_reach_is_not_tied_to_loopback(args):
    assert "VLLM_HOST_IP" not in traits.default_env(read(args))
    assert "VLLM_HOST_IP" in traits.default_env(read({"kv_transfer_config": None}))


@pytest.mark.parametrize(
    ("args", "is_refused"),
    [
        ({"ud": "/run/s"}, True),
        ({"grpc": "true"}, True),
        ({"headless": True}, True),
        ({"-asc": 0}, True),
        ({"ssl_certfile": "/c", "ssl_cert_reqs": "2"}, True),
        ({"ssl_certfile": "/c", "ssl_cert_reqs": 1, "grpc": "false", "uds": None}, False),
    ],
)
def test_a_server_must_answer_http_at_its_port(args, is_refused):
    assert len(list(reading.unreachable(read(args)))) == is_refused


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"chat_templat": "../t.jinja"}, "../t.jinja"),
        ({"chat_template": "examples/t.jinja"}, "examples/t.jinja"),
        ({"ssl_keyf": "key.pem"}, "key.pem"),
        ({"download_dir": "cache"}, "cache"),
        ({"tokenizer": "~/t"}, "~/t"),
        ({"generation_config": "."}, "."),
        ({"tool_parser_plugin": "mine.py"}, "mine.py"),
        ({"spec_model": "models/draft/1"}, "models/draft/1"),
        ({"lora_modules": ["a=/a", "b=./b"]}, "./b"),
        ({"lora_modules": '{"name": "./n", "path": "x/y/z"}'}, "x/y/z"),
        ({"-cc.cache_dir": "cache"}, "cache"),
        ({"qlora_adapter_name_or_path": "a/b/c"}, "a/b/c"),
        ({"hf_overrides": {"vocab_file": "./v"}}, "./v"),
        ({"kv_transfer_config": {"kv_connector_module_path": "my.connector"}}, None),
        ({"kv_transfer_config.kv_connector_extra_config": {"spec_module_path": "a", "module_path": "a.b"}}, None),
        ({"ec_transfer_config.ec_connector_module_path": "mine", "qlora_adapter_name_or_path": "org/name"}, None),
        ({"hf_overrides": {"_name_or_path": "org/x", "vocab_file": "vocab.json"}}, None),
        ({"chat_template": "{{ a }}</s>", "tokenizer": "org/name", "lora_modules": "a=org/name"}, None),
        ({"chat_template": "template_chatml.jinja", "tool_parser_plugin": "my.module", "root_path": "v"}, None),
        ({"served_model_name": "./m", "generation_config": "vllm", "spec_model": "s3://a/b/c"}, None),
    ],
)
def test_a_path_that_depends_on_the_working_folder_is_named(args, named):
    found = list(reading.relative_paths("org/name/file.gguf", read(args)))
    assert [f" names {named}, which" in each for each in found] == ([True] if named else [])


@pytest.mark.parametrize(
    ("vllm", "args", "share"), [(OLD, {}, 0.9), (NEW, {}, 1.0), (NEW, {"kv_cache_memory_bytes": "1G"}, 0.92)]
)
def test_the_default_share_of_memory_is_this_vllms(vllm, args, share):
    assert Dialect.installed(vllm).memory_share(read(args, vllm)) == share


def nvidia(vllm, **changes):
    python = {**facts()["python"], "version": "3.12.1", **changes.pop("python", {})}
    roots = {"vllm": [{"path": vllm}], "triton": [], **changes.pop("roots", {})}
    cards = [gpu(index, arch="sm_90") for index in range(4)]
    return facts(**{"platform": "nvidia", "python": python, "roots": roots, "gpus": cards, "env": {}, **changes})


@pytest.mark.parametrize(
    ("args", "visible", "expected"),
    [
        ({"tensor_parallel": 8}, None, "needs 8 GPUs, but the node has 4"),
        ({"device_ids": "2,3", "-tp": 2}, None, [2, 3]),
        ({"device_id": 1}, "3,2", [2]),
        ({"device_ids": "GPU-3abc"}, None, [3]),
        ({"device_ids": 0, "-tp": 2}, None, "of which device-ids 0 leaves 1"),
        ({"device_ids": "2,3"}, "2,3", "device-ids is 2,3, and the server sees 2 GPUs"),
        ({"device_ids": "1,1"}, None, "each once"),
        ({"device_ids": "9", "distributed_executor_backend": "ray"}, "1", [1]),
    ],
)
def test_the_gpus_that_are_judged_are_those_that_the_server_takes(tmp_path, args, visible, expected):
    env = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    asked = (nvidia(NEW), "org/model", args, env, str(tmp_path))
    if isinstance(expected, str):
        assert expected in refusal(preflight.refuse_unready, *asked)
    else:
        preflight.refuse_unready(*asked)
        assert [card["index"] for card in selection.offered_gpus(nvidia(NEW), read(args), env)] == expected
        for_a_self_test = selection.selecting("nvidia", read(args), env)
        assert [card["index"] for card in selection.visible_gpus(nvidia(NEW), for_a_self_test)] == expected


@pytest.mark.parametrize(
    ("vllm", "platform", "has_gcc", "has_header", "problem"),
    [
        (
            NEW,
            "nvidia",
            False,
            True,
            "the server's PATH has no gcc or clang. Install gcc, libc6-dev and python3.12-dev",
        ),
        (NEW, "amd", True, False, "cannot read Python.h"),
        (NEW, "nvidia", True, True, None),
        (NEW, "cpu", False, False, None),
        (OLD, "nvidia", False, False, None),
        (OLD, "corex", False, False, None),
    ],
)
def test_triton_needs_a_compiler_and_pythons_headers(tmp_path, vllm, platform, has_gcc, has_header, problem):
    if has_header:
        write(tmp_path / "Python.h", "#include <stdlib.h>\n")
    if has_gcc:
        program(tmp_path / "gcc", 'PATH=/usr/bin:/bin exec gcc "$@"')
    described = nvidia(vllm, platform=platform, python={"include": str(tmp_path)}, roots={"triton": [{"path": "/t"}]})
    found = preflight.problems(described, "org/model", {}, {"PATH": str(tmp_path)}, str(tmp_path))
    assert [problem in each for each in found] == ([True] if problem else [])


@pytest.mark.parametrize("lacks", ["the server's PATH has no gcc or clang.", None])
def test_an_images_own_compiler_counts_and_not_the_nodes(tmp_path, lacks):
    described = nvidia(NEW, python={"lacks": lacks}, roots={"triton": [{"path": "/t"}]})
    image = Image("docker", "sha256:a", "vllm:1")
    found = preflight.problems(described, "org/model", {}, {"PATH": str(tmp_path)}, str(tmp_path), image)
    assert [f"in the image {lacks}" in each for each in found] == [True] * bool(lacks)


@pytest.mark.parametrize(
    "flag", ["middleware", "allowed-origins", "allowed-methods", "allowed-headers", "custom-histogram-buckets"]
)
def test_the_model_may_follow_a_list_that_is_one_word(flag):
    dialect = Dialect.installed(NEW)
    assert reading.model_among({f"--{flag}": ["a.B", "/m"]}, dialect) == ("/m", {f"--{flag}": "a.B"})
    assert reading.model_among({"--served-model-name": ["a", "b"]}, dialect)[0] is None
