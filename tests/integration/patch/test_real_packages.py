"""Real releases of vLLM and transformers. The first run downloads them into .local/cache."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import downloads
from tests.support.pack_files import git, refusal, write_files
from tests.support.patch_node import Node, contents, edit, put

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

PREVIOUS, NEWEST = "0.34.0", "0.35.0"


def vllm_node(tmp_path, python, version):
    node = Node(tmp_path, python)
    shutil.copytree(downloads.python_tree("vllm", version), node.site, dirs_exist_ok=True)
    return node


def pinned(node, pack):
    [pins] = node.pins(pack)["pins"].values()
    return write_files(pack, {"pins.sha256": "".join(f"{sha}  {path}\n" for path, [sha] in pins.items())})


def test_the_diff_between_two_releases_applies_and_reverts_exactly(tmp_path, python):
    node = vllm_node(tmp_path, python, PREVIOUS)
    before = node.snapshot()
    sides = [f"{downloads.python_tree('vllm', version).name}/vllm" for version in (PREVIOUS, NEWEST)]
    diff = git(downloads.CACHE, "diff", "--no-index", "-M", *sides, check=False).stdout
    pack = pinned(node, node.pack({"diff": {"src": "x.patch"}}, files={"x.patch": diff}))
    result = node.patch(pack)
    assert {change["action"] for change in result["changes"]} == {"create", "replace", "delete"}
    assert contents(node.site / "vllm") == contents(downloads.CACHE / sides[1])
    node.patch()
    assert node.snapshot() == before


def test_a_pack_applies_to_the_newest_vllm_and_one_for_an_old_vllm_does_not(tmp_path, python):
    node = vllm_node(tmp_path, python, NEWEST)
    before = node.snapshot()
    assert f"is {NEWEST}" in refusal(node.patch, "honor_host")
    steps = (
        put("vllm/hotfix.py", "LIMIT = 7\n"),
        edit("vllm/sampling_params.py", "_SAMPLING_EPS = 1e-5", "_SAMPLING_EPS = 1e-6"),
        {"append": {"path": "vllm/envs.py", "content": "from vllm.hotfix import LIMIT\n"}},
    )
    result = node.patch(pinned(node, node.pack(*steps, requires={"packages": {"vllm": f"=={NEWEST}"}})))
    assert len(result["changes"]) == 3 and "_SAMPLING_EPS = 1e-6" in node.read("vllm/sampling_params.py")
    node.patch()
    assert node.snapshot() == before


def test_a_transformers_wheel_replaces_what_pip_installed(tmp_path, python):
    node = Node(tmp_path, python)
    old, new = (downloads.wheel("transformers", version) for version in ("4.51.3", "4.55.3"))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", node.site, old], check=True)
    before = node.snapshot()
    pack = node.pack({"wheel": {"src": "*.whl"}})
    shutil.copy(new, pack)
    node.patch(pack)
    with zipfile.ZipFile(new) as wheel:
        expected = {name: wheel.read(name) for name in wheel.namelist()}
    found = {path: data for path, data in contents(node.site).items() if data is not None}
    assert {path: data for path, data in found.items() if not path.startswith("bin/")} == expected
    node.patch()
    assert node.snapshot() == before
