"""Views and environments on real file systems, in an image, and under scripts. Needs root."""

import os
import shutil
import signal
import subprocess
import zipfile

import pytest

from tests.support.fleet import FAKE_VLLM, release_pack, wait_for
from tests.support.kernels import ANSWER, LIBRARY
from tests.support.pack_files import write_files, write_pack
from tests.support.patch_node import snapshot
from tests.support.played_fleet import PlayedFleet
from tests.support.wheelhouse import Wheelhouse


@pytest.fixture
def mount():
    made = []

    def tmpfs(folder, size):
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", write_files(folder, {})], check=True)
        made.append(folder)

    yield tmpfs
    for folder in made:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def fleet(tmp_path, monkeypatch, mount):
    fleet = PlayedFleet(tmp_path, 1, monkeypatch)
    yield fleet
    fleet.stop()


def test_a_read_only_install_with_no_free_space_is_served_beside_with_a_kernel(fleet, mount):
    host = fleet.hosts["node1"]
    mount(host.site, "1m")
    shutil.copytree(FAKE_VLLM, host.site, dirs_exist_ok=True)
    subprocess.run(["mount", "-o", "remount,ro", host.site], check=True)
    pack = release_pack(host.folder / "release", files={"a.cpp": ANSWER}, kernels=[LIBRARY])
    variables = {"vllm_packs": [pack], "vllm_toolchain": "host"}
    assert "vllm_install: beside" in fleet.play("deploy", **variables).summary("node1")
    for result in ("deployed", "unchanged"):
        assert fleet.play("deploy", vllm_install="beside", **variables).results == {"node1": result}
    search = host.debug()["env"]["PYTHONPATH"].split(":")
    assert any((host.folder / folder / LIBRARY["dest"]).exists() for folder in search)


def test_an_install_that_fills_the_disk_is_taken_away_and_stops_nothing(fleet, mount):
    host, house = fleet.hosts["node1"], Wheelhouse(fleet.folder)
    mount(host.state, "300m")
    assert fleet.deploy(1).results == {"node1": "deployed"}
    pid, wheel = host.debug()["pid"], house.vllm("0.6.4")
    with zipfile.ZipFile(wheel, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("vllm/large.bin", bytes(320 << 20))
    index = write_files(fleet.folder / "simple", {"vllm/index.html": f'<a href="{wheel.as_uri()}">{wheel.name}</a>'})
    for more, expected in (({}, "the environment would take 320 MiB"), ({"index": index.as_uri()}, "The disk is full")):
        assert expected in fleet.deploy(1, vllm_runtime={**house.lock(wheel), **more}).summary("node1")
        assert (host.debug()["pid"], list(host.state.glob("runtimes/*"))) == (pid, [])


def test_a_bake_installs_the_lock_and_its_launcher_serves(fleet):
    host, house = fleet.hosts["node1"], Wheelhouse(fleet.folder)
    host.env.clear()
    run = fleet.run("bake", vllm_runtime=house.lock(house.vllm("0.6.3")), vllm_packs=[fleet.pack(1)])
    assert run.results == {"node1": "baked"}, run.output
    with subprocess.Popen([host.state / "launcher"], start_new_session=True) as server:
        try:
            wait_for(host.listens)
            assert "Paris" in host.http("/v1/completions", {"prompt": "France"})
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_node_moves_from_its_vendors_install_to_a_lock_with_scripts_and_back(fleet):
    host, house = fleet.hosts["node1"], Wheelhouse(fleet.folder)
    vendors = snapshot(host.site)
    assert fleet.deploy(1).results == {"node1": "deployed"}
    host.env.clear()
    scripts = {
        "a.sh": """echo added > "$(python3 -c 'import vllm; print(vllm.__path__[0])')/added.txt"\n""",
        "b.py": f"open({str(host.model / 'chat_template.jinja')!r}, 'w').write('T')\n",
    }
    pack = write_pack(fleet.folder / "scripts", [{"shell": {"src": "a.sh"}}, {"script": {"src": "b.py"}}], scripts)
    run = fleet.play("deploy", vllm_runtime=house.lock(house.vllm("0.6.4")), vllm_packs=[str(pack)])
    assert run.results == {"node1": "deployed"}, run.report
    assert list(host.state.glob("views/*/packages/vllm/added.txt"))
    assert list(host.state.glob("views/*/model/*/chat_template.jinja"))
    assert not (list(host.state.glob("runtimes/**/added.txt")) or (host.model / "chat_template.jinja").exists())
    assert snapshot(host.site) == vendors
    assert fleet.play("rollback").results == {"node1": "restored"}
    assert fleet.versions() == ["1"]
