"""Several installs, editable ones, hard links and bytecode."""

import os
import py_compile
import subprocess
import venv

import pytest

from tests.support.pack_files import refusal, write_files
from tests.support.patch_node import Node, delete, edit, install, put, snapshot

pytestmark = pytest.mark.slow


def imported(node, expression="vllm.a.A", **env):
    command = [node.python, "-c", f"import vllm.a; print({expression})"]
    env = {"PYTHONPATH": os.pathsep.join(map(str, node.path)), **env}
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, check=False).stdout.strip()


@pytest.fixture
def second(node):
    node.path.append(node.folder / "second")
    install(node.path[1], "vllm", "1.0", node.files)
    return node.path[1]


def test_each_real_root_is_patched_once(node, second):
    (node.folder / "alias").symlink_to(node.site)
    node.path.insert(0, node.folder / "alias")
    result = node.patch(node.pack(edit("vllm/a.py", "1", "1 + 1"), put("fresh/x.py", "")))
    assert result["roots"] == sorted(map(str, (node.site / "fresh", node.site / "vllm", second / "vllm")))
    assert node.read("vllm/a.py") == (second / "vllm/a.py").read_text() == "A = 1 + 1\n"


def test_one_root_that_fails_its_pin_stops_all(node, second):
    install(second, "vllm", "0.9", {**node.files, "vllm/a.py": "A = 1  # older\n"})
    pack = node.pack(edit("vllm/a.py", "1", "2"))
    assert str(second) in refusal(node.patch, pack)
    assert node.read("vllm/a.py") == "A = 1\n"
    assert node.patch(pack, roots="active")["roots"] == [str(node.site / "vllm")]


def test_a_root_that_is_left_out_gets_its_originals_back(node, second):
    pack, before = node.pack(edit("vllm/a.py", "1", "2")), snapshot(second)
    node.patch(pack)
    node.patch(pack, roots="active")
    assert snapshot(second) == before and imported(node) == "2"


def test_a_package_in_the_working_directory_is_no_root(node, monkeypatch):
    monkeypatch.chdir(write_files(node.folder / "work", node.files))
    assert node.patch(node.pack(edit("vllm/a.py", "1", "2")))["roots"] == [str(node.site / "vllm")]


def test_one_store_serves_two_environments(node):
    other = Node(node.folder / "other", node.python, node.files)
    other.state = node.state
    other.patch(other.pack(edit("vllm/a.py", "1", "2")))
    for number in range(3):
        node.patch(node.pack(put("vllm/b.py", str(number))), keep_releases=1)
    node.patch(keep_releases=1)
    assert other.read("vllm/a.py") == "A = 2\n"
    other.patch()
    assert other.read("vllm/a.py") == "A = 1\n"


FINDER = """
import importlib.util, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {init!r}) if name == "vllm" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("style", ["path", "finder"])
def test_an_editable_install(tmp_path, style):
    venv.create(tmp_path / "venv", symlinks=True)
    node = Node(tmp_path, tmp_path / "venv/bin/python")
    node.files = {"vllm/__init__.py": "", "vllm/a.py": "A = 1\n"}
    checkout = write_files(tmp_path / "checkout", node.files)

    def install_editable(version):
        files = {
            "vllm.pth": f"{checkout}\n" if style == "path" else "import vllm_finder\n",
            "vllm_finder.py": FINDER.format(init=str(checkout / "vllm/__init__.py")),
            f"vllm-{version}.dist-info/direct_url.json": '{"dir_info": {"editable": true}}',
        }
        install(next(tmp_path.glob("venv/lib/*/site-packages")), "vllm", version, files)

    install_editable("1.0")
    before = snapshot(checkout)
    steps = edit("vllm/a.py", "1", "__import__('fresh').F"), put("fresh.py", "F = 2")
    node.patch(node.pack(*steps, requires={"packages": {"vllm": "==1.0"}}))
    assert imported(node, PYTHONDONTWRITEBYTECODE="1") == "2"
    install_editable("1.1.dev3")  # a new version, and the patched files stay where they are
    node.patch()
    assert snapshot(checkout) == before


def test_other_hard_links_keep_their_bytes_and_modes(node):
    cache = write_files(node.folder / "cache", {})
    for name in ("a.py", "b.py"):
        os.link(node.site / "vllm" / name, cache / name)
    before = snapshot(cache)
    node.patch(node.pack(edit("vllm/a.py", "1", "2"), put("vllm/b.py", "B = 1\n", mode="0700")))
    assert snapshot(cache) == before
    (cache / "a.py").write_text("the cache is rewritten in place")
    node.patch()
    assert node.read("vllm/a.py") == "A = 1\n"


@pytest.mark.parametrize("where", ["beside", "optimised", "prefix"])
def test_no_bytecode_of_the_previous_content_runs(node, where):
    env = {"beside": {}, "optimised": {"PYTHONOPTIMIZE": "2"}, "prefix": {"PYTHONPYCACHEPREFIX": str(node.folder)}}[
        where
    ]
    seen = [imported(node, **env)]
    for packs in ([node.pack(edit("vllm/a.py", "1", "2"))], [node.pack(edit("vllm/a.py", "1", "3"))], []):
        node.patch(*packs)  # same size, and within the same second
        seen.append(imported(node, **env))
    assert seen == ["1", "2", "3", "1"]


def test_unchecked_and_sourceless_bytecode_goes_too(node):
    source = node.site / "vllm/a.py"
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    py_compile.compile(source, source.with_suffix(".pyc"))
    node.patch(node.pack(edit("vllm/a.py", "1", "2")))
    assert imported(node) == "2"
    node.patch(node.pack(delete("vllm/a.py")))
    assert imported(node) == ""


def test_a_removed_package_leaves_no_folder_to_import(node):
    node.patch(node.pack(put("fresh/__init__.py", ""), put("fresh/sub/x.py", "")))
    assert imported(node, "__import__('fresh.sub.x').__name__") == "fresh"
    node.patch()
    assert not (node.site / "fresh").exists()
