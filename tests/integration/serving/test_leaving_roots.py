"""A root that the service no longer uses is left as the vendor made it."""

import shutil

import pytest

from tests.support.fleet import FAKE_VLLM, release_pack
from tests.support.kernels import ANSWER, LIBRARY
from tests.support.pack_files import write_files, write_pack
from tests.support.patch_node import put, snapshot
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow


def test_when_pythonpath_moves_the_old_install_is_restored_and_forgotten(single):
    host, original = single.node, single.node.folder / "original"
    other = type(host)(original).site
    untouched = snapshot(other)
    with (other / "vllm/__init__.py").open("a") as newer:
        newer.write("# the next version\n")
    pack = write_pack(
        host.folder / "next",
        [{"append": {"path": "vllm/__init__.py", "content": "RELEASE = '2'\n"}}],
        pins={"vllm/__init__.py": (other / "vllm/__init__.py").read_bytes()},
    )
    host.env["PYTHONPATH"] = str(other)
    assert single.play("deploy", vllm_packs=[str(pack)]).results == {"node1": "deployed"}
    assert snapshot(host.site) == untouched
    shutil.rmtree(host.site)
    assert single.play("status").results == {"node1": "ok"}
    assert single.play("deploy", vllm_packs=[str(pack)]).results == {"node1": "unchanged"}


@pytest.mark.parametrize("was_patched", [False, True])
def test_remove_takes_the_folders_of_a_new_package_and_its_kernel(fleet_of, was_patched):
    fleet = fleet_of(1, PlayedFleet)
    host, kernel = fleet.hosts["node1"], {**LIBRARY, "dest": "engine/build/libexample.so"}
    before, host.variables["vllm_toolchain"] = snapshot(host.site), "host"
    if was_patched:  # by a script whose build had failed
        write_files(host.site, {"engine/__init__.py": "", "engine/old/__pycache__/gone.pyc": ""})
        (host.site / "engine/build").mkdir()
        host.variables["vllm_originals"] = str(FAKE_VLLM / "vllm")
    steps = [put("engine/__init__.py", "")]
    pack = release_pack(host.folder / "release", steps=steps, files={"a.cpp": ANSWER}, kernels=[kernel])
    assert fleet.play("deploy", vllm_packs=[pack]).results == {"node1": "deployed"}
    assert (host.site / kernel["dest"]).exists()
    assert fleet.play("remove").results == {"node1": "removed"}
    assert snapshot(host.site) == before
