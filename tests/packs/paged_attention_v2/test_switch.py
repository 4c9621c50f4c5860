"""The choice of backend, and the switch between V1 and V2 on upstream's ops and on a stand-in for the CoreX fork's."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support import kernel_builds

pytestmark = pytest.mark.slow

BACKEND, THRESHOLD = "FLEETOPS_PAGED_ATTENTION_V2_BACKEND", "FLEETOPS_PAGED_ATTENTION_V2_THRESHOLD"


@pytest.fixture
def kernels():
    return kernel_builds.load("cpu")


@pytest.fixture
def pack(monkeypatch):
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    return kernel_builds.load_v2()


def vendor_ops(kernels, fork):
    """The fork's V1 takes exactly 11 arguments, and its V2 only raises."""

    def v1(*args):
        assert len(args) == (11 if fork else 19)
        kernels.reference.paged_attention_v1(*args)

    def v2(*_):
        raise NotImplementedError

    return {"paged_attention_v1": v1, "paged_attention_v2": v2}


# The fork's paged_attn.py always calls V1, that of bi100_qwen36 always V2, and upstream's either.
@pytest.mark.parametrize("called", ["paged_attention_v1", "paged_attention_v2"])
@pytest.mark.parametrize("fork", [True, False], ids=["fork", "upstream"])
@pytest.mark.parametrize("hot_path", [True, False], ids=["hot_path", "alone"])
@pytest.mark.parametrize(
    ("threshold", "length", "uses_v1"),
    [(None, 513, True), (None, 8192, True), (None, 8193, False), ("0", 1, False), ("600", 601, False)],
)
def test_the_length_decides(kernels, pack, monkeypatch, called, fork, hot_path, threshold, length, uses_v1):
    if threshold:
        monkeypatch.setenv(THRESHOLD, threshold)
    namespace, v1_calls = vendor_ops(kernels, fork), []
    if hot_path:
        kernels.binding.bind(namespace)
    v1 = namespace["paged_attention_v1"]
    namespace["paged_attention_v1"] = lambda *args: v1_calls.append(v1(*args))
    pack.binding.bind(namespace)
    options = {"lengths": (length, 1), "head_size": 8, "vendor": fork, "alibi": True}
    kernels.self_test.compare(namespace[called], called, "cpu", torch.float32, **options)
    assert len(v1_calls) == uses_v1


def test_what_the_forks_v1_cannot_be_told_is_refused(kernels, pack):
    namespace = vendor_ops(kernels, fork=True)
    pack.binding.bind(namespace)
    arguments = kernels.samples.Samples("cpu", torch.float32).paged_attention_v2(vendor=True)
    with pytest.raises(ValueError, match="'fp8'"):
        namespace["paged_attention_v2"](*arguments[:-3], "fp8", 1.0, 1.0)


@pytest.mark.parametrize(
    ("ops", "setting", "backend"),
    [(None, None, "torch"), ("all", None, "compiled"), ("all", "torch", "torch"), ("rms_norm", None, "torch")],
)
def test_the_backend_is_recorded(kernels, pack, monkeypatch, tmp_path, ops, setting, backend):
    namespace = vendor_ops(kernels, fork=True)
    if ops:
        monkeypatch.setenv("FLEETOPS_HOT_PATH_OPS", ops)
        kernels.binding.bind(namespace)
    if setting:
        monkeypatch.setenv(BACKEND, setting)
    monkeypatch.setenv("FLEETOPS_VLLM_RUN_DIR", str(tmp_path))
    pack.binding.bind(namespace)
    record = json.loads((tmp_path / f"{os.getpid()}.paged_attention_v2.json").read_text())
    assert record == {"backend": backend, "threshold": 8192}


@pytest.mark.parametrize("called", ["paged_attention_v1", "paged_attention_v2"])
def test_the_record_shows_how_long_a_context_has_reached_the_switch(kernels, pack, monkeypatch, tmp_path, called):
    monkeypatch.setenv("FLEETOPS_VLLM_RUN_DIR", str(tmp_path))
    namespace, reached = vendor_ops(kernels, fork=True), []
    pack.binding.bind(namespace)
    for length in 5, 8192, 8193, 9000, 40, 32769:
        options = {"lengths": (length,), "head_size": 8, "vendor": True}
        kernels.self_test.compare(namespace[called], called, "cpu", torch.float32, **options)
        reached.append(json.loads((tmp_path / f"{os.getpid()}.paged_attention_v2.json").read_text())["reached"])
    assert reached == [5, 8192, 8193, 8193, 8193, 32769]


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        (BACKEND, "cuda", "is 'cuda'; expected one of compiled, triton, torch"),
        (BACKEND, "compiled", "hot_path has not bound that kernel"),
        (THRESHOLD, "8k", "is '8k'; expected the longest context"),
        (THRESHOLD, "-1", "is '-1'"),
    ],
)
def test_a_bad_option_stops_the_import(kernels, pack, monkeypatch, name, setting, message):
    monkeypatch.setenv(name, setting)
    with pytest.raises(ImportError, match=message):
        pack.binding.bind(vendor_ops(kernels, fork=True))


@pytest.mark.parametrize(
    ("version", "folder", "cuda", "message"),
    [
        ("2.1.0+corex.3.2.3", "/opt", "10.2", "Triton hangs its GPUs"),
        ("2.1.0", "/usr/local/corex-3.2.3/lib64", "10.2", "Triton hangs its GPUs"),
        ("2.1.0", "/opt", None, "needs an NVIDIA GPU"),
        ("2.1.0", "/opt", "12.1", "does not load: .*triton"),
    ],
)
def test_triton_is_refused_where_it_cannot_run(pack, monkeypatch, version, folder, cuda, message):
    stand_in = SimpleNamespace(__version__=version, __file__=f"{folder}/torch.py", version=SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(pack.triton_guard, "torch", stand_in)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=message):
        pack.binding.python_backend("triton")


def test_triton_is_refused_on_another_vendors_gpu(pack, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Iluvatar BI-V100")
    with pytest.raises(RuntimeError, match="only on NVIDIA GPUs, but cuda:7 is 'Iluvatar BI-V100'"):
        pack.triton_guard.refuse_unsafe_device(torch.device("cuda:7"))
