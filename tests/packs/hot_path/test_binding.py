"""Which ops are bound, in which processes, and what happens when they cannot be."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import kernel_builds
from tests.support.trees import patched_site
from tests.support.vllm_process import ENV

pytestmark = pytest.mark.slow


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    return kernel_builds.load("cpu")


@pytest.mark.parametrize(
    ("setting", "left_alone", "count"),
    [("all", None, 10), ("all,-rms_norm", "rms_norm", 9), ("topk_softmax, copy_blocks swap_blocks", "rms_norm", 3)],
)
def test_the_user_chooses_the_ops(kernels, monkeypatch, setting, left_alone, count):
    monkeypatch.setenv("FLEETOPS_HOT_PATH_OPS", setting)
    namespace = dict.fromkeys(kernels.binding.OPS, "the vendor's")
    kernels.binding.bind(namespace)
    bound = [name for name in kernels.binding.OPS if namespace[name] is getattr(kernels.ops, name)]
    assert (len(bound), namespace["HOT_PATH_RECORD"]["ops"]) == (count, bound)
    assert left_alone not in bound


@pytest.mark.parametrize(
    ("setting", "message"),
    [("rmsnorm", "names 'rmsnorm'; expected .* rms_norm"), ("", "no op"), ("-rms_norm", "no op")],
)
def test_a_bad_choice_stops_the_import(kernels, monkeypatch, setting, message):
    monkeypatch.setenv("FLEETOPS_HOT_PATH_OPS", setting)
    with pytest.raises(ImportError, match=message):
        kernels.binding.bind({})


def test_refuses_to_follow_paged_attention_v2(kernels):
    with pytest.raises(ImportError, match="List hot_path before it"):
        kernels.binding.bind({"_paged_attention_v2_binding": None})


@pytest.mark.parametrize(
    ("binary", "message"),
    [(None, "No such file"), (b"not a library" * 9, "invalid ELF header"), ("another", "lacks hot_path_device")],
)
def test_a_binary_that_does_not_load_stops_the_import(tmp_path, binary, message):
    folder = shutil.copytree(kernel_builds.PACK / "hot_path", tmp_path / "hot_path")
    if binary == "another":
        subprocess.run(["g++", "-shared", "-xc++", "/dev/null", "-o", folder / "libhot_path.so"], check=True)
    elif binary:
        (folder / "libhot_path.so").write_bytes(binary)
    package = kernel_builds.import_package(tmp_path.name, folder)
    with pytest.raises(ImportError, match=message):
        importlib.import_module(f"{package.__name__}.binding")


class TestSelfTest:
    @pytest.fixture(autouse=True)
    def bound(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace(HOT_PATH_RECORD={}))

    def test_covers_every_op(self, kernels):
        assert tuple(kernels.self_test.CASES) == kernels.binding.OPS

    @pytest.mark.parametrize("name", ["rms_norm", "rotary_embedding", "paged_attention_v2", "copy_blocks"])
    def test_catches_an_op_that_does_nothing(self, kernels, monkeypatch, capsys, name):
        monkeypatch.setenv("FLEETOPS_HOT_PATH_OPS", f"{name},silu_and_mul")
        monkeypatch.setattr(kernels.ops, name, lambda *_: None)
        assert kernels.self_test.main() == 1
        report = capsys.readouterr().err
        assert f"hot_path {name}, torch.float16" in report
        assert "silu_and_mul" not in report

    def test_catches_a_later_pack_that_replaced_the_binding(self, kernels, monkeypatch, capsys):
        monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace())
        assert kernels.self_test.main() == 1
        assert "does not bind hot_path" in capsys.readouterr().err


WORKERS = """
import json, multiprocessing, os

def work():
    import torch, vllm._custom_ops as ops
    out = torch.empty(1, 2)
    ops.rms_norm(out, torch.full((1, 2), 3.0), torch.tensor([1.0, 2.0]), 0.0)
    torch.testing.assert_close(out, torch.tensor([[1.0, 2.0]]))

if __name__ == "__main__":
    spawned, forked = (multiprocessing.get_context(method).Process(target=work) for method in ("spawn", "fork"))
    spawned.start()
    from vllm.hot_path import self_test
    forked.start()
    spawned.join(), forked.join()
    assert (spawned.exitcode, forked.exitcode, self_test.main()) == (0, 0, 0)
    print(json.dumps([os.getpid(), spawned.pid, forked.pid]))
"""


def test_every_process_of_the_real_vllm_binds_and_records(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    site = patched_site("cpu_backend", "hot_path", "paged_attention_v2")
    env = {**ENV, "PYTHONPATH": str(site), "FLEETOPS_VLLM_RUN_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, tmp_path / "workers.py"], env=env, text=True)
    for pid in json.loads(output.splitlines()[-1]):
        hot_path, v2 = (
            json.loads((tmp_path / f"{pid}.{n}.json").read_text()) for n in ("hot_path", "paged_attention_v2")
        )
        assert (len(hot_path["ops"]), hot_path["library"]) == (10, str(site / "vllm/hot_path/libhot_path.so"))
        assert v2 == {"backend": "compiled", "threshold": 8192}
