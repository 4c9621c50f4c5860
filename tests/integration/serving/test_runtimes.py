"""`vllm_runtime`: the collection makes the server's environment from a lock, with real pip and small wheels."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from ansible import constants
from ansible_collections.fleetops.vllm.plugins.module_utils._base import jobs
from ansible_collections.fleetops.vllm.plugins.module_utils._runtime import installing
from ansible_collections.fleetops.vllm.plugins.module_utils._runtime.wheel_cache import WheelCache
from ansible_collections.fleetops.vllm.plugins.module_utils._store import parcels
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import downloads, transfer

from tests.support.fleet import Host, release_pack
from tests.support.nodes import corex_image
from tests.support.pack_files import refusal, sha, write_files, write_pack
from tests.support.patch_node import edit, put, snapshot
from tests.support.played_fleet import PlayedFleet
from tests.support.player import action_plugin, run_module
from tests.support.wheelhouse import Wheelhouse, line

pytestmark = pytest.mark.slow


@pytest.fixture
def house(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DEFAULT_LOCAL_TMP", str(write_files(tmp_path / "run", {})))
    return Wheelhouse(tmp_path)


@pytest.fixture
def bare(node):
    return stripped(node)


def stripped(host):
    """Nothing but Python."""
    shutil.rmtree(host.site)
    host.env.clear()
    return host


def rehearse(node, runtime, *packs):
    return node.rehearse(*packs, vllm_runtime=runtime)


def environments(host):
    return sorted(each for each in host.state.glob("runtimes/*") if each.is_dir())


def served(host):
    """The versions that the running server's interpreter sees."""
    debug = host.debug()
    python = Path(f"/proc/{debug['pid']}/cmdline").read_text().split("\0")[0]
    code = "import importlib.metadata as m; print(*sorted({f'{d.name}={d.version}' for d in m.distributions()}))"
    return subprocess.check_output([python, "-c", code], env=debug["env"], text=True, cwd="/").strip()


def test_an_upgrade_sends_what_differs_and_a_rollback_installs_nothing(fleet_of, house, monkeypatch):
    fleet = fleet_of(2, PlayedFleet)
    first, second = map(stripped, fleet.hosts.values())
    helper, foreign = house.wheel("helper", "1"), line(house.wheel("foreign", "1"), "sys_platform == 'win32'")
    old, new = (house.lock(house.vllm(version), helper, foreign) for version in ("0.6.3", "0.6.4"))
    sent, fetched, send, download = [], [], WheelCache.take, downloads._download
    monkeypatch.setattr(WheelCache, "take", lambda *a: sent.extend(a[2].values()) or send(*a))
    monkeypatch.setattr(downloads, "_download", lambda *a: fetched.extend(each.name for each in a[1]) or download(*a))
    monkeypatch.setattr(transfer, "LARGEST_PARCEL", 1 << 20)

    assert set(fleet.deploy(1, vllm_runtime=old, check_mode=True).results.values()) == {"would change"}
    assert not (first.state.exists() or fetched)
    assert set(fleet.deploy(1, vllm_runtime=old).results.values()) == {"deployed"}
    assert (served(first), fetched) == ("helper=1 vllm=0.6.3", ["vllm", "helper"])
    (environment,) = environments(first)
    made = snapshot(environment)
    assert list(environment.glob("lib/*/site-packages/helper/__pycache__/*.pyc"))
    fleet.events.clear()
    assert set(fleet.deploy(1, vllm_runtime=old).results.values()) == {"unchanged"}
    assert fleet.events == [("node1", "stage"), ("node2", "stage")]

    sent.clear()
    upgrade = fleet.deploy(1, vllm_runtime=new)
    assert "(vLLM 0.6.3 -> 0.6.4)" in upgrade.summary("node2")
    assert (sent, served(second)) == (["vllm-0.6.4-py3-none-any.whl"] * 2, "helper=1 vllm=0.6.4")
    assert "0.6.4" in "\n".join(fleet.play("status").report)

    shutil.rmtree(house.folder / "wheels")
    assert set(fleet.play("rollback").results.values()) == {"restored"}
    assert (served(first), snapshot(environment), len(sent)) == ("helper=1 vllm=0.6.3", made, 2)
    fleet.play("remove")
    assert not first.state.exists()


def test_wheels_go_on_where_they_were_cut_and_a_long_install_says_how_far_it_is(fleet_of, house, monkeypatch):
    fleet = fleet_of(1, PlayedFleet)
    host, runtime = stripped(fleet.hosts["node1"]), house.lock(house.vllm("0.6.3"), house.wheel("helper", "1"))
    monkeypatch.setattr(transfer, "LARGEST_PARCEL", 1 << 20)
    fleet.after = lambda name, what: list(host.state.glob("wheels/*.part")) and fleet.drop_connection()
    assert fleet.deploy(1, vllm_runtime=runtime).failed == ["node1"]
    fleet.after, run_pip, seen = lambda *event: None, installing._run_pip, []

    def slowly(environment, *rest):
        last = Path(environment.folder, "lib/python/site-packages/first-1.dist-info")
        last.mkdir(parents=True)
        time.sleep(0.5)
        shutil.rmtree(last.parents[1])
        run_pip(environment, *rest)

    monkeypatch.setattr(installing, "_run_pip", slowly)
    monkeypatch.setattr(jobs, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr(parcels, "pack", lambda *a, pack=parcels.pack: seen.extend(a[2] or ()) or pack(*a))
    run = fleet.deploy(1, vllm_runtime=runtime, vllm_rehearse_only=True)
    assert (run.failed, seen[0].offset) == ([], 1 << 20)
    assert {"[node1] installing wheel 2 of 2", "[node1] the controller gets wheels 1 to 2 of 2"} <= set(run.lines)


@pytest.mark.long
def test_the_playbooks_pin_and_deploy_a_lock_from_an_index(fleet_of, house):
    fleet = fleet_of(1)
    host, wheel = stripped(fleet.hosts["node1"]), house.vllm("0.6.3")
    index = write_files(house.folder / "simple", {"vllm/index.html": f'<a href="{wheel.as_uri()}">{wheel.name}</a>'})
    pack = write_pack(house.folder / "fix", [edit("vllm/__init__.py", '"Paris"', '"Paris, of course"')])
    variables = {"vllm_runtime": {**house.lock(wheel), "index": index.as_uri()}, "vllm_packs": [str(pack)]}
    assert fleet.run("pin", **variables).results == {"node1": "pinned"}
    assert fleet.run("deploy", **variables).results == {"node1": "deployed"}
    assert "of course" in host.http("/v1/completions", {"prompt": "France"})
    assert [path.name for path in host.state.glob("wheels/*/*")] == ["pip.zip"]


def test_an_environment_and_its_wheels_go_with_their_last_release(bare, house):
    runtime = house.lock(house.vllm("0.6.3"))
    rehearse(bare, runtime)
    (environment,) = environments(bare)
    in_place = {
        "python": str(environment / "bin/python"),
        "packs": [str(write_pack(bare.folder / "p", [put("x.py", "")]))],
    }
    patch = action_plugin("patch", bare.folder, run_module)
    assert "never changed in place" in refusal(patch.act, {**in_place, "state_dir": str(bare.state)})
    (next(environment.glob("lib/*/site-packages")) / "extra-1.dist-info").mkdir()
    assert "was changed by hand" in refusal(rehearse, bare, runtime)

    other = Host(bare.folder / "vendor")
    bare.env.update(other.env)
    for __ in range(3):  # as many as may be staged
        bare.rehearse(bare.pack())
    assert environments(bare) == list(bare.state.glob("wheels/*")) == []


def test_an_install_that_is_killed_is_never_used(bare, house, monkeypatch):
    runtime, run_pip = house.lock(house.vllm("0.6.3")), installing._run_pip

    def killed(environment, *rest):
        run_pip(environment, *rest)
        next(Path(environment.folder).glob("lib/*/site-packages/vllm/__init__.py")).write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patched:
        patched.setattr(installing, "_run_pip", killed)
        assert "was killed" in refusal(rehearse, bare, runtime)
    next(bare.state.glob("wheels/*/vllm*")).write_text("cut off by a power cut")
    assert rehearse(bare, runtime, release_pack(bare.folder / "release"))["result"] == "rehearsed"

    # The platform's PYTHONPATH does not hide the environment, and the user's own may not.
    bare.env["COREX_HOME"] = str(corex_image(bare.folder, tools=()))
    assert bare.predict(vllm_runtime=runtime)["result"] == "would change"
    bare.env.update(Host(bare.folder / "vendor").env)
    assert "not those of vllm_runtime" in refusal(rehearse, bare, runtime)


@pytest.mark.parametrize(
    ("tag", "entry", "expected"),
    [
        ("py3-none-any", lambda wheel: f"helper==1 --hash=sha256:{sha('other')}", "a hash that the lock does not list"),
        ("py3-none-manylinux2014_s390x", line, "No wheel of a package was found for this node's platform"),
        ("cp27-cp27m-linux_x86_64", lambda w: f"{w} --hash=sha256:{sha(w.read_bytes())}", "for another platform"),
    ],
)
def test_a_wheel_that_is_not_the_locks_or_the_nodes_is_refused(bare, house, tag, entry, expected):
    message = refusal(rehearse, bare, house.lock(house.vllm("0.6.3"), entry(house.wheel("helper", "1", tag=tag))))
    assert expected in message and "helper" in message
    assert f"Python {sys.version_info.major}.{sys.version_info.minor} on " in message
    assert not bare.state.exists()


def test_an_install_from_an_index_that_fills_the_disk_is_taken_back(bare, house, monkeypatch):
    wheel = house.vllm("0.6.3")
    index = write_files(house.folder / "simple", {"vllm/index.html": f'<a href="{wheel.as_uri()}">{wheel.name}</a>'})

    def usage(path):
        return SimpleNamespace(free=(1 if environments(bare) else 1024) << 20)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert "would take 1023 MiB" in refusal(rehearse, bare, {**house.lock(wheel), "index": index.as_uri()})
    assert environments(bare) == []


def test_a_disk_without_room_is_refused_and_remove_takes_the_wheels(fleet_of, house, monkeypatch):
    fleet = fleet_of(1, PlayedFleet)
    host, runtime = stripped(fleet.hosts["node1"]), house.lock(house.vllm("0.6.3"))
    room = iter([1 << 20, 1 << 40])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=next(room, 1 << 20)))
    for what in ("the wheels", "the environment"):
        assert f"has 1 MiB free, and {what} would take" in fleet.deploy(1, vllm_runtime=runtime).summary("node1")
    assert environments(host) == []
    assert fleet.play("remove").results == {"node1": "removed"}
    assert not host.state.exists()
