"""A container that the user has started, and the same line pasted into vllm_command. Real Docker and Podman."""

# ruff: noqa: F401, F811

import json
import socket
import subprocess
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor import hand_started

from tests.support.containers import engine
from tests.support.fleet import wait_for
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow
TAG = "localhost/vllm:mine"


@pytest.fixture(scope="module")
def image(engine):
    return engine.load(TAG)


@pytest.fixture
def fleet(fleet_of, engine, image):
    fleet = fleet_of(1, PlayedFleet)
    fleet.node = fleet.hosts["node1"]
    fleet.node.variables = {"vllm_python": None, "vllm_env": {}, "vllm_model": None}
    yield fleet
    fleet.stop()
    for container in engine.containers():
        engine("rm", "--force", container)


def about(engine):
    return json.loads(engine("container", "inspect", "mine"))[0]


def start_by_hand(fleet, engine, options):
    """The engines of the tests have no bridge, so it has the node's network."""
    node = fleet.node
    line = (
        f"run -d --name mine {options} --network host -v {node.model.parent}:/data -e GREETING=hello "
        f"--entrypoint python3 {TAG} -m vllm.entrypoints.openai.api_server "
        f"--model /data/model --host 127.0.0.1 --port {node.port}"
    )
    engine(*line.split())
    wait_for(node.listens)
    node.variables["vllm_command"] = f"{engine.name} {line}"


def test_it_is_adopted_and_comes_back_after_a_failed_deploy_and_a_rollback(fleet, engine):
    node = fleet.node
    start_by_hand(fleet, engine, "--restart always")

    def state():
        found = about(engine)
        return found["State"]["Running"], found["HostConfig"]["RestartPolicy"]["Name"]

    failed = fleet.deploy(1, "nonsense")
    assert (failed.results, state()) == ({"node1": "rolled back"}, (True, "always")), failed.report
    assert "/data/model" in node.debug()["argv"]

    good = fleet.deploy(2)
    assert (good.results, state()) == ({"node1": "deployed"}, (False, "no")), good.report
    assert (node.debug()["env"]["GREETING"], str(node.model) in node.debug()["argv"]) == ("hello", True)
    assert node.debug()["argv"][-2:] == ["--served-model-name", "/data/model"]
    assert fleet.deploy(2).results == {"node1": "unchanged"}

    back = fleet.play("rollback")
    assert (back.failed, state(), len(engine.containers())) == ([], (True, "always"), 1), back.report


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "said"), [("--rm", "started with --rm"), ("--label PODMAN_SYSTEMD_UNIT=a", "would start it again")]
)
def test_one_that_could_not_be_held_or_brought_back_is_left_running(fleet, engine, options, said):
    start_by_hand(fleet, engine, options)
    before = fleet.node.debug()["pid"], about(engine)["State"]["StartedAt"]
    refused = fleet.deploy(1)
    assert "The container mine has port" in refused.summary("node1") and said in refused.summary("node1")
    assert (fleet.node.debug()["pid"], about(engine)["State"]["StartedAt"]) == before


@pytest.mark.parametrize(
    ("program", "offset", "is_adopted"), [("vllm", 0, True), ("nginx", 0, False), ("vllm", 1, False)]
)
def test_a_published_port_is_adopted_only_from_vllm(program, offset, is_adopted):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        port = proxy.getsockname()[1]
        with subprocess.Popen([program, "-"], executable="cat", stdin=subprocess.PIPE) as first:
            ports = {"8000/tcp": [{"HostIp": "", "HostPort": str(port + offset)}], "9/tcp": None}
            found = {"Id": "c0", "State": {"Pid": first.pid}, "NetworkSettings": {"Ports": ports}}
            found.update(Config={"Labels": None}, HostConfig={"RestartPolicy": {"Name": "no"}, "AutoRemove": False})
            found["Name"], found["Config"]["Image"] = "/mine", TAG
            told = SimpleNamespace(name="docker", program="/a b/docker")
            told.output = lambda *words: "c0" if words[0] == "ps" else json.dumps([found])
            commands = hand_started.container_commands(told, "127.0.0.1", port, 7)
    assert commands == (
        {"stop": "'/a b/docker' stop -t 7 c0", "start": "'/a b/docker' start c0"} if is_adopted else None
    )
