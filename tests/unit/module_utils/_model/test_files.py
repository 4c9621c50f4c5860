"""Which of a folder's files count, for the preflight and for the model's identity."""

import json
import os
import struct

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._model import contents, folder, hashes
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.pack_files import write_files

HEADER = json.dumps({"w": {"data_offsets": [0, 4]}}).encode()
WHOLE = struct.pack("<Q", len(HEADER)) + HEADER + b"1234"
CUT = WHOLE[:-1]
BASE = {"config.json": "{}", "tokenizer.json": "{}"}
HF, MISTRAL, RANK = "model.safetensors", "consolidated.safetensors", "model-rank-0-part-0.safetensors"
ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": WHOLE}
AS_MISTRAL, SHARDED = {"load-format": "mistral"}, {"load-format": "sharded_state"}


def index(name, *files):
    return {f"{name}.index.json": json.dumps({"weight_map": dict(enumerate(files))})}


@pytest.mark.parametrize(
    ("files", "args", "is_current", "problem"),
    [
        ({MISTRAL: WHOLE, **index(HF, "gone.safetensors")}, AS_MISTRAL, False, None),
        ({MISTRAL: WHOLE, **index(HF, "gone.safetensors")}, {}, True, None),
        ({MISTRAL: WHOLE, **index(HF, "gone.safetensors")}, {}, False, "gone.safetensors is missing"),
        ({HF: WHOLE, **index(MISTRAL, "consolidated-1.safetensors")}, {}, False, None),
        ({HF: WHOLE, **index(MISTRAL, "consolidated-1.safetensors")}, {}, True, None),
        ({HF: WHOLE, **index(HF, HF), MISTRAL: CUT}, AS_MISTRAL, False, f"{MISTRAL} has 42 bytes"),
        ({HF: WHOLE, **index(HF, HF), MISTRAL: CUT}, {}, True, f"{MISTRAL} has 42 bytes"),
        ({HF: WHOLE, **index(HF, HF), MISTRAL: CUT}, {"load-format": "hf"}, True, None),
        ({HF: WHOLE, **index(HF, HF), MISTRAL: CUT}, {}, False, None),
        ({HF: WHOLE}, AS_MISTRAL, False, "no weights that vLLM would load (consolidated*.safetensors)"),
        ({RANK: WHOLE, **index(HF, "gone.safetensors")}, SHARDED, False, None),
        ({RANK: CUT, HF: WHOLE}, SHARDED, False, f"{RANK} has 42 bytes"),
        ({HF: WHOLE}, SHARDED, False, "no weights"),
        ({"r0.st": WHOLE}, {**SHARDED, "model-loader-extra-config": '{"pattern": "r{rank}.st"}'}, False, None),
        ({"training_args.bin": "arguments", "optimizer.pt": "moments!"}, {}, False, "no weights"),
        ({"pytorch_model.bin": "weights!", **index(HF, "gone.safetensors")}, {}, False, None),
        ({"pytorch_model.bin": "weights!"}, {"load-format": "safetensors"}, False, "no weights"),
        ({HF: WHOLE, f"._{HF}": "a Mac's notes"}, {}, False, None),
        ({f"sub/{HF}": WHOLE, **index(HF, f"sub/{HF}")}, {}, True, None),
        ({}, {"load-format": "a_plugins"}, True, None),
    ],
)
def test_only_what_this_vllms_loader_opens_is_judged(tmp_path, files, args, is_current, problem):
    loader = {"model_executor/model_loader/default_loader.py": 'if load_format == "hf":' if is_current else ""}
    vllm, model = write_files(tmp_path / "vllm", loader), write_files(tmp_path / "model", {**BASE, **files})
    assert [problem in each for each in folder.problems(str(model), args, str(vllm))] == ([True] if problem else [])


@pytest.mark.parametrize(
    "spelled",
    [
        lambda path: f"a={path}",
        lambda path: ["b=org/on-a-hub", f"a={path}"],
        lambda path: [{"name": "a", "path": str(path)}],
        lambda path: json.dumps({"name": "a", "path": str(path), "base_model_name": "x=y"}),
    ],
)
def test_a_lora_adapter_must_be_whole(tmp_path, spelled):
    args = {"lora-modules": spelled(tmp_path / "lora")}
    assert f"adapter {tmp_path}/lora does not exist" in folder.problems("org/model", args)[0]
    write_files(tmp_path / "lora", {**ADAPTER, "adapter_model.safetensors": CUT})
    assert "adapter_model.safetensors has 42 bytes" in folder.problems("org/model", args)[0]
    write_files(tmp_path / "lora", ADAPTER)
    assert folder.problems("org/model", args) == []


@pytest.mark.parametrize(
    "args", [{"tokenizer": "/gone"}, {"speculative-model": "/gone"}, {"speculative-config": {"model": "/gone"}}]
)
def test_other_folders_that_flags_name_must_exist(args):
    assert "/gone does not exist on this node" in folder.problems("org/model", args)[0]


def test_a_hubs_cache_points_to_its_snapshot(tmp_path):
    cache = tmp_path / "models--org--name"
    snapshot = write_files(cache / "snapshots/abc", {**BASE, HF: WHOLE})
    (problem,) = folder.problems(str(cache), {})
    assert problem.endswith(f"under snapshots/. Set vllm_model to {snapshot}.")
    assert folder.problems(str(snapshot), {}) == []


@pytest.mark.parametrize(
    ("file", "part"),
    [
        *((f"model/{name}", "model") for name in (HF, "tokenizer.json", "chat_template.jinja", "modeling.py")),
        ("model/1_Pooling/config.json", "model"),
        ("template", "chat-template"),
        ("lora/adapter_model.safetensors", "lora-modules"),
        *((f"model/{name}", None) for name in ("README.md", "LICENSE.txt", "trainer_state.json", ".cache/a.json")),
        *((f"model/{name}", None) for name in ("pytorch_model.bin", "checkpoint-5/config.json")),
    ],
)
def test_what_changes_a_models_content(tmp_path, file, part):
    model = write_files(tmp_path / "model", {**BASE, HF: WHOLE})
    write_files(tmp_path / "lora", ADAPTER)
    args = {"chat-template": f"{tmp_path}/template", "lora-modules": f"a={tmp_path}/lora"}
    known, found = hashes.Hashes(Store(str(tmp_path / "state")), read_only=True), []
    for content in ("one", "two"):
        write_files(tmp_path, {file: content})
        found.append(contents.digested(contents.parts(str(model), args, None), known))
    assert [name for name in found[1] if found[0][name] != found[1][name]] == ([part] if part else [])


def test_a_file_is_read_again_only_after_a_write_even_one_that_keeps_its_size_and_time(tmp_path, monkeypatch):
    store, file, reads, read = Store(str(tmp_path / "state")), tmp_path / HF, [], digests.of_file
    monkeypatch.setattr(digests, "of_file", lambda path: reads.append(path) or read(path))
    for count, content in enumerate((b"one", b"two"), 1):
        file.write_bytes(content)
        os.utime(file, (0, 0))
        for _ in range(2):
            assert list(hashes.learn(store, [str(file)], read_only=False).values()) == [digests.of_bytes(content)]
        assert len(reads) == count
    (tmp_path / "state" / hashes.FILE).write_text("damaged")
    assert list(hashes.learn(store, [str(file)], read_only=False).values()) == [digests.of_bytes(b"two")]


def test_a_file_that_is_being_written_is_refused(tmp_path, monkeypatch):
    file = write_files(tmp_path, {HF: "half"}) / HF
    monkeypatch.setattr(digests, "of_file", lambda path: file.write_text("the whole"))
    with pytest.raises(FleetError, match="changed while it was read"):
        hashes.learn(Store(str(tmp_path / "state")), [str(file)], read_only=False)
