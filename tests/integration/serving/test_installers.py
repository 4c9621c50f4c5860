"""Real ansible-playbook makes an environment, whichever pip the controller has and whichever Python the node has."""

import json
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from ansible import constants
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import downloads, lock, pips

from tests.support import clones
from tests.support import downloads as cache
from tests.support.pack_files import refusal, write_files
from tests.support.wheelhouse import Wheelhouse
from tools import python38

pytestmark = pytest.mark.slow
OLD, NEW = (release.version for release in pips.RELEASES)


def controller(folder, pip, ensurepip):
    """An interpreter that sees this one's packages, but for pip."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if package.name.split("-")[0] != "pip":
            (site / package.name).symlink_to(package)
    if pip:
        with zipfile.ZipFile(cache.wheel("pip", pip)) as wheel:
            wheel.extractall(site)
    if not ensurepip:
        hiding = "sys.modules['ensurepip'] = None; sysconfig.get_config_vars().pop('WHEEL_PKG_DIR', None)"
        (site / "hiding.pth").write_text(f"import sys, sysconfig; {hiding}\n")
    return folder / "bin" / "python"


@pytest.mark.parametrize(
    ("pip", "ensurepip", "is_38"),
    [
        pytest.param(NEW, False, False, id="newest"),
        pytest.param(NEW, False, True, id="newest-for-3.8"),
        pytest.param(None, True, True, id="none-for-3.8", marks=pytest.mark.long),
        pytest.param(None, False, False, id="only-on-path", marks=pytest.mark.long),
    ],
)
def test_the_installer_suits_the_node(tmp_path, pip, ensurepip, is_38):
    python = python38.find(install=False) if is_38 else sys.executable
    if python is None:
        pytest.skip(python38.HOW_TO_GET)
    house = Wheelhouse(tmp_path)
    runtime = house.lock(house.wheel("vllm", "1"), house.wheel("pip", "1"))
    options = json.dumps({"vllm_runtime": runtime, "vllm_python": python, "vllm_state_dir": str(tmp_path / "state")})
    play = f"- {{hosts: localhost, gather_facts: false, vars: {options}, tasks: [fleetops.vllm.runtime: {{}}]}}"
    write_files(tmp_path, {"play.yml": play})
    env = {**clones.environment(tmp_path / "home"), "ANSIBLE_COLLECTIONS_PATH": str(clones.ROOT / "collections")}
    ansible = controller(tmp_path / "controller", pip, ensurepip)
    clones.run(ansible, "-m", "ansible", "playbook", "play.yml", cwd=tmp_path, env=env)

    (made,) = tmp_path.glob("state/runtimes/*/bin/python")
    code = "import sys, pip, vllm; print(sys.version_info[1], pip.VERSION, vllm.VERSION)"
    assert subprocess.check_output([made, "-Bc", code], text=True) == f"{8 if is_38 else sys.version_info[1]} 1 1\n"
    assert list(made.parents[1].glob("lib/*/site-packages/vllm/__pycache__/*.pyc"))


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Chooses an installer on a controller that has one pip and no index."""
    monkeypatch.setattr(constants, "DEFAULT_LOCAL_TMP", str(write_files(tmp_path / "run", {})))

    def choose(version, python):
        wheel = cache.wheel("pip", version)
        about = zipfile.Path(wheel, f"pip-{version}.dist-info/METADATA").read_text("utf-8")
        monkeypatch.setattr(pips, "at_hand", lambda: [pips.Pip(wheel, about)])
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
        markers = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": "x86_64"}
        target = downloads.Target(markers, "cp" + python.replace(".", ""), "2.31")
        return downloads.installer(lock.Lock(tmp_path / "lock", [], []), target).path.read_bytes() == wheel.read_bytes()

    return choose


def test_offline_a_pip_that_is_older_than_the_nodes_python_is_tried(offline):
    assert offline(OLD, "3.14")


def test_offline_a_pip_that_cannot_run_on_the_node_is_refused_with_the_way_on(offline):
    message = refusal(offline, NEW, "3.9")
    assert f"node's Python 3.9, and pip {OLD} could not be downloaded" in message and "--find-links" in message


def test_a_controller_without_any_pip_is_told_so(monkeypatch, tmp_path):
    monkeypatch.setattr(pips, "at_hand", list)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "The controller needs pip" in refusal(pips.command)
