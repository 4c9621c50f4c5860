"""An image laid out like the BI-V100's takes bi100_script and a compiled kernel, with stand-ins for CoreX and vLLM."""

import json

import pytest

from tests.support import containers
from tests.support.containers import COREX_SITE, SITE
from tests.support.pack_files import write_files, write_pack
from tests.support.patch_node import write_wheel
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow
TAG = "localhost/bi100:3.2.3"
# The habits of the real one: fixed paths, pip, the compiler, the model's folder, and a hook that needs the checkout.
SCRIPT = r"""#!/bin/bash
set -eo pipefail
cd /workspace/qwen3_6_scripts
vllm=/usr/local/corex/lib/python3/dist-packages/vllm
test "$(wc -l < /proc/net/route)" -le 1
pip install --quiet -i https://index.invalid/simple transformers==4.55.3
mkdir -p $vllm/model_executor/models
touch $vllm/_custom_ops.py $vllm/model_executor/models/qwen3_5.py
echo 'ENGINE = "/workspace/ex_engine"' > $vllm/hook.py
ln -s /workspace/ex_engine/notes.txt $vllm/notes.txt
python3 -c 'import sysconfig; print(sysconfig.get_path("include"))' > /tmp/include
/usr/local/corex/bin/clang++ -shared -fPIC -I"$(cat /tmp/include)" ../ex_engine/gdn.cpp -o $vllm/corex_gdn.so
echo '{"patched": true}' > "$MODEL_DIR/tokenizer_config.json"
"""
EXTENSION = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "corex_gdn"};
PyMODINIT_FUNC PyInit_corex_gdn(void) { return PyModule_Create(&definition); }
"""
KERNEL = '#ifdef ARCH_ivcore10\nextern "C" int warp_size() { return 64; }\n#endif\n'
ASK = """import ctypes, importlib.metadata, json, os, transformers, vllm.corex_gdn, vllm.hook
kernel = ctypes.CDLL(os.path.dirname(vllm.__file__) + "/warp.so")
notes = [open(folder + "/notes.txt").read() for folder in (vllm.hook.ENGINE, os.path.dirname(vllm.__file__))]
versions = [transformers.__version__, importlib.metadata.version("transformers")]
models = os.listdir(os.path.dirname(transformers.__file__) + "/models")
print(json.dumps([vllm.__file__, transformers.__file__, versions, sorted(models), kernel.warp_size(), notes]))
"""


@pytest.fixture
def engine(monkeypatch):
    with containers.running("docker") as made:
        monkeypatch.setenv("PATH", made.env["PATH"])
        made.load(TAG, "bi100")
        yield made


@pytest.fixture
def fleet(engine, tmp_path, monkeypatch):
    fleet = PlayedFleet(tmp_path, 1, monkeypatch)
    fleet.hosts["node1"].variables = {"vllm_runtime": {"image": TAG}, "vllm_python": None, "vllm_env": {}}
    yield fleet
    fleet.stop()


def test_the_script_and_a_kernel_reach_the_server_at_the_images_own_paths(fleet, engine, tmp_path):
    node = fleet.hosts["node1"]
    files = {"qwen3_6_scripts/patch_ops.sh": SCRIPT, "ex_engine/gdn.cpp": EXTENSION, "ex_engine/notes.txt": "ours"}
    checkout = write_files(tmp_path / "checkout", files)
    newer = {"transformers/__init__.py": '__version__ = "4.55.3"\n', "transformers/models/__init__.py": ""}
    newer["transformers-4.55.3.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    write_wheel(checkout / "qwen3_6_scripts/wheels", "transformers", "4.55.3", newer)
    kernel = {"name": "warp", "sources": ["warp.cu"], "dest": "vllm/warp.so", "load": "library"}
    own = write_files(
        write_pack(tmp_path / "warp", [], kernels=[{**kernel, "toolchain": "corex"}]), {"warp.cu": KERNEL}
    )
    packs = [{"name": "bi100_script", "payload": str(checkout)}, str(own)]

    played = fleet.play("deploy", vllm_packs=packs)
    assert played.results == {"node1": "deployed"}, "\n".join(played.report)

    (container,) = engine.containers()
    assert json.loads(engine("exec", container, "python3", "-c", ASK)) == [
        "/usr/local/corex/lib/python3/dist-packages/vllm/__init__.py",
        f"{SITE}/transformers/__init__.py",
        ["4.55.3", "4.55.3"],
        ["__init__.py"],
        64,
        ["ours", "ours"],
    ]
    view = node.debug()["argv"][node.debug()["argv"].index("--model") + 1]
    assert json.loads(engine("exec", container, "cat", f"{view}/tokenizer_config.json")) == {"patched": True}
    assert not (node.model / "tokenizer_config.json").exists()
    assert "hook.py" not in engine("run", "--rm", "--network=none", TAG, "ls", f"{COREX_SITE}/vllm")

    before = len(engine.calls())
    assert fleet.play("deploy", vllm_packs=packs).results == {"node1": "unchanged"}
    assert not [call for call in engine.calls()[before:] if call.startswith("run ")]

    write_files(checkout, {"qwen3_6_scripts/patch_ops.sh": SCRIPT + "echo 1 > /usr/local/corex/bin/extra\n"})
    refused = fleet.play("deploy", vllm_packs=packs)
    assert "would lack its write to /usr/local/corex-3.2.3/bin/extra" in "\n".join(refused.report)
    assert engine.containers() == [container]
