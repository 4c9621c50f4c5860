import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels import spec
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import loader

from tests.support.kernels import LIBRARY, load_pack

FILES = {"a.cpp": "source", "a.h": "header"}
OUTPUT = {"src": "a.so", "dest": "vllm/"}
COMMAND = {"name": "own", "command": "make", "inputs": ["a.cpp"], "outputs": [OUTPUT]}


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ({"name": "x"}, "give exactly one of sources, command; found none"),
        ({**LIBRARY, "command": "make"}, "found sources and command"),
        ({**LIBRARY, "flag": []}, "unknown key 'flag'. Did you mean 'flags'"),
        ({**COMMAND, "flags": ["-O2"]}, "unknown key 'flags'"),
        ({**LIBRARY, "flags": {"nvc": []}}, "Did you mean 'nvcc'"),
        ({**LIBRARY, "flags": [3]}, "must be text"),
        ({**LIBRARY, "toolchain": "gcc"}, "'toolchain' cannot be 'gcc'"),
        ({**LIBRARY, "sources": ["a.*"]}, r"a\.h in 'sources' .* under 'headers'"),
        ({**LIBRARY, "sources": ["b.cpp"]}, r"b\.cpp does not exist"),
        ({**LIBRARY, "dest": "vllm/"}, "'dest' is a folder"),
        ({**LIBRARY, "dest": "../x.so"}, "leaves its root"),
        ({**LIBRARY, "dest": "vllm/my-kernel.so", "load": "module"}, "Python cannot import vllm/my-kernel.so"),
        ({**LIBRARY, "load": "none", "exports": ["f"]}, "cannot be checked"),
        ({**LIBRARY, "self_test": "tests/run.py"}, "no module name"),
        ({**COMMAND, "outputs": []}, "'outputs' is missing"),
        ({**COMMAND, "inputs": None}, "'inputs' is missing"),
        ({**COMMAND, "inputs": ["absent"], "optional": True}, "absent does not exist"),
        ({**COMMAND, "outputs": [{**OUTPUT, "src": "/tmp/a.so"}]}, "output 1: '/tmp/a.so' leaves its root"),
        ({**COMMAND, "outputs": [{**OUTPUT, "dest": ["vllm/", "../"]}]}, "output 1: '../' leaves its root"),
    ],
)
def test_mistakes_are_named(tmp_path, kernel, message):
    with pytest.raises(FleetError, match=f"kernel 1.*{message}"):
        load_pack(tmp_path, [kernel], FILES)


def test_two_kernels_share_a_target_only_across_toolchains(tmp_path):
    host, gpu = {**LIBRARY, "toolchain": "host"}, {**LIBRARY, "name": "gpu", "toolchain": ["nvcc", "corex"]}
    assert len(load_pack(tmp_path, [host, gpu], FILES).packs[0]["kernels"]) == 2
    with pytest.raises(FleetError, match=r"kernel 2: an earlier kernel has demo/libexample\.so too"):
        load_pack(tmp_path, [LIBRARY, gpu], FILES)


def test_every_input_is_in_the_bundle(tmp_path):
    bundle = load_pack(tmp_path, [{**LIBRARY, "headers": ["*.h"]}], FILES)
    assert {bundle.sources[sha].name for sha in spec.blobs(bundle.packs[0]["kernels"][0])} == set(FILES)


def test_a_payload_may_lack_what_an_optional_build_reads(tmp_path):
    load_pack(tmp_path / "pack", [{**COMMAND, "optional": True}], FILES)
    (tmp_path / "checkout").mkdir()
    bundle = loader.load([{"path": str(tmp_path / "pack"), "payload": str(tmp_path / "checkout")}], str, str)
    assert bundle.packs[0]["kernels"] == []
    assert "the optional kernel own is left out" in bundle.warnings[0]
    assert "a.cpp does not exist" in bundle.warnings[0]
