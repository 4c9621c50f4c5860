"""A model is all its files but the unused ones, and all that its flags name."""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.children import Account
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._model import choosing, contents, folder, named, walking
from ansible_collections.fleetops.vllm.plugins.module_utils._model.named import Role
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.pack_files import write_files
from tests.unit.module_utils._model.test_files import BASE, CUT, HF, MISTRAL, WHOLE, index

USED = [
    *("sparse_linear.pt", "model_head.bin", "voices.npz", "campplus.onnx", "frontend.yaml", "no-suffix"),
    *("audio/config.json", "audio/model.safetensors", "audio/pytorch_model.bin", "code/deep/layers.py"),
]
UNUSED = [
    *("pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "consolidated.00.pth", "tiny-Q4_K_M.gguf"),
    *("tf_model.h5", "onnx/model.onnx", "original/params.json", f"other/{MISTRAL}", "README.md", "LICENSE"),
    *("checkpoint-5/config.json", "optimizer.pt", "rng_state_0.pth", "runs/a/b", "all_results.json"),
    *(".git/HEAD", "code/__pycache__/a.pyc", "nohup.out", "server.log.1", f"mine/{named.CACHE_TAG}"),
]


@pytest.fixture
def model(tmp_path):
    return write_files(tmp_path / "model", {**BASE, HF: WHOLE})


def counted(model, args=None, ours=()):
    parts = contents.parts(str(model), args or {}, None), contents.further(str(model), args or {}, None, ours)
    return {os.path.relpath(path, model) for each in parts for path in contents.paths(each)} - {*BASE, HF}


def choices(model, **wish):
    return choosing.of_folder(str(model), choosing.Wish(**wish), Store(f"{model}-state"), read_only=True)


def test_all_but_the_unused_files_count_and_are_brought(model):
    write_files(model, dict.fromkeys([*USED, *UNUSED], "content!"))
    choice = choices(model).usual
    assert counted(model) == set(choice.model.files) - {*BASE, HF} == set(USED)
    assert [name for name in UNUSED if not name.startswith(tuple(choice.left_out))] == []


def test_a_plugins_loader_may_take_any_format(model):
    write_files(model, {"model.tensors": "weights!", "tiny.gguf": "weights!"})
    assert counted(model, {"load-format": "a_plugins"}) == {"model.tensors", "tiny.gguf"}


def test_what_is_written_into_the_folder_does_not_count(model):
    write_files(model, dict.fromkeys(["hub/a", "state/state.json", "tls/cert.pem"], ""))
    args = {"download-dir": f"{model}/hub", "ssl-certfile": f"{model}/tls/cert.pem"}
    assert counted(model, args, [f"{model}/state"]) == set()


def test_a_source_includes_and_excludes(model):
    write_files(model, dict.fromkeys(["original/a", "original/b", "audio/x/y", "head.pt", "README.md"], ""))
    choice = choices(model, include=["original/a", "*.md"], exclude=["audio/"]).usual
    assert set(choice.model.files) == {*BASE, HF, "original/a", "head.pt", "README.md"}
    assert choice.left_out == {"the rest of original/": walking.OTHER_FORMAT, "audio/x/y": "excluded"}
    for wish, message in (({"include": ["orignal"]}, "matches no file"), ({"exclude": ["m*"]}, "which vLLM loads")):
        with pytest.raises(FleetError, match=message):
            choices(model, **wish)


@pytest.mark.parametrize("indexed", [{}, index(HF, HF)])
def test_two_formats_are_two_choices_unless_a_flag_decides(model, indexed):
    write_files(model, {MISTRAL: WHOLE, **indexed})
    found = choices(model)
    assert [set(each.model.files) & {HF, MISTRAL} for each in (found.usual, found.mistral)] == [{HF}, {MISTRAL}]
    assert (found.usual.left_out, found.mistral.left_out) == tuple(
        {name: walking.OTHER_FORMAT} for name in (MISTRAL, HF)
    )
    assert choices(model, flags={"load-format": "mistral"}).mistral is None


def test_a_damaged_format_is_the_problem_of_those_who_load_it(model):
    write_files(model, {MISTRAL: CUT, **index(HF, HF)})
    found = choices(model)
    assert (found.usual.problem, f"{MISTRAL} has 42 bytes" in found.mistral.problem) == ("", True)


@pytest.mark.parametrize(
    ("args", "role"),
    [
        ({"reasoning-parser-plugin": "/p/x"}, Role.INPUT),
        ({"never-heard-of": "/p/x"}, Role.INPUT),
        ({"log-config-file": "/p/x"}, Role.INPUT),
        ({"prompt-adapters": ["a=/p/x"]}, Role.INPUT),
        ({"qlora-adapter-name-or-path": "/p/x"}, Role.INPUT),
        ({"speculative-config.model": "/p/x"}, Role.INPUT),
        ({"hf-overrides": {"vision": [{"tower": "file:///p/x"}]}}, Role.INPUT),
        ({"additional-config": json.dumps({"kv_cache_scales_path": "/p/x"})}, Role.INPUT),
        ({"worker": "/p/x:Worker"}, Role.INPUT),
        ({"kv-transfer-config": {"kv_connector_extra_config": {"lmcache_config_file": "/p/x"}}}, Role.INPUT),
        ({"ssl-ca-certs": "/p/x"}, Role.CREDENTIAL),
        ({"watermark-config.key_file": "/p/x"}, Role.CREDENTIAL),
        *(({flag: "/p/x"}, Role.OTHER) for flag in ("download-dir", "log-dir", "allowed-local-media-path", "uds")),
        *(({flag: "/p/x"}, Role.OTHER) for flag in ("root-path", "served-model-name", "compilation-config.cache_dir")),
        ({"disable-access-log-for-endpoints": "/p/x"}, Role.OTHER),
        ({"mm-encoder-fp8-scale-save-path": "/p/x"}, Role.OTHER),
        ({"profiler-config": {"torch_profiler_dir": "/p/x"}}, Role.OTHER),
        ({"kv-transfer-config": {"kv_connector_extra_config": {"root_dir": "/p/x"}}}, Role.OTHER),
        ({"default-chat-template-kwargs": {"suffix": "/p/x"}}, Role.OTHER),
    ],
)
def test_what_a_flag_names(tmp_path, args, role):
    found = named.by(json.loads(json.dumps(args).replace("/p/x", f"{tmp_path}/x")))
    assert found == [(flag.split(".")[0], f"{tmp_path}/x", role) for flag in args]


def test_an_adapter_is_an_input_although_its_disk_is_absent():
    assert named.by({"default-mm-loras": {"audio": "/absent/a"}}) == [("default-mm-loras", "/absent/a", Role.INPUT)]


def test_what_is_no_input(tmp_path):
    tagged = write_files(tmp_path / "mine", {named.CACHE_TAG: ""})
    texts = [
        "/v2/chat",
        "/tmp",
        "/proc/cpuinfo",
        "http://host/a",
        "/think {{ x }}",
        "org/name",
        str(tagged),
        f"{tagged}/a",
    ]
    assert [each for each in named.by({"unknown": texts}) if each.role is not Role.OTHER] == []


@pytest.mark.parametrize(
    ("name", "to"), [("pytorch_model.bin", "gone"), ("head.pt", "head.pt"), ("a", "."), ("a", "..")]
)
def test_a_bad_link_that_is_not_opened_changes_nothing(model, name, to):
    before = choices(model).usual.model
    (model / name).symlink_to(to)
    assert (folder.problems(str(model), {}), counted(model)) == ([], set())
    assert choices(model).usual.model == before


@pytest.mark.parametrize("name", [HF, f"{HF}.index.json", "config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("loops", [False, True])
def test_a_bad_link_that_is_opened_is_named(model, name, loops):
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to(name if loops else "gone")
    (problem,) = folder.problems(str(model), {})
    assert f"{name} is a link to {name if loops else 'gone'}, which leads to no file" in problem
    assert counted(model) == set()


def without_privileges(model):
    if os.geteuid() == 0:
        Account(65534, 65534, []).assume()
    with pytest.raises(FleetError) as refusal:
        choices(model)
    return folder.problems(str(model), {}), counted(model), str(refusal.value)


@pytest.mark.parametrize(("name", "is_opened"), [(HF, True), ("config.json", True), ("head.pt", False), ("sub", False)])
def test_an_unreadable_file_is_named_where_it_matters(name, is_opened):
    with tempfile.TemporaryDirectory() as top, multiprocessing.get_context("fork").Pool(1) as pool:
        model = write_files(Path(top), {**BASE, HF: WHOLE, "head.pt": "", "sub/a": ""})
        model.chmod(0o755)
        (model / name).chmod(0)
        problems, files, at_source = pool.apply(without_privileges, [model])
    assert [f"{name} cannot be read" in each for each in problems] == [True] * is_opened
    assert files == {each for each in ("head.pt", "sub/a") if not each.startswith(name)}
    assert f"{name} cannot be read" in at_source.replace("sub/", "sub")


def test_too_many_files_are_refused_with_a_way_on(model, monkeypatch):
    monkeypatch.setattr(walking, "MOST_FILES", 4)
    write_files(model, {f"data/{number}": "" for number in range(5)})
    with pytest.raises(FleetError, match=named.CACHE_TAG):
        counted(model)
    write_files(model, {f"data/{named.CACHE_TAG}": ""})
    assert counted(model) == set()
