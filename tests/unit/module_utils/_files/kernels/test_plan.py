import copy

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels.plan import plan

from tests.support.kernels import load_pack
from tests.support.nodes import compiler, facts, gpu

FILES = {"csrc/a.cu": "a", "csrc/b.cpp": "b", "csrc/include/a.h": "h", "wrapper.py": "py"}
KERNEL = {
    "name": "example",
    "sources": ["csrc/*.cu", "csrc/*.cpp"],
    "headers": ["csrc/include"],
    "dest": "vllm/_example.so",
    "uses": ["python", "torch"],
}
NVIDIA = {
    "toolchain": "nvcc",
    "corex": None,
    "gpus": [gpu(arch="sm_90"), gpu(1, arch="sm_80"), gpu(2, arch="sm_90")],
    "toolchains": {"host": compiler("/bin/g++", "12.2.0"), "nvcc": compiler("/cuda/bin/nvcc", "V13.0.88")},
}


@pytest.fixture
def planned(tmp_path):
    def make(kernel=(), files=(), node=None, **options):
        bundle = load_pack(tmp_path, [{**KERNEL, **dict(kernel)}], {**FILES, **dict(files)})
        return next(iter(plan(bundle.packs[0]["kernels"], node or facts(), options)), None)

    return make


def changed(path, value):
    node = target = copy.deepcopy(facts())
    *parents, last = path.split(".")
    for parent in parents:
        target = target[parent]
    target[last] = value
    return node


@pytest.mark.parametrize(
    "change",
    [
        {"files": {"csrc/a.cu": "edited"}},
        {"files": {"csrc/include/a.h": "edited"}},
        {"kernel": {"flags": ["-DX"]}},
        {"kernel": {"link_flags": {"corex": ["-lm"]}}},
        {"kernel": {"env": {"CPATH": "/opt"}}},
        {"kernel": {"dest": "vllm/_other.so"}},
        {"arch": "ivcore11"},
        {"node": changed("toolchains.corex.version", "clang version 18.1.0")},
        {"node": changed("corex.version", "4.4.0")},
        {"node": changed("torch.version", "2.1.1")},
        {"node": changed("torch.cxx11_abi", True)},
        {"node": changed("python.abi", "cpython-311-x86_64-linux-gnu")},
        {"node": changed("machine.libc", "glibc 2.35")},
        {"node": changed("machine.arch", "aarch64")},
    ],
)
def test_what_changes_the_key(planned, change):
    assert planned()["key"] != planned(**change)["key"]


@pytest.mark.parametrize(
    "change",
    [
        {"files": {"wrapper.py": "edited"}},
        {"kernel": {"flags": {"nvcc": ["-DX"]}}},
        {"kernel": {"exports": ["f"], "self_test": "vllm.test", "name": "renamed"}},
        {"jobs": "3"},
        {"node": facts(gpus=[]), "arch": "ivcore10"},
        {"node": changed("toolchains.corex.path", "/opt/corex/bin/clang++")},
        {"node": changed("torch.path", "/elsewhere/torch")},
        {"node": changed("machine.cpu_features", "bbbb")},
    ],
)
def test_what_leaves_the_key(planned, change):
    assert planned()["key"] == planned(**change)["key"]


@pytest.mark.parametrize(
    "kernel",
    [
        {"flags": ["-march=native"]},
        {"flags": ["-Xcompiler=-O2,-mcpu=native"]},
        {
            **dict.fromkeys(("sources", "headers", "dest")),
            "command": "make",
            "inputs": ["csrc"],
            "outputs": [{"src": "a.so", "dest": "vllm/"}],
        },
    ],
)
def test_a_binary_that_may_be_tuned_to_a_cpu_stays_with_that_cpu(tmp_path, kernel):
    entry = {key: value for key, value in {**KERNEL, **kernel}.items() if value is not None}
    kernels = load_pack(tmp_path, [entry], FILES).packs[0]["kernels"]
    assert plan(kernels, facts(), {})[0]["key"] != plan(kernels, changed("machine.cpu_features", "b"), {})[0]["key"]


def test_corex_command_lines(planned):
    (device, host), (link,) = planned(kernel={"flags": ["-O1"]})["stages"]
    assert device[0] == host[0] == link[0] == "/usr/local/corex/bin/clang++"
    assert {"--cuda-path=/usr/local/corex", "--cuda-gpu-arch=ivcore10", "--no-cuda-version-check"} <= set(device)
    assert {"-D_GLIBCXX_USE_CXX11_ABI=0", "-DTORCH_EXTENSION_NAME=_example", "-I./csrc/include"} <= set(host)
    assert not any(flag.startswith("--cuda") for flag in host)
    assert device.index("-O1") > device.index("-O3")
    assert "-rpath -Xlinker /site/torch/lib" in " ".join(link)
    assert "-rpath -Xlinker /usr/local/corex/lib64" in " ".join(link)


def test_two_architectures_in_one_node_are_both_built(planned):
    result = planned(node=facts(**NVIDIA))
    assert [flag for flag in result["stages"][0][0] if flag.startswith("-gencode")] == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=sm_90",
    ]
    assert result["env"]["TORCH_CUDA_ARCH_LIST"] == "8.0;9.0"


@pytest.mark.parametrize("arch", ["sm_90a, sm_120", "12.0;9.0a", [120, "90a"], ["sm_90a", 12.0]])
def test_spellings_of_an_architecture(planned, arch):
    assert planned(node=facts(**NVIDIA), arch=arch)["arch"] == ["sm_120", "sm_90a"]


def test_an_entry_for_another_toolchain_is_dropped(planned):
    assert planned(kernel={"toolchain": ["nvcc", "host"]}) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node": facts(gpus=[])}, "shows no GPU. Set vllm_kernel_arch .* such as ivcore10"),
        ({"node": facts(gpus=[gpu(), gpu(1, name="New", arch=None)])}, "New is not known. Set vllm_kernel_arch"),
        ({"arch": "sm_90"}, "'sm_90', which the corex toolchain does not know"),
        ({"toolchain": "gcc"}, "Choose one of host, nvcc, corex"),
        ({"toolchain": "nvcc", "arch": "9.0"}, "no nvcc compiler. Install the CUDA toolkit"),
        ({"toolchain": "host"}, r"cannot compile \.cu files"),
        ({"jobs": -1}, "vllm_build_jobs is -1"),
        ({"node": changed("toolchains.corex.error", "it crashed")}, "it crashed"),
        ({"node": changed("python.has_headers", False)}, "Python.h is not in"),
        ({"node": facts(torch=None)}, "finds no torch"),
        ({"node": changed("torch.cxx11_abi", None)}, "does not show torch's"),
    ],
)
def test_refusals(planned, change, message):
    with pytest.raises(FleetError, match=message):
        planned(**change)


def test_an_optional_kernel_is_tried_again_once_it_can_be_built(planned):
    blocked = planned(kernel={"optional": True}, node=changed("python.has_headers", False))
    assert "Python.h" in blocked["obstacle"]
    others = [planned(kernel={"optional": True}, node=node)["key"] for node in (facts(), facts(ninja="/bin/ninja"))]
    assert len({blocked["key"], *others}) == 3
