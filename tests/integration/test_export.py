"""An export, unpacked over the vendor's files, is the release."""

import compileall
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.plugin_utils._export import contents

from tests.support import exports
from tests.support.fleet import release_pack, wait_for
from tests.support.pack_files import sha, write_files
from tests.support.played_fleet import PlayedFleet
from tests.support.wheelhouse import Wheelhouse
from tools.layout import VENDOR_PYTHON

pytestmark = pytest.mark.slow

KEY = "s3cret-of-the-fleet"
EMPTY = "47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"  # as RECORD spells its SHA-256
OLD = {"vllm/old/deep/a.py": "A = 1\n", "vllm/becomes_folder": "x", "vllm/keep/b.py": "B = 1\n"}
STEPS = [
    {"delete": {"path": "vllm/old"}},
    {"delete": {"path": "vllm/keep/b.py"}},
    {"delete": {"path": "vllm/becomes_folder"}},
    {"copy": {"content": "é" * 5000, "dest": ["vllm/becomes_folder/a b: OK.txt", "fresh/-rf *"]}},
    {"copy": {"content": "", "dest": "fresh/__init__.py", "mode": "0755"}},
]


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    fleet = PlayedFleet(tmp_path, 1, monkeypatch)
    fleet.node = fleet.hosts["node1"]
    fleet.node.variables["vllm_export_dir"] = str(tmp_path / "exports")
    yield fleet
    fleet.stop()


def export(fleet, **variables):
    run = fleet.play("export", **variables)
    assert not run.failed, run.report
    return fleet.folder / "exports" / f"node1-{run.data['nodes']['node1']['release']}"


def tree(site):
    found = (path for path in site.rglob("*") if "__pycache__" not in path.parts and ".fleetops" not in path.name)
    return {str(path.relative_to(site)): path.is_file() and (path.read_bytes(), path.stat().st_mode) for path in found}


def image_of(fleet):
    """A root folder that has the vendor's files where the node has them, with their bytecode."""
    site = shutil.copytree(fleet.node.site, fleet.folder / "image" / fleet.node.site.relative_to("/"))
    compileall.compile_dir(site, quiet=1)
    return fleet.folder / "image", site


@pytest.mark.parametrize("install", ["in_place", "beside"])
def test_it_gives_the_deployed_files_and_fits_no_other_image(fleet, monkeypatch, install):
    monkeypatch.setattr(contents, "CALL_BYTES", 4096)
    write_files(fleet.node.site, {**OLD, "vllm/keep/c.py": ""})
    image, site = image_of(fleet)
    pack = release_pack(fleet.folder / "pack", steps=STEPS)
    with open(f"{pack}/pins.sha256", "a") as pins:
        pins.writelines(f"{sha(content)}  {path}\n" for path, content in OLD.items())
    assert "has no verified release" in fleet.play("export").summary("node1")
    assert fleet.play("deploy", vllm_packs=[pack], vllm_install=install).results == {"node1": "deployed"}
    served = next(fleet.node.state.glob("views/*/packages"), fleet.node.site)
    assert fleet.play("export", check_mode=True).results == {"node1": "would change"}
    assert not (fleet.folder / "exports").exists()
    folder = export(fleet)

    for name in ("vllm/keep/b.py", "vllm-0.6.3.dist-info/METADATA"):
        vendors = (site / name).read_bytes()
        (site / name).write_text("another version")
        before, refused = tree(site), exports.apply(folder, image)
        assert refused.returncode == 1 and name in refused.stderr and tree(site) == before
        (site / name).write_bytes(vendors)
    for __ in range(2):
        assert exports.apply(folder, image).returncode == 0
        assert [tree(site / top) for top in ("vllm", "fresh")] == [tree(served / top) for top in ("vllm", "fresh")]
    assert not [*site.glob("vllm/__pycache__/__init__.*"), *site.glob("vllm/keep/__pycache__/b.*")]
    with tarfile.open(folder / "overlay.tar.gz") as archive:
        assert all(member.isfile() and not member.name.startswith("/") for member in archive)

    assert fleet.play("export").results == {"node1": "unchanged"}
    (folder / "Dockerfile").write_text("FROM mine\n")
    assert "has other content already" in fleet.play("export").summary("node1")
    assert (folder / "Dockerfile").read_text() == "FROM mine\n"


def test_the_command_serves_with_the_same_variables_and_without_the_secrets(fleet):
    odd = {"QUOTED": 'a "b" $HOME \\', "LINES": "one\nFROM two", "HF_TOKEN": "hf_0123456789", "MAX_KEY": "7"}
    fleet.node.env.update(odd, ECHO=f"Bearer {KEY}", https_proxy="http://me:hunter22@127.0.0.1:9")
    fleet.node.variables.update(vllm_api_key=KEY, vllm_secret_env={"OTHER": "another-secret"})
    fleet.deploy(1)
    folder = export(fleet, vllm_api_key=None, vllm_export_image="example.com/vllm:1")
    everything = gzip.decompress((folder / "overlay.tar.gz").read_bytes()) + b"".join(
        file.read_bytes() for file in folder.iterdir()
    )
    assert not [word for word in (KEY, "another-secret", "hf_0123", "hunter22") if word.encode() in everything]
    named = json.loads((folder / "release.json").read_text())["secrets"]
    assert named == ["ECHO", "HF_TOKEN", "OTHER", "VLLM_API_KEY", "https_proxy"]
    assert "ARG BASE=example.com/vllm:1\n" in (folder / "Dockerfile").read_text()
    data = yaml.safe_load((folder / "server.yml").read_text())
    wanted = {entry["name"]: entry["value"] for entry in data["env"]}
    assert [wanted[name] for name in ("QUOTED", "LINES", "MAX_KEY")] == [odd["QUOTED"], odd["LINES"], "7"]

    fleet.play("remove")
    assert exports.apply(folder).returncode == 0
    command, env = exports.container(folder)
    code = "import uvicorn; print(uvicorn.Config.load.__module__)"
    assert subprocess.check_output([VENDOR_PYTHON, "-c", code], env=env, text=True) == "fleetops_vllm_guard\n"
    with subprocess.Popen(command, env=env, cwd=folder, start_new_session=True) as server:
        try:
            wait_for(fleet.node.listens)
            with open(f"/proc/{server.pid}/environ") as stream:
                assert dict(entry.split("=", 1) for entry in stream.read().split("\0")[:-1]) == wanted
            with open(f"/proc/{server.pid}/cmdline") as stream:
                assert stream.read().split("\0")[:-1] == data["command"]
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # with its workers


def test_the_command_reads_the_models_changed_files_and_its_own_weights(fleet):
    steps = [{"copy": {"content": '{"fixed": 1}', "dest": "model:config.json"}}]
    fleet.play("deploy", vllm_packs=[release_pack(fleet.folder / "pack", steps=steps)])
    folder = export(fleet)
    fleet.play("remove")
    assert exports.apply(folder).returncode == 0
    command = yaml.safe_load((folder / "server.yml").read_text())["command"]
    model = Path(command[command.index("--model") + 1])
    assert [(each / "config.json").read_text() for each in (model, fleet.node.model)] == ['{"fixed": 1}', "{}"]
    assert (model / "pytorch_model.bin").samefile(fleet.node.model / "pytorch_model.bin")


def test_a_release_beside_a_scripts_changes_does_not_go_over_the_vendors_image(fleet):
    write_files(fleet.node.site, {"vllm/m.py": "", "vllm-0.6.3.dist-info/RECORD": f"vllm/m.py,sha256={EMPTY},0\n"})
    image, __ = image_of(fleet)
    write_files(fleet.node.site, {"vllm/m.py": "BY_HAND = 1\n"})
    fleet.deploy(1, vllm_install="beside")
    assert "vllm/m.py" in exports.apply(export(fleet), image).stderr


def test_an_image_makes_the_environment_of_a_lock_again(fleet, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    house = Wheelhouse(fleet.folder)
    wheels = [house.vllm("0.6.3"), house.wheel("Other_Name", "2.0")]
    fleet.node.env.clear()
    assert fleet.deploy(1, vllm_runtime=house.lock(*wheels)).results == {"node1": "deployed"}
    folder = export(fleet)
    fleet.play("remove")
    assert f"other-name==2.0 --hash=sha256:{sha(wheels[1].read_bytes())}" in (folder / "requirements.txt").read_text()

    for wheel in wheels:
        shutil.copy(wheel, folder)
    exports.make_environment(folder)
    assert exports.apply(folder).returncode == 0
    command, env = exports.container(folder)
    code = "import vllm, Other_Name; print(vllm.RELEASE, Other_Name.VERSION)"
    assert subprocess.check_output([command[0], "-c", code], env=env, cwd=folder, text=True).endswith("1 2.0\n")


def test_an_image_for_the_network_does_not_start_without_a_key(fleet):
    fleet.deploy(1, vllm_service_manager="baked", vllm_host="0.0.0.0")
    command, env = exports.container(export(fleet))
    harmless = [*command[: command.index(fleet.node.python)], "echo", "started"]
    without, given = (
        subprocess.run(harmless, env={**env, **key}, capture_output=True, text=True, check=False)
        for key in ({}, {"VLLM_API_KEY": KEY})
    )
    assert without.returncode and "VLLM_API_KEY: is not set" in without.stderr and given.stdout == "started\n"


def test_an_earlier_release_is_chosen_and_a_leak_or_damage_is_refused(fleet):
    fleet.node.variables["vllm_api_key"] = KEY
    first = fleet.deploy(1, vllm_label="first").data["nodes"]["node1"]["release"]
    leaking = release_pack(fleet.folder / "pack", steps=[{"copy": {"content": f"K = {KEY!r}", "dest": "vllm/k.py"}}])
    fleet.play("deploy", vllm_packs=[leaking])

    refused = fleet.play("export")
    assert "vllm/k.py has the value of VLLM_API_KEY" in refused.data["nodes"]["node1"]["failure"]
    assert KEY not in str(refused) and not (fleet.folder / "exports").exists()
    assert f"first ({first})" in fleet.play("export", vllm_export_release="frist").summary("node1")
    assert export(fleet, vllm_export_release="first") == export(fleet, vllm_export_release=first)
    assert "an image's name" in fleet.play("export", vllm_export_release=first, vllm_export_image="a\nRUN b").report[0]

    blob = fleet.node.state / "blobs" / sha((fleet.node.site / "vllm/__init__.py").read_bytes())
    blob.write_text("cut")
    assert "damaged copy of" in fleet.play("export", vllm_export_release=first).summary("node1")


def test_a_token_in_an_earlier_collections_record_is_not_exported(fleet):
    fleet.deploy(1, vllm_service_manager="baked")
    (file,) = fleet.node.state.glob(f"releases/{fleet.node.service()['release']}.json")
    record = json.loads(file.read_text())
    record["env"].update(HF_TOKEN="hf_0123456789", HF_ENDPOINT="https://t0ken-alone@127.0.0.1:9")
    file.write_text(json.dumps(record))
    folder = export(fleet)
    assert json.loads((folder / "release.json").read_text())["secrets"] == ["HF_ENDPOINT", "HF_TOKEN"]
    assert not [each for each in folder.iterdir() if b"hf_0123" in each.read_bytes() or b"t0ken" in each.read_bytes()]

    for words in (["--hf-token", "t0ken-of-a-flag"], ["--otlp-traces-endpoint=https://t0ken@127.0.0.1:9"]):
        file.write_text(
            json.dumps({**record, "server": {**record["server"], "argv": record["server"]["argv"] + words}})
        )
        failure = fleet.play("export").data["nodes"]["node1"]["failure"]
        assert f"The flag {words[0].partition('=')[0]} has a token" in failure and "t0ken" not in failure
