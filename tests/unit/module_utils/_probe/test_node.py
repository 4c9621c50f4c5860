import json
import os
import sys

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import compilers, machine, node, platforms

from tests.support.nodes import corex_image, install, program, write

H100 = "echo '0, NVIDIA H100, 81559 MiB, 1 MiB, 0 %, 28, GPU-5c, 580.65.06, 9.0'"


@pytest.fixture(autouse=True)
def without_this_machines_gpus(monkeypatch):
    which = node.shutil.which

    def hiding(name, **options):
        found = which(name, **options)
        return None if name.endswith("smi") and found and found.startswith(("/usr/", "/bin/")) else found

    monkeypatch.setattr(node.shutil, "which", hiding)


def test_a_corex_node(tmp_path):
    corex = corex_image(tmp_path)
    site = corex / "lib64/python3/dist-packages"
    write(site / "vllm/model_executor/models/qwen3_5.py")
    write(corex / "lib64/libcorex_gdn.so")
    write(corex / "release-corex.txt", "Iluvatar CoreX SDK 4.4.0\n")
    program(corex / "bin/nvcc", "echo 10.2.0")
    install(site, "ixformer", "0.4.0")
    second = install(tmp_path / "second", "vllm", "0.6.3")
    path = f"{corex}/lib/python3/dist-packages:{site}:{second.parent}"

    facts = node.observe(sys.executable, {"COREX_HOME": str(corex), "PYTHONPATH": path})

    assert json.loads(json.dumps(facts)) == facts
    assert (facts["platform"], facts["toolchain"], facts["driver"]) == ("corex", "corex", "3.2.1")
    assert [gpu["arch"] for gpu in facts["gpus"]] == ["ivcore10"] * 8
    assert (facts["corex"]["version"], facts["corex"]["libraries"]) == ("4.4.0", ["libcorex_gdn.so"])
    assert sorted(facts["toolchains"]) == ["corex", "host"]
    assert facts["toolchains"]["corex"]["version"] == "clang version 16.0.6"
    assert (facts["packages"]["vllm"], facts["packages"]["ixformer"]) == ("0.6.3+corex.3.2.3", "0.4.0")
    active, other = facts["roots"]["vllm"]
    assert (active["path"], len(active["spellings"])) == (str((site / "vllm").resolve()), 2)
    assert (active["active"], active["model_modules"]) == (True, ["qwen3_5.py"])
    assert (other["path"], other["active"], other["model_modules"]) == (str(second), False, [])
    assert facts["kind"].startswith("corex-ivcore10-")


@pytest.mark.parametrize(("tools", "platform", "toolchain"), [((), "cpu", "host"), (("clang++",), "corex", "corex")])
def test_corex_without_a_gpu_keeps_its_environment(tmp_path, tools, platform, toolchain):
    corex = corex_image(tmp_path, tools)
    facts = node.observe(sys.executable, {"COREX_HOME": str(corex)})
    assert (facts["platform"], facts["toolchain"], facts["gpus"], facts["gpu_error"]) == (platform, toolchain, [], None)
    assert facts["env"]["PYTHONPATH"] == f"{corex}/lib64/python3/dist-packages"
    assert facts["packages"]["vllm"] == "0.6.3+corex.3.2.3"
    assert (facts["corex"]["version"], facts["corex"]["libraries"]) == ("3.2.3", [])


@pytest.mark.parametrize(("cuda", "platform", "toolchain"), [("'12.8'", "nvidia", "nvcc"), ("None", "cpu", "host")])
def test_an_nvidia_gpu_counts_if_torch_can_use_it(tmp_path, cuda, platform, toolchain):
    program(tmp_path / "cuda/bin/nvidia-smi", H100)
    torch = install(tmp_path, "torch", "2.11.0")
    write(torch / "version.py", f"__version__ = '2.11.0+local'\ncuda: Optional[str] = {cuda}\n")
    facts = node.observe(sys.executable, {"CUDA_HOME": str(tmp_path / "cuda"), "PYTHONPATH": str(tmp_path)})
    assert (facts["platform"], facts["toolchain"], facts["gpus"][0]["arch"]) == (platform, toolchain, "sm_90")
    assert facts["torch"]["version"] == "2.11.0+local"


def test_a_compiler_without_a_gpu_is_a_cpu_node(tmp_path):
    program(tmp_path / "bin/nvcc", "echo 'Cuda compilation tools, release 13.0, V13.0.88'")
    facts = node.observe(sys.executable, {"CUDA_HOME": str(tmp_path)})
    assert (facts["platform"], facts["toolchain"]) == ("cpu", "host")
    assert facts["toolchains"]["nvcc"]["path"] == str(tmp_path / "bin/nvcc")


def test_the_service_finds_ninja_beside_its_interpreter(tmp_path):
    ninja = program(tmp_path / "bin/ninja", "")
    python = program(tmp_path / "bin/python", f'exec {sys.executable} "$@"')
    facts = node.observe(str(python), {})
    assert facts["ninja"] == node.shutil.which("ninja", path=facts["env"]["PATH"]) == str(ninja)


def test_a_missing_interpreter_is_named():
    with pytest.raises(FleetError, match=r"/no/python is no executable file\. Set vllm_python"):
        node.observe("/no/python", {})


def test_a_broken_compiler_is_a_finding(tmp_path):
    found = compilers.observe(str(program(tmp_path / "g++", "echo libisl.so.23 is missing; exit 127")), os.environ)
    assert found["version"] is None
    assert "libisl.so.23 is missing" in found["error"]


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        (b"_ZN3c105ErrorC1ENS_14SourceLocationESs", False),
        (b"_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", True),
        (b"_ZNSt7__cxx1112basic_string", None),
    ],
)
def test_torchs_abi_is_read_from_its_library(symbol, expected):
    assert machine.cxx11_abi(b"\0" + symbol + b"\0") is expected


def test_a_microcode_update_leaves_the_cpus_features_alone():
    before = "cpu family\t: 6\ncpu MHz\t\t: 2000\nflags\t\t: sse2 avx2 constant_tsc\n"
    assert (
        machine.cpu_features(before)
        == machine.cpu_features(before.replace("avx2", "avx2 md_clear ibrs"))
        == ["avx2", "sse2"]
    )


def test_a_system_folder_keeps_its_place_on_the_path():
    assert (
        platforms.search_path(["/usr/bin", "/venv/bin"], "/usr/local/bin:/usr/bin")
        == "/venv/bin:/usr/local/bin:/usr/bin"
    )
