"""A server in a container, under real Docker and Podman, with the stand-in vLLM."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor.containers import inhabitants, server_name

from tests.support import containers
from tests.support.containers import SITE
from tests.support.fleet import FAKE_VLLM, free_port, is_alive, wait_for
from tests.support.pack_files import sha, write_files, write_pack
from tests.support.played_fleet import PlayedFleet

pytestmark, engine = pytest.mark.slow, containers.engine
TAG, KEY = "localhost/vllm:stable", "k3y-of-the-server"


@pytest.fixture(scope="module")
def image(engine):
    return engine.load(TAG, env=["FROM_THE_IMAGE=yes"], files={"/vllm-workspace/chat.jinja": "{{ messages }}"})


@pytest.fixture
def fleet(fleet_of, engine, image):
    fleet = fleet_of(1, PlayedFleet)
    fleet.node = fleet.hosts["node1"]
    fleet.node.variables = {"vllm_runtime": {"image": TAG}, "vllm_python": None, "vllm_env": {}}
    yield fleet
    fleet.stop()
    assert engine.containers() == []


def results(played):
    return played.results["node1"], "\n".join(played.report)


def deployed(played):
    result, report = results(played)
    assert result == "deployed", report
    return report


def served(engine, path="vllm/__init__.py"):
    (container,) = engine.containers()
    return engine("exec", container, "cat", f"{SITE}/{path}")


def client_pid(node):
    return json.loads((node.state / "process.json").read_text())["main"][0]


def test_an_image_is_patched_verified_reverted_and_left_like_any_runtime(fleet, engine):
    node, on_host = fleet.node, {"vllm_runtime": None, "vllm_python": fleet.node.python, "vllm_env": fleet.node.env}
    deployed(fleet.deploy(1, **on_host))
    assert "image unset -> localhost/vllm:stable" in deployed(fleet.deploy(2))
    assert "RELEASE = '2'" in served(engine) and fleet.version_on_disk("node1") is None

    before, fleet.events = len(engine.calls()), []
    assert results(fleet.deploy(2))[0] == "unchanged"
    assert len(fleet.events) == 1 and not [call for call in engine.calls()[before:] if call.startswith("run ")]

    result, report = results(fleet.deploy(3, "nonsense"))
    assert result == "rolled back", report
    assert "RELEASE = '2'" in served(engine)

    assert results(fleet.play("rollback"))[0] == "restored"
    assert engine.containers() == [] and fleet.versions() == ["1"]
    assert results(fleet.play("remove", **on_host))[0] == "removed"
    assert not node.state.exists() and TAG.partition(":")[0] in engine("images")


def test_the_container_has_what_it_needs_and_no_more(fleet, engine, tmp_path):
    node, blob = fleet.node, write_files(tmp_path / "blobs", {"abc": "{}"}) / "abc"
    (node.model / "generation_config.json").symlink_to("../../blobs/abc")
    tmp_path.chmod(0o755)
    options = ["--label", "team=a b", "-e", "FROM_OPTIONS=yes"]
    variables = {"vllm_runtime": {"image": TAG, "engine": engine.name, "options": options}, "vllm_api_key": KEY}
    deployed(fleet.deploy(1, vllm_secret_env={"HF_TOKEN": "t0ken-of-the-hub"}, **variables))

    (container,) = engine.containers()
    described = engine("inspect", container)
    settings = json.loads(described)[0]
    env = json.loads(node.http("/debug", key=KEY))["env"]
    assert (env["HF_TOKEN"], env["FROM_THE_IMAGE"], env["FROM_OPTIONS"]) == ("t0ken-of-the-hub", "yes", "yes")
    for secret in (KEY, "t0ken-of-the-hub"):
        assert secret not in described + "".join(engine.calls())
    assert settings["Config"]["Labels"]["team"] == "a b"
    assert (settings["HostConfig"]["NetworkMode"], settings["HostConfig"]["Privileged"]) == ("host", False)
    assert settings["HostConfig"]["PidMode"] != "host" and not settings["HostConfig"]["PortBindings"]
    writable = {mount["Destination"] for mount in settings["Mounts"] if mount["RW"]}
    assert writable == {str(node.state / name) for name in ("home", "run")}
    assert engine("exec", container, "cat", node.model / "generation_config.json") == blob.read_text()
    assert "CapEff:\t0000000000000002" in engine("exec", container, "cat", "/proc/1/status")  # to read any model
    assert "secrets.json" not in engine("exec", container, "ls", node.state)


def test_neither_a_kill_of_the_launcher_nor_a_restart_of_the_engine_loses_the_server(fleet, engine):
    node = fleet.node
    deployed(fleet.deploy(1))

    def restart_engine():
        engine.stop()
        engine.start()

    for blow in (lambda: os.kill(client_pid(node), signal.SIGKILL), restart_engine):
        client, before = client_pid(node), engine.containers()
        blow()
        wait_for(lambda: not is_alive(client) and engine.containers() not in ([], before) and node.listens())  # noqa: B023
        assert len(engine.containers()) == 1
    assert results(fleet.deploy(1))[0] == "unchanged"

    session = os.getsid(client_pid(node))
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if Path(f"/proc/{pid}").exists() and is_alive(pid) and os.getsid(pid) == session:
            os.kill(pid, signal.SIGKILL)  # the launcher, and all that could clear up after it
    wait_for(lambda: engine.containers() == [])
    assert not node.listens()


@pytest.mark.parametrize("engine", ["docker"], indirect=True)
def test_the_watchdog_status_and_a_file_of_the_image_work_as_on_the_node(fleet, engine):
    node = fleet.node
    node.variables.update(vllm_hang_timeout=2, vllm_args={"chat_template": "/vllm-workspace/chat.jinja"})
    deployed(fleet.deploy(1))
    result, report = results(fleet.deploy(1, vllm_args={"chat_template": "/vllm-workspace/absent.jinja"}))
    assert result == "failed" and "neither this node nor the image has" in report
    assert "0.6.3" in results(fleet.play("status"))[1]

    client = client_pid(node)
    server = inhabitants(server_name(Store(str(node.state))))[1]
    os.kill(server.pid, signal.SIGSTOP)
    with socket.create_connection(("127.0.0.1", node.port)):  # a client that gets no answer
        wait_for(lambda: not is_alive(client) and not is_alive(server.pid) and node.listens(), 60)
    assert len(engine.containers()) == 1


@pytest.mark.parametrize("engine", ["docker"], indirect=True)
def test_pins_and_an_upgrade_are_read_from_the_image(fleet_of, engine, image, tmp_path):
    """Through ansible-playbook, and so under the oldest Python."""
    fleet = fleet_of(1)
    node = fleet.hosts["node1"]
    node.variables = {"vllm_runtime": {"image": TAG}, "vllm_python": None, "vllm_env": {}}
    pack = write_pack(tmp_path / "fix", [{"append": {"path": "vllm/toy.py", "content": "FIXED = 1\n"}}])
    write_files(node.site, {"vllm/toy.py": "# not the image's\n"})

    checked = fleet.run("upgrade_check", vllm_packs=[str(pack)], vllm_upgrade_to={"image": TAG})
    assert checked.results == {"node1": "to update"}, checked.output
    (pack / "pins.sha256").write_text(f"{'0' * 64}  vllm/toy.py\n")
    assert f"In {SITE}/vllm, these files match no pin" in fleet.run("deploy", "--check", vllm_packs=[str(pack)]).output
    pinned = fleet.run("pin", vllm_packs=[str(pack)])
    assert pinned.status == 0, pinned.output
    assert sha((FAKE_VLLM / "vllm/toy.py").read_bytes()) in (pack / "pins.sha256").read_text()
    assert not (node.state / "images").exists() and engine.containers() == []


@pytest.mark.long
@pytest.mark.parametrize("engine", ["docker"], indirect=True)
def test_two_containers_on_a_machine_form_a_replica_that_restarts_as_one(fleet_of, engine):
    engine.load("localhost/vllm:nodes", files={f"{SITE}/vllm/engine/arg_utils.py": 'FLAGS = ["--nnodes"]\n'})
    fleet, port = fleet_of(2, PlayedFleet), free_port()
    head, rank = fleet.hosts.values()
    for host in (head, rank):
        host.variables = {"vllm_runtime": {"image": "localhost/vllm:nodes"}, "vllm_python": None, "vllm_env": {}}
        host.variables |= {"vllm_replica": "a", "vllm_replica_port": port, "vllm_address": "127.0.0.1"}
        host.variables["vllm_args"] = {"pipeline_parallel_size": 2}
    deployed(fleet.deploy(1))

    before = engine.containers()
    engine("kill", server_name(Store(str(rank.state))))
    wait_for(lambda: len(set(engine.containers()).difference(before)) == 2 and head.listens())
    assert "Paris" in head.http("/v1/completions", {"prompt": "France"})
    assert set(fleet.play("remove").results.values()) == {"removed"} and engine.containers() == []


@pytest.mark.long
@pytest.mark.parametrize("engine", ["podman"], indirect=True)
def test_check_mode_compare_stop_and_start_work_with_an_image(fleet, engine, tmp_path):
    node, packs = fleet.node, {"vllm_packs": [fleet.pack(1)]}
    assert results(fleet.play("deploy", check_mode=True, **packs))[0] == "would change" and not node.state.exists()
    deployed(fleet.play("deploy", **packs))

    quick = {"vllm_compare_rounds": 2, "vllm_load": {"requests": 4}, "vllm_compare_dir": str(tmp_path)}
    result, report = results(
        fleet.play("compare", vllm_variants={"next": {"packs": [fleet.pack(2)]}}, **quick, **packs)
    )
    assert result == "compared", report
    assert "RELEASE = '1'" in served(engine)

    assert results(fleet.play("stop"))[0] == "stopped" and engine.containers() == []
    assert results(fleet.play("start"))[0] == "started" and "RELEASE = '1'" in served(engine)
