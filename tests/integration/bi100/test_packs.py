"""The bi100 packs on real vLLM 0.6.3 files, against a script that patches them in place."""

import os
import shutil
import subprocess
import venv

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels import build, plan
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels.cache import Cache
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import node as probe
from ansible_collections.fleetops.vllm.plugins.module_utils._runtime.runtime import Runtime

from tests.support import bi100
from tests.support.nodes import corex_image
from tests.support.pack_files import load, refusal
from tests.support.patch_node import Node, snapshot
from tools.install import copy_vllm
from tools.layout import CHECKOUT, VENDOR_SITE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not VENDOR_SITE.exists(), reason="needs the vendor's vLLM")]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def pristine_checkout(tmp_path_factory):
    return bi100.write_checkout(tmp_path_factory.mktemp("payload") / "checkout")


@pytest.fixture
def checkout(pristine_checkout, tmp_path):
    return shutil.copytree(pristine_checkout, tmp_path / "checkout", symlinks=True)


def image(folder, python):
    node = Node(folder, python)
    copy_vllm(node.site)
    bi100.write_vendor_packages(node.site, node.site)
    return node


def entry(checkout, name="bi100_qwen36"):
    return {"name": name, "payload": str(checkout)}


def files(node):
    found = snapshot(node.site, markers=False).items()
    return {path: file[:2] for path, file in found if file[0] is not None and not path.endswith(".pyc")}


def run_script(node, checkout, corex):
    env = {"PATH": os.environ["PATH"], "PYTHON": node.python, "PYTHONPATH": str(node.site), "COREX_HOME": str(corex)}
    subprocess.run([checkout / "qwen3_6_scripts/patch_ops.sh"], env=env, check=True, umask=0o022)


def test_files_and_kernels_come_out_as_the_script_leaves_them(tmp_path, python, checkout):
    corex = corex_image(tmp_path, ["clang++"])
    ours, theirs = image(tmp_path / "ours", python), image(tmp_path / "theirs", python)
    before = files(ours)
    ours.patch(entry(checkout))
    bundle, cache = load(entry(checkout)), Cache(str(tmp_path / "cache"))
    facts, built = probe.observe(str(python), {"COREX_HOME": str(corex)}), {}
    for planned in plan.plan(bundle.packs[0]["kernels"], facts, {"arch": "ivcore10"}):
        result = build.build(planned, cache, bundle.sources.get, Runtime(str(python), {"COREX_HOME": str(corex)}))
        for file in result["files"]:
            with open(cache.file(planned["key"], file["sha"]), "rb") as binary:
                built[file["path"]] = (binary.read(), 0o100000 | file["mode"])

    run_script(theirs, checkout, corex)

    assert len(built) == 3
    assert {**files(ours), **built} == files(theirs)
    assert ours.read("vllm/entrypoints/openai/api_server.py").endswith("was here\r\n")
    assert not ours.patch(entry(checkout))["changed"]
    ours.patch()
    assert files(ours) == before


def test_the_other_packs_stack_on_it_and_every_pin_is_needed(tmp_path, python, checkout):
    node = image(tmp_path / "node", python)
    ours = [entry(checkout), entry(checkout, "bi100_corex_modules")]
    before = files(node)
    node.patch(*ours, "honor_host", "hot_path")
    assert "hot_path" in node.read("vllm/_custom_ops.py").partition("the override was here")[2]
    assert "sock.bind((" not in node.read("vllm/entrypoints/openai/api_server.py")
    assert "vllm_qwen3_5 was here" in node.read("vllm/model_executor/models/registry.py")
    assert node.read("vllm/model_executor/models/ex_engine/python/__init__.py") == "# ex_engine/python/__init__.py\n"

    changed = {path for path, file in files(node).items() if before.get(path, file) != file}
    pinned = {path for pack in load(*ours).packs for path in pack["pins"]}
    assert pinned == {path for path in changed if path.startswith("vllm/")}


def test_each_pinned_binary_is_rehearsed_and_a_stray_one_is_named(checkout):
    bundle = load(entry(checkout))
    assert [name for name in bundle.packs[0]["imports"] if "corex_" in name] == [f"vllm.{x}" for x in bi100.PINNED]
    assert [bi100.UNLISTED in warning for warning in bundle.warnings] == [True]


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        (f"{bi100.PREBUILT}/{bi100.PINNED[0]}.so", "corrupt", "SHA256SUMS expects"),
        ("qwen3_6_scripts/vendor_overrides/vllm/core/evictor_v2.py", None, "evictor_v2.py does not exist"),
        ("qwen3_6_scripts/wheels/transformers-4.55.3-py3-none-any.whl", None, "fleetops.vllm.bi100_fetch"),
        ("qwen3_6_scripts/vendor_overrides/vllm/core/block_manager_v2.py", "moved = 1\n", "no line by the override"),
    ],
)
def test_what_the_script_passes_over_is_refused(tmp_path, python, checkout, path, content, message):
    node = image(tmp_path / "node", python)
    before = files(node)
    (checkout / path).write_text(content) if content else (checkout / path).unlink()
    assert message in refusal(node.patch, entry(checkout))
    assert files(node) == before


def test_another_revision_of_the_script_is_refused_but_not_another_line_ending(checkout):
    script = checkout / "qwen3_6_scripts/patch_ops.sh"
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    assert "bi100_script" not in str(load(entry(checkout)).warnings)
    script.write_bytes(script.read_bytes() + b'cp new.py "$vllm"\n')
    assert "List the pack bi100_script" in refusal(load, entry(checkout))


def test_the_script_as_a_step_leaves_what_it_leaves_by_hand(tmp_path, python, checkout):
    corex = corex_image(tmp_path, ["clang++"])
    ours, theirs = image(tmp_path / "ours", python), image(tmp_path / "theirs", python)
    before, env = files(ours), {"PYTHONPATH": str(ours.site), "COREX_HOME": str(corex)}
    ours.patch(entry(checkout, "bi100_script"), env=env)
    assert not ours.patch(entry(checkout, "bi100_script"), env=env)["changed"]

    run_script(theirs, checkout, corex)

    assert files(ours) == files(theirs)
    ours.patch()
    assert files(ours) == before


def test_a_copy_of_the_pack_works_from_inside_the_checkout(checkout):
    own = shutil.copytree(CHECKOUT / "files/packs/bi100_qwen36", checkout / "pack")
    assert load({"path": str(own), "payload": str(checkout)}).packs == load(entry(checkout)).packs


def test_the_inventory_needs_only_the_checkouts_path(checkout):
    variables = yaml.safe_load((CHECKOUT / "inventories/bi100/group_vars/gpu-nodes/main.yml").read_text())
    packs = yaml.safe_load(yaml.safe_dump(variables["vllm_packs"]).replace("{{ bi100_checkout }}", str(checkout)))
    assert [pack["name"] for pack in load(*packs).packs] == ["bi100_script", "honor_host"]
