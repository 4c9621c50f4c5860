"""Which ops are bound, in which processes, and what happens when they cannot be."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support import kernel_builds
from tests.support.kernel_suite import make
from tests.support.trees import patched_site
from tests.support.vllm_process import ENV

pytestmark = pytest.mark.slow


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    kernels = kernel_builds.load("cpu")
    yield kernels
    with mock.patch.dict(os.environ, clear=True):  # other tests need every op
        kernels.binding.bind({})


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


class TestRecord:
    @pytest.fixture
    def server(self, kernels, monkeypatch, tmp_path):
        """`call` goes through the namespace, as vLLM does, and returns the record afterwards."""
        monkeypatch.setenv("FLEETOPS_VLLM_RUN_DIR", str(tmp_path))
        namespace, path = {}, tmp_path / f"{os.getpid()}.hot_path.json"
        kernels.binding.bind(namespace)

        def call(*names):
            for name in names:
                namespace.get(name, kernels.op[name])(*make(kernels, name))
            record = json.loads(path.read_text())
            return record["called"], record["replaced"]

        return SimpleNamespace(namespace=namespace, call=call, path=path)

    def test_lists_each_op_once_it_is_called(self, kernels, server):
        assert server.call() == ([], [])
        for count, name in enumerate(kernels.op, 1):
            assert server.call(name) == (sorted(list(kernels.op)[:count]), [])

    @pytest.mark.parametrize("before", [(), ("rms_norm", "silu_and_mul")], ids=["at import", "after the warm-up"])
    def test_shows_an_op_that_later_code_replaced(self, kernels, server, before):
        server.call(*before)
        server.namespace["rms_norm"] = kernels.reference.rms_norm
        assert server.call("rms_norm", "silu_and_mul") == (["silu_and_mul"], ["rms_norm"])

    def test_a_wrapper_that_calls_the_kernel_replaces_nothing(self, kernels, server):
        server.namespace["rms_norm"] = lambda *args: kernels.ops.rms_norm(*args)
        assert server.call("silu_and_mul", "rms_norm") == (["rms_norm", "silu_and_mul"], [])

    def test_neither_does_the_switch_between_v1_and_v2(self, server):
        kernel_builds.load_v2().binding.bind(server.namespace)
        assert server.call("paged_attention_v2") == (["paged_attention_v1"], [])

    def test_is_written_only_when_there_is_news(self, kernels, server):
        server.call("rms_norm")
        server.path.unlink()
        kernels.ops.rms_norm(*make(kernels, "rms_norm"))
        assert not server.path.exists()

    def test_a_failure_to_write_it_is_logged_and_fails_no_request(self, kernels, server, caplog):
        shutil.rmtree(server.path.parent)
        kernels.self_test.compare(kernels.ops.rms_norm, "rms_norm", "cpu", torch.float32)
        assert "cannot record its call of rms_norm" in caplog.text


def test_an_op_that_is_left_out_and_so_untested_does_not_run(kernels, monkeypatch):
    monkeypatch.setenv("FLEETOPS_HOT_PATH_OPS", "all,-routed_experts,-prefill_attention")
    namespace = {}
    kernels.binding.bind(namespace)
    assert "prefill_attention" not in namespace
    with pytest.raises(RuntimeError, match="needs hot_path's routed_experts, which FLEETOPS_HOT_PATH_OPS leaves out"):
        kernels.experts.apply(*make(kernels, "routed_experts")[1:])


@pytest.mark.parametrize(
    ("setting", "projects", "fuses"),
    [("all", True, True), ("all,-project", False, False), ("all,-rms_norm", True, False)],
)
def test_a_model_takes_no_short_cut_through_an_op_that_is_left_out(kernels, monkeypatch, setting, projects, fuses):
    monkeypatch.setenv("FLEETOPS_HOT_PATH_OPS", setting)
    kernels.binding.bind({})
    _, x, weight = make(kernels, "project")
    assert (kernels.projection.takes(x), kernels.decoding.Program.takes(len(x))) == (projects, fuses)
    torch.testing.assert_close(kernels.projection.linear(x, weight), x @ weight.T)


def test_a_hopper_gpu_without_its_library_is_told_what_it_needs(kernels):
    with pytest.raises(ImportError, match=r"libhot_path_hopper\.so.*CUDA 12 or later"):
        kernels.library.hopper_entry("prefill_attention", 9)


class TestSelfTest:
    @pytest.fixture(autouse=True)
    def bound(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace(HOT_PATH_RECORD={}))

    def test_covers_every_op(self, kernels):
        assert tuple(kernels.self_test.CASES) == kernels.binding.OPS
        assert list(kernels.self_test.ALL_CASES) == list(kernels.op)

    @pytest.mark.parametrize(
        "name", ["rms_norm", "rotary_embedding", "paged_attention_v2", "copy_blocks", "delta_rule_decode"]
    )
    def test_catches_an_op_that_does_nothing(self, kernels, monkeypatch, capsys, name):
        monkeypatch.setenv("FLEETOPS_HOT_PATH_OPS", f"{name},silu_and_mul")
        monkeypatch.setitem(kernels.op, name, lambda *_: None)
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
        assert "rms_norm" in hot_path["called"]
        assert v2 == {"backend": "compiled", "threshold": 8192}
