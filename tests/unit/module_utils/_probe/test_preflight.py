import json
import shutil
import struct
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._model import folder as model_folder
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import preflight

from tests.support.nodes import facts, gpu, write

TP4 = {"tensor-parallel-size": 4}
CPU = {"platform": "cpu", "gpus": []}
ONE_SICK = {"gpus": [gpu(index, fault="its temperature reads 0 C" if index == 1 else None) for index in range(8)]}
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("node", "args", "visible", "problem"),
    [
        ({}, TP4, "4,5,6,7", None),
        ({}, TP4, "GPU-4abc, GPU-5a,6,7", None),
        ({}, {}, 3, None),
        ({}, TP4, "4,5", "needs 4 GPUs, but the node has 8, of which CUDA_VISIBLE_DEVICES=4,5 leaves 2"),
        ({}, TP4, "0,9,1,2,3", "leaves 1"),
        ({}, TP4, "0,0,0,0", "leaves 1"),
        ({}, {}, "", "needs 1 GPU,"),
        ({}, {**TP4, "pipeline-parallel-size": "4"}, None, "needs 16 GPUs"),
        ({}, {"tensor-parallel-size": 16, "distributed-executor-backend": "ray"}, None, None),
        ({}, {"data-parallel-size": 4}, "0,1", "needs 4 GPUs"),
        ({}, {**TP4, "data-parallel-size": 4, "data-parallel-size-local": 2}, None, None),
        ({}, {**TP4, "data-parallel-size": 4, "data-parallel-size-local": 3}, None, "needs 12 GPUs"),
        ({}, {"data-parallel-size": 4, "data-parallel-size-local": 0}, "", None),
        ({}, {"data-parallel-size": 4, "data-parallel-rank": 0}, "0", None),
        ({}, {"data-parallel-size": 16, "data-parallel-backend": "ray"}, None, None),
        ({}, {**TP4, "prefill-context-parallel-size": 4}, None, "needs 16 GPUs"),
        ({}, {**TP4, "nnodes": 2}, "0,1", None),
        ({}, {**TP4, "nnodes": 2, "data-parallel-size": 2}, "0,1", "needs 4 GPUs"),
        ({}, {**TP4, "nnodes": 3}, None, "cannot be shared evenly among 3 nodes"),
        ({}, {"tensor-parallel-size": "four"}, None, "is 'four'. Give a whole number"),
        (ONE_SICK, TP4, None, "GPU 1 (Iluvatar BI-V100) is sick: its temperature reads 0 C"),
        (ONE_SICK, TP4, "4,5,6,7", None),
        ({"gpus": [], "gpu_error": "ixsmi gave no answer"}, {}, None, "cannot be listed: ixsmi gave no answer"),
        ({"gpus": []}, {}, None, "the node has 0"),
        (CPU, {}, None, None),
        (CPU, TP4, None, "needs 4 GPUs, but the node has 0"),
        (CPU, {**TP4, "device": "cpu"}, None, None),
        ({"roots": {"vllm": []}}, {}, None, "finds no vLLM in /site. Set vllm_python"),
        ({"packages": {"triton": "2.1.0+corex.3.2.3"}}, {}, None, "hangs a BI-V100"),
        ({"packages": {"triton": "2.1.0+corex.3.2.3"}, "gpus": [gpu(arch="ivcore11")]}, {}, None, None),
    ],
)
def test_refusals(tmp_path, node, args, visible, problem):
    env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    found = preflight.problems(facts(**node), "org/model", args, env, str(tmp_path / "not/yet"))
    assert [problem in each for each in found] == ([True] if problem else [])


def test_an_image_build_needs_no_gpu(tmp_path):
    assert preflight.problems(facts(gpus=[], gpu_error="no driver"), None, TP4, {}, str(tmp_path)) == []


def test_too_little_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100 << 20))
    (problem,) = preflight.problems(facts(), None, {}, {}, str(tmp_path))
    assert f"{tmp_path} has 100 MiB free" in problem


@pytest.fixture
def model(tmp_path):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 16]}}).encode()
    for shard in SHARDS:
        (tmp_path / shard).write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    write(tmp_path / INDEX, json.dumps({"weight_map": dict(zip("ab", SHARDS))}))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        write(tmp_path / name, "{}")
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "args", "problem"),
    [
        ({}, {}, None),
        ({INDEX: None}, {}, None),
        ({"pytorch_model-00001-of-00002.bin": b"ignored beside safetensors"}, {}, None),
        ({SHARDS[1]: None}, {}, f"{SHARDS[1]} is missing"),
        ({SHARDS[1]: None, INDEX: None}, {}, f"{SHARDS[1]} is missing"),
        ({SHARDS[0]: -1}, {}, "has 75 bytes, where its header calls for 76"),
        ({SHARDS[0]: 20}, {}, "no readable safetensors header"),
        ({SHARDS[0]: b""}, {}, "has only 0 bytes"),
        ({SHARDS[0]: b"version https://git-lfs.github.com/spec/v1\n"}, {}, "Git LFS pointer"),
        ({INDEX: b"{"}, {}, "index of its weights is damaged"),
        ({INDEX: b'{"weight_map": [1]}'}, {}, "index of its weights is damaged"),
        (dict.fromkeys((*SHARDS, INDEX)), {}, "there are no weights"),
        (dict.fromkeys(SHARDS), {}, f"{SHARDS[0]} is missing"),
        (dict.fromkeys((*SHARDS, INDEX)), {"load-format": "dummy"}, None),
        ({"config.json": None}, {}, "config.json is missing"),
        ({"config.json": b"[]"}, {}, "config.json is damaged"),
        ({"tokenizer.json": None}, {}, "no tokenizer file"),
        ({"tokenizer.json": None}, {"tokenizer": "org/other"}, None),
    ],
)
def test_model_folders(model, changes, args, problem):
    """None deletes a file, and a number cuts it there."""
    for name, change in changes.items():
        if change is None:
            (model / name).unlink()
        else:
            (model / name).write_bytes((model / name).read_bytes()[:change] if isinstance(change, int) else change)
    assert [problem in each for each in model_folder.problems(str(model), args)] == ([True] if problem else [])


def test_model_paths(tmp_path):
    assert "does not exist on this node" in model_folder.problems(str(tmp_path / "absent"), {})[0]
    assert "is not absolute" in model_folder.problems("./model", {})[0]
    assert model_folder.problems(str(write(tmp_path / "model.gguf", "GGUF and weights")), {}) == []
