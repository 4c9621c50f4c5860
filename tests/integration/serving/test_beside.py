"""`vllm_install: beside`: the release's packages live in the state folder, and the vendor's install is only read."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files import mirror

from tests.support.fleet import FAKE_VLLM
from tests.support.pack_files import refusal, sha, write_files
from tests.support.patch_node import contents, delete, install, put, snapshot, write_wheel

SERVER = "vllm/entrypoints/openai/api_server.py"
BESIDE = {"vllm_install": "beside"}


def packages(node):
    return sorted(node.state.glob("views/*/packages"), key=os.path.getmtime)


def as_served(host, code):
    """What `code` prints in the running server's environment."""
    env = {name: value for name, value in host.debug()["env"].items() if name != "FLEETOPS_VLLM_RUN_DIR"}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, cwd="/", check=False)


def version(host):
    return as_served(host, "import vllm; print(vllm.RELEASE, end='')").stdout


def break_in_place(file):
    """As an editor does that keeps the inode. Returns the content that it had."""
    content = file.read_bytes()
    file.write_text("raise SystemExit('broken by hand')\n")
    return content


def with_hard_links(host):
    """Turns the views into those that the collection once made."""
    for view in packages(host):
        (view.parent / "files.json").unlink()
        for file in [each for each in view.glob("vllm/**/*") if each.is_file()]:
            vendors = host.site / file.relative_to(view)
            if vendors.exists() and vendors.read_bytes() == file.read_bytes():
                file.unlink()
                os.link(vendors, file)


def without_room(monkeypatch):
    def no_reflink(*arguments):
        raise OSError

    monkeypatch.setattr(mirror, "fcntl", SimpleNamespace(ioctl=no_reflink))
    full = SimpleNamespace(free=100 << 20, total=1 << 40)
    monkeypatch.setattr(mirror, "shutil", SimpleNamespace(**{**vars(shutil), "disk_usage": lambda path: full}))


def test_releases_share_one_copy_of_an_unchanged_file_and_the_vendor_has_none_of_it(node):
    before = snapshot(node.site)
    for __ in range(2):
        node.rehearse(node.pack(), **BESIDE)
    first, second = packages(node)
    assert (first / SERVER).samefile(second / SERVER) and not (first / SERVER).is_symlink()
    assert (first / SERVER).read_bytes() == (node.site / SERVER).read_bytes()
    assert {file.stat().st_nlink for file in node.site.rglob("*.py")} == {1}
    assert "RELEASE = '1'" in (first / "vllm/__init__.py").read_text()
    assert snapshot(node.site) == before


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_a_change_to_the_vendors_files_reaches_no_kept_release(single, is_old):
    host = single.node
    for number in (2, 3):
        single.deploy(number, **BESIDE)
    if is_old:
        with_hard_links(host)
        pid = host.debug()["pid"]
        assert single.deploy(3, **BESIDE).results == {"node1": "unchanged"}
        assert host.debug()["pid"] == pid
    first, second = kept = packages(host)
    assert (first / SERVER).samefile(second / SERVER)
    before = [contents(view / "vllm") for view in kept]
    break_in_place(host.site / SERVER)
    (host.site / "vllm/stray.py").touch()

    assert single.deploy(3, **BESIDE).results == {"node1": "unchanged"}
    assert single.play("rollback").results == {"node1": "restored"}
    assert (version(host), [contents(view / "vllm") for view in kept]) == ("2", before)


@pytest.mark.slow
def test_a_release_that_never_served_gets_the_vendors_mended_file(single):
    file = single.node.site / SERVER
    single.deploy(2, **BESIDE)
    content = break_in_place(file)
    assert single.deploy(3, **BESIDE).results != {"node1": "deployed"}
    assert version(single.node) == "2"
    file.write_bytes(content)
    assert single.deploy(3, **BESIDE).results == {"node1": "deployed"}


@pytest.mark.slow
def test_a_rollback_mends_a_kept_view(single):
    for number in (2, 3):
        single.deploy(number, **BESIDE)
    older = packages(single.node)[0]
    before = contents(older / "vllm")
    (older / SERVER).unlink()
    (single.node.site / "vllm/stray.py").touch()
    assert single.play("rollback").results == {"node1": "restored"}
    assert contents(older / "vllm") == before


@pytest.mark.slow
def test_an_edit_of_a_views_unchanged_file_is_drift_and_a_new_time_is_not(node):
    pack = node.pack()
    node.deploy(pack, **BESIDE)
    file = packages(node)[0] / SERVER
    os.utime(file, (1, 1))
    assert node.status()["drift"] == []
    content = break_in_place(file)
    assert node.status()["drift"] == [{"path": str(file), "kind": "edited"}]
    assert "edited by hand" in refusal(node.deploy, pack, **BESIDE)
    assert "(files drifted)" in node.deploy(pack, **BESIDE, vllm_overwrite_edits=True)["summary"]
    assert (file.read_bytes(), len(list(node.state.glob("edited/**/api_server.py")))) == (content, 1)


def test_a_view_that_would_fill_the_disk_is_refused_and_takes_no_space(node, monkeypatch):
    without_room(monkeypatch)
    assert "has 100 MiB free" in refusal(node.deploy, node.pack(), **BESIDE)
    assert packages(node) == []


@pytest.mark.slow
def test_without_room_to_replace_hard_links_a_deploy_is_refused_and_a_rollback_works(single, monkeypatch):
    for number in (2, 3):
        single.deploy(number, **BESIDE)
    with_hard_links(single.node)
    without_room(monkeypatch)
    assert "has 100 MiB free" in single.deploy(3, **BESIDE).summary("node1")
    assert single.play("rollback").results == {"node1": "restored"}


def test_the_rehearsal_sees_the_release(node):
    pack = node.pack(steps=[put("vllm/x.py", "import absent\n")], imports=["vllm.x"])
    assert "No module named 'absent'" in refusal(node.deploy, pack, **BESIDE)


@pytest.mark.slow
def test_a_node_moves_beside_and_back_and_reverts_and_rolls_back(single):
    host = single.node
    assert single.deploy(2, **BESIDE).results == {"node1": "deployed"}
    assert (version(host), single.version_on_disk("node1")) == ("2", None)
    assert not list(host.site.rglob(".fleetops*"))
    untouched = snapshot(host.site)
    assert single.deploy(2, **BESIDE).results == {"node1": "unchanged"}
    assert single.deploy(3, "nonsense", **BESIDE).results == {"node1": "rolled back"}
    assert (version(host), snapshot(host.site)) == ("2", untouched)

    assert single.deploy(2).results == {"node1": "deployed"}
    assert single.version_on_disk("node1") == "2"
    assert single.play("rollback").results == {"node1": "restored"}
    assert (version(host), snapshot(host.site)) == ("2", untouched)
    single.play("remove")
    assert (snapshot(host.site), host.state.exists()) == (untouched, False)


@pytest.mark.slow
def test_wheels_new_packages_and_deletions_reach_the_server(node):
    install(node.site, "helper", "1.0", {"helper/__init__.py": "", "helper/old.py": ""})
    install(node.site, "spare", "1.0", {"spare/__init__.py": ""})
    pack = Path(node.pack(steps=[{"wheel": {"src": "*.whl"}}, put("extra.py", ""), delete("spare")]))
    write_wheel(pack, "helper", "2.0", {"helper/__init__.py": "", "helper/new.py": ""})
    with (pack / "pins.sha256").open("a") as pins:
        pins.write(f"{sha('')}  spare/__init__.py\n")
    before = snapshot(node.site)
    node.deploy(str(pack), **BESIDE)
    code = "import extra, helper.new, importlib.metadata as m; print(m.version('helper'))"
    assert as_served(node, code).stdout == "2.0\n"
    for gone in ("helper.old", "spare"):
        assert "ModuleNotFoundError" in as_served(node, f"import {gone}").stderr
    assert snapshot(node.site) == before


@pytest.mark.slow
def test_drift_in_a_view_is_shown_refused_and_repaired(node):
    pack = node.pack()
    node.deploy(pack, **BESIDE)
    file = packages(node)[0] / "vllm/faults.txt"
    file.write_text("# by hand")
    assert node.status()["drift"] == [{"path": str(file), "kind": "edited"}]
    assert "edited by hand" in refusal(node.deploy, pack, **BESIDE)
    assert "(files drifted)" in node.deploy(pack, **BESIDE, vllm_overwrite_edits=True)["summary"]
    assert [copy.read_text() for copy in node.state.glob("edited/**/faults.txt")] == ["# by hand"]

    node.stop()
    shutil.rmtree(node.state / "views")
    assert "was deleted" in node.launcher("serve").stderr
    node.deploy(pack, **BESIDE)
    assert (version(node), node.status()["drift"]) == ("1", [])


@pytest.mark.slow
def test_a_script_patched_install_is_served_from_its_originals_and_left_alone(node):
    write_files(node.site, {"vllm/__init__.py": "raise SystemExit('patched')\n", "vllm/stray.py": ""})
    before = snapshot(node.site)
    node.deploy(node.pack(), **BESIDE, vllm_originals=str(FAKE_VLLM / "vllm"))
    assert version(node) == "1"
    assert "ModuleNotFoundError" in as_served(node, "import vllm.stray").stderr
    assert snapshot(node.site) == before


def test_a_view_goes_with_its_last_release(node):
    for __ in range(5):
        node.rehearse(node.pack(), **BESIDE)
    assert len(packages(node)) == 3  # those that are still staged
