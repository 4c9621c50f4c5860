"""What others do to a managed root, and what becomes of a lost or missing history."""

import shutil

import pytest

from tests.support.pack_files import refusal, sha, write_files
from tests.support.patch_node import delete, edit, install, put

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def pack(node):
    return node.pack(edit("vllm/a.py", "1", "2"), put("vllm/new/n.py", "n"), delete("vllm/b.py"))


def drift(node, result):
    return {each["path"][len(str(node.site)) + 1 :]: each["kind"] for each in result["drift"]}


def test_a_reinstall_is_shown_and_repaired(node, pack):
    node.patch(pack)
    patched = node.snapshot()
    install(node.site, "vllm", "1.0", node.files)
    result = node.patch(pack)
    assert drift(node, result) == {"vllm/a.py": "reinstalled", "vllm/b.py": "reinstalled"}
    assert result["changed"] and node.snapshot() == patched


@pytest.mark.parametrize("version", ["2.0", "1.0"], ids=["upgrade", "rebuild of the same version"])
def test_old_originals_never_land_on_a_newer_install(node, pack, version):
    node.patch(pack)
    install(node.site, "vllm", version, {**node.files, "vllm/a.py": "A = 100\n", "vllm/b.py": "B = 100\n"})
    assert sha("A = 100\n") in refusal(node.patch, pack)
    assert set(drift(node, node.patch()).values()) == {"upgraded" if version == "2.0" else "reinstalled"}
    assert (node.read("vllm/a.py"), node.read("vllm/b.py")) == ("A = 100\n", "B = 100\n")
    assert not (node.site / "vllm/new").exists()


def test_after_an_upgrade_the_new_files_are_the_originals(node, pack):
    node.patch(pack)
    node.files = {**node.files, "vllm/a.py": "A = 2\n", "vllm/new/n.py": "n"}  # upstream took the patch
    del node.files["vllm/b.py"]
    install(node.site, "vllm", "2.0", node.files)
    upgraded = node.snapshot(markers=False)
    node.patch(node.pack(edit("vllm/a.py", "2", "3")))
    node.patch()
    assert node.snapshot() == upgraded


def test_losing_only_the_metadata_does_not_make_our_files_the_originals(node, pack):
    node.patch(pack)
    shutil.rmtree(node.site / "vllm-1.0.dist-info")
    node.patch()
    assert node.read("vllm/a.py") == "A = 1\n"


def test_a_deleted_file_is_shown_and_repaired(node, pack):
    node.patch(pack)
    patched = node.snapshot()
    (node.site / "vllm/a.py").unlink()
    shutil.rmtree(node.site / "vllm/new")
    assert drift(node, node.patch(pack)) == {"vllm/a.py": "deleted", "vllm/new/n.py": "deleted"}
    assert node.snapshot() == patched


@pytest.mark.parametrize("whole_folder", [False, True])
def test_an_uninstalled_package_is_not_brought_back(node, pack, whole_folder):
    node.patch(pack)
    install(node.site, "vllm", "0", {})
    shutil.rmtree(node.site / "vllm-0.dist-info")
    if whole_folder:
        shutil.rmtree(node.site / "vllm")
    node.patch()
    assert [path for path, (data, *_) in node.snapshot().items() if data is not None] == []


@pytest.mark.parametrize("path", ["vllm/a.py", "vllm/new/n.py", "vllm/b.py"])
def test_a_hand_edit_is_overwritten_only_on_request_and_kept(node, pack, path):
    node.patch(pack)
    patched = node.snapshot()
    write_files(node.site, {path: "mine"})
    for packs in ([pack], []):
        message = refusal(node.patch, *packs)
        assert "edited by hand" in message and path in message and node.read(path) == "mine"
    result = node.patch(pack, overwrite_edits=True)
    assert drift(node, result) == {path: "edited"} and node.snapshot() == patched
    node.patch(keep_releases=1)
    with open(*result["kept"]) as kept:
        assert kept.read() == "mine"


def test_a_changed_mode_is_repaired(node, pack):
    node.patch(pack)
    patched = node.snapshot()
    (node.site / "vllm/a.py").chmod(0o600)
    assert node.patch(pack)["changed"]
    assert node.snapshot() == patched


def test_a_strangers_file_in_our_folder_survives(node, pack):
    node.patch(pack)
    write_files(node.site, {"vllm/new/theirs": "t"})
    node.patch()
    assert [path.name for path in (node.site / "vllm/new").iterdir()] == ["theirs"]


@pytest.mark.parametrize("path", ["vllm/a.py", "module.py"])
def test_a_lost_state_folder_is_not_a_fresh_node(node, path):
    install(node.site, "module", "1", {"module.py": "A = 1\n"})
    pack = node.pack(edit(path, "1", "2"), pins={path: "A = 1\n"})
    node.patch(pack)
    shutil.rmtree(node.state)
    patched = node.snapshot()
    for packs in ([pack], []):
        assert "was lost" in refusal(node.patch, *packs)
    assert node.snapshot() == patched
    node.patch(originals={**node.files, "module.py": "A = 1\n"})
    assert node.read(path) == "A = 1\n" and node.snapshot() == node.snapshot(markers=False)


def test_a_root_has_one_store(node, pack):
    node.patch(pack)
    message = refusal(node.patch, pack, state_dir=str(node.folder / "other"))
    assert f"another store, with the state folder {node.state}" in message


def test_another_stores_root_does_not_stop_this_one_from_restoring_its_own(node, pack):
    other = str(node.folder / "other")
    node.patch(pack)
    patched = node.snapshot()
    node.patch(node.pack(put("fresh/x.py", "")), state_dir=other)
    assert node.patch(state_dir=other)["changed"] and node.snapshot() == patched
    assert "Left as it is" in node.patch(state_dir=other)["warnings"][0]
    assert "another store" in refusal(node.patch, state_dir=str(node.folder / "mistyped"))


def test_a_node_that_a_script_patched_is_recognised_and_adopted(node, pack):
    pristine = node.snapshot()
    write_files(node.site, {"vllm/a.py": "A = 2\n", "vllm/legacy/x.py": ""})
    message = refusal(node.patch, pack)
    assert "a patch script has run here" in message and message.count("To adopt") == 1
    assert "does not occur" not in message
    assert "not those of" in refusal(node.patch, pack, originals={"vllm/a.py": "A = 1\n"})
    node.patch(pack, originals=node.files)
    assert node.read("vllm/a.py") == "A = 2\n" and not (node.site / "vllm/legacy").exists()
    assert not node.patch(pack, originals=node.files)["changed"]
    node.patch()
    assert node.snapshot() == pristine


def test_five_releases_are_kept_and_every_needed_original(node):
    pristine = node.snapshot()
    ids = [node.patch(node.pack(put("vllm/a.py", f"take {number}")))["release"] for number in range(8)]
    assert {path.stem for path in (node.state / "releases").iterdir()} == set(ids[3:])
    blobs = {path.name for path in (node.state / "blobs").iterdir()}
    assert blobs == {sha("A = 1\n"), *(sha(f"take {number}") for number in range(3, 8))}
    node.patch()
    assert node.snapshot() == pristine


@pytest.mark.parametrize("damage", ["missing", "damaged"])
def test_a_bad_original_in_the_store_never_reaches_the_root(node, pack, damage):
    node.patch(pack)
    patched, blob = node.snapshot(), node.state / "blobs" / sha("A = 1\n")
    blob.unlink() if damage == "missing" else blob.write_text("rot")
    assert f"is {damage}" in refusal(node.patch)
    assert node.snapshot() == patched


@pytest.mark.parametrize("file", ["state/state.json", "site/vllm/.fleetops-vllm.json"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [('{"format": 3}', "Upgrade the collection"), *((text, "damaged") for text in ("", "[]", "null", '{"format": 1}'))],
)
def test_unreadable_records_are_named(node, pack, file, content, expected):
    node.patch(pack)
    (node.folder / file).write_text(content)
    message = refusal(node.patch, pack)
    assert expected in message and file in message
