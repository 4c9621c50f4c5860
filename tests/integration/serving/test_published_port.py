"""A container that was started with -p, behind its engine's own firewall rules, in a network of the test's own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import ports

from tests.support import containers
from tests.support.fleet import wait_for
from tests.support.played_fleet import PlayedFleet

pytestmark = pytest.mark.slow
TAG = "localhost/vllm:mine"


@pytest.fixture
def engine(request, monkeypatch):
    with containers.own_network(), containers.running(request.param, publishes=True) as made:
        monkeypatch.setenv("PATH", made.env["PATH"])
        made.load(TAG)
        yield made


@pytest.fixture
def fleet(engine, tmp_path, monkeypatch):
    fleet = PlayedFleet(tmp_path, 1, monkeypatch)
    yield fleet
    fleet.stop()


@pytest.mark.parametrize(
    ("engine", "has_commands"),
    [
        ("docker", False),
        pytest.param("podman", False, marks=pytest.mark.long),
        pytest.param("docker", True, marks=pytest.mark.long),
    ],
    indirect=["engine"],
)
def test_its_requests_end_before_it_is_stopped(fleet, engine, has_commands):
    node, answers = fleet.hosts["node1"], []
    line = (
        f"run -d --name my-vllm -p 127.0.0.1:{node.port}:8000 -v {node.model}:/model --entrypoint python3 {TAG} "
        "-m vllm.entrypoints.openai.api_server --model /model --host 0.0.0.0 --port 8000"
    )
    engine(*line.replace("run", "run --stop-signal=KILL", 1).split())
    if has_commands:  # and its successor is the node's install
        node.variables = {f"vllm_legacy_{verb}": f"{engine.program} {verb} my-vllm" for verb in ("stop", "start")}
    else:
        node.variables = {
            "vllm_python": None,
            "vllm_env": {},
            "vllm_model": None,
            "vllm_command": f"{engine.name} {line}",
        }

    def is_counted():
        try:
            return node.http("/metrics").endswith(" 1\n")
        except OSError:
            return None

    def ask():
        answers.append(pool.submit(node.http, "/v1/completions", {"max_tokens": 20, "seconds_per_token": 0.3}))
        wait_for(is_counted)
        assert ports.clients(node.port) == set()

    wait_for(lambda: is_counted() is False)
    with ThreadPoolExecutor() as pool:
        fleet.once("before", "node1", "switch", ask)
        played = fleet.deploy(1)
    assert played.results == {"node1": "deployed"}, played.report
    assert json.loads(answers[0].result())["choices"][0]["finish_reason"] == "length"


@pytest.mark.long
@pytest.mark.parametrize("engine", ["docker"], indirect=True)
def test_its_clients_are_not_shut_out_by_a_default(fleet, engine):
    node = fleet.hosts["node1"]
    server = "-m vllm.entrypoints.openai.api_server --model /model --host 0.0.0.0 --port 8000"
    engine(*f"run -d -p {node.port}:8000 -v {node.model}:/model --entrypoint python3 {TAG} {server}".split())
    node.variables = {"vllm_python": None, "vllm_env": {}, "vllm_runtime": {"image": TAG}, "vllm_rehearse_only": True}
    assert "Other machines reach the container" in fleet.deploy(1).data["nodes"]["node1"]["failure"]
    node.variables["vllm_host"] = "127.0.0.1"
    assert fleet.deploy(1).failed == []
