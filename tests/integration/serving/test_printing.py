"""What a run prints under Ansible's default callback, as from an installed collection."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fleet import release_pack
from tests.support.played_fleet import PlayedFleet
from tools import environments


def printed(fleet, playbook, **variables):
    options = fleet.options()
    options["env"] |= {"ANSIBLE_STDOUT_CALLBACK": "default", "ANSIBLE_SHOW_CUSTOM_STATS": "false"}
    options["env"]["TMPDIR"] = str(fleet.folder)
    return subprocess.run(fleet.command(playbook, **variables), check=False, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "core", [None, *(pytest.param(f"core-{age}", marks=pytest.mark.long) for age in ("oldest", "newest"))]
)
def test_a_long_drain_shows_progress_and_a_failure_is_said_once(fleet_of, tmp_path, core):
    fleet = fleet_of(1, PlayedFleet)
    fleet.programs = environments.programs(core) if core else fleet.programs
    node, body = fleet.hosts["node1"], json.dumps({"prompt": "France", "seconds_per_token": 600})
    if core == "core-newest":  # which runs no module on Python 3.8
        node.variables["ansible_python_interpreter"] = sys.executable
    fleet.deploy(1)
    with socket.create_connection(("127.0.0.1", node.port)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        bad = release_pack(tmp_path / "bad", "nonsense", "2")
        output = printed(fleet, "deploy", vllm_packs=[bad], vllm_drain_timeout=13)
    assert "s of at most 13: 1 request still running" in output and "stop cut 1 request" in output, output
    assert not list(Path(fleet.folder).glob("fleetops-vllm-drain-*"))
    assert (output.count("Check known_answer failed"), output.count("The end of its log")) == (1, 1), output
    assert "^ column" not in output and "node1  rolled back" in output
    assert f"Call the model {node.model} at http://127.0.0.1:{node.port}/v1" in output

    output = printed(fleet, "export", vllm_export_release="no-such-label", vllm_export_dir=str(tmp_path / "exports"))
    assert (output.count("no-such-label"), "^ column" in output) == (1, False), output


@pytest.mark.slow
def test_the_router_says_its_failure_once(fleet_of):
    fleet = fleet_of(1)
    for given, why in (
        ({}, "No host names a router"),
        ({"vllm_router_host": "node1", "vllm_router_port": "x"}, 'is "x"'),
    ):
        output = printed(fleet, "router", **given)
        assert (output.count(why), "^ column" in output, "failed=1" in output) == (1, False, True), output


def test_a_failure_that_nodes_share_is_said_for_the_first(trio):
    run = trio.deploy(2, vllm_soak_seconds=-5)
    assert [line.split(maxsplit=2)[2][:20] for line in run.report] == ["vllm_soak_seconds is", *["As on node1."] * 2]


def test_the_address_is_one_that_a_client_can_use(trio):
    shared = {"vllm_args": {"served_model_name": ["chat", "other"]}, "vllm_allow_unauthenticated": True}
    run = trio.deploy(1, vllm_host="0.0.0.0", **shared)
    urls = [f"http://127.0.0.1:{port}/v1" for port in (8000, 8001, 8002)]
    assert run.report[-1] == f"Call the model chat at {', '.join(urls)}"
    assert [(node["model"], node["url"]) for node in run.data["nodes"].values()] == [("chat", url) for url in urls]


def test_what_was_checked_stands_below_the_nodes_line(fleet_of):
    run = fleet_of(1, PlayedFleet).deploy(1)
    assert run.report[0].startswith("node1  deployed") and "Works" not in run.report[0]
    assert run.report[1].startswith("    Works for clients: chats") and "Works for clients" in run.summary("node1")
