"""What is refused, or only predicted, while the old server keeps serving."""

import shutil
import socket

import pytest

from tests.support.fleet import FAKE_VLLM
from tests.support.pack_files import refusal
from tests.support.patch_node import snapshot


def copy(path, content):
    return {"copy": {"content": content, "dest": path}}


def test_check_mode_on_a_new_node_predicts_and_leaves_nothing(node):
    before = snapshot(node.site)
    staged = node.stage(node.pack(), check_mode=True)
    assert staged["todo"] == ["rehearse", "start", "verify"]
    assert [change["action"] for change in staged["changes"]] == ["replace", "create"]
    assert not node.state.exists()
    assert snapshot(node.site) == before
    assert node.stage(node.folder.joinpath("packs/1/release").as_posix())["release"] == staged["release"]


@pytest.mark.parametrize(
    ("keys", "server", "expected"),
    [
        ({}, {"args": {"no_such_flag": 1}}, "unrecognized arguments: --no-such-flag 1"),
        ({}, {"args": {"max_model_len": "long"}}, "invalid int value: 'long'"),
        ({"steps": [copy("vllm/unused.py", "def f(:\n")]}, {}, "compiling vllm/unused.py"),
        ({"steps": [copy("vllm/x.py", "import absent\n")], "imports": ["vllm.x"]}, {}, "No module named 'absent'"),
        ({"steps": [copy("vllm/x.py", "import os\nos.abort()\n")], "imports": ["vllm.x"]}, {}, "killed by signal 6"),
    ],
)
def test_rehearsal_catches(node, keys, server, expected):
    before = snapshot(node.site)
    staged = node.stage(node.pack(**keys), server=server)
    assert expected in refusal(node.prepare, staged)
    assert "has not been rehearsed" in refusal(node.step, "started", staged)
    assert snapshot(node.site) == before


@pytest.mark.slow
def test_rehearsal_does_not_see_files_that_the_release_drops(node):
    node.deploy(node.pack(steps=[copy("vllm/old/x.py", ""), copy("helper/__init__.py", "")]))
    message = refusal(node.prepare, node.stage(node.pack(imports=["vllm.old", "helper"])))
    assert "importing vllm.old: ModuleNotFoundError" in message
    assert "importing helper: ModuleNotFoundError" in message


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ({"host": "0.0.0.0"}, "without a key"),
        ({"args": {"api_key": "x", "port": 1}}, "Set vllm_api_key"),
        ({"port": 70000}, "from 1 to 65535"),
        ({"model": None}, "vllm_model is not set"),
        ({"name": "../x"}, "vllm_service_name"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(node, server, expected):
    assert expected in refusal(node.stage, node.pack(), server=server)
    assert not node.state.exists()


def test_a_key_in_the_plain_environment_is_refused(node):
    node.env["VLLM_API_KEY"] = "x"
    assert "Set vllm_api_key instead" in refusal(node.stage, node.pack())


def test_a_vllm_that_ignores_its_host_is_refused_before_it_is_exposed(node):
    (node.site / "vllm/entrypoints/openai/api_server.py").write_text('sock.bind(("", args.port))\n')
    assert "Add honor_host" in refusal(node.stage)


def test_a_stray_process_on_the_port_is_named(node):
    with socket.create_server(("127.0.0.1", node.port)):
        assert f"Port {node.port} is held by py" in refusal(node.stage, node.pack())


@pytest.mark.slow
def test_a_stray_that_takes_the_port_after_the_start_never_passes(node):
    pid = node.start(node.stage(node.pack("slow_start=60")))["pid"]
    with socket.create_server(("127.0.0.1", node.port)):
        assert "which is not this service" in refusal(node.verify, pid=pid)


@pytest.mark.slow
def test_a_node_that_changed_since_staging_keeps_its_server(node):
    node.deploy(node.pack())
    pid = node.debug()["pid"]
    staged = node.stage(node.pack())
    node.prepare(staged)
    shutil.copy(FAKE_VLLM / "vllm/__init__.py", node.site / "vllm")
    assert "nothing was stopped" in refusal(node.step, "started", staged)
    assert node.debug()["pid"] == pid


@pytest.mark.slow
def test_a_newer_state_format_is_refused(node):
    node.stage(node.pack())
    file = node.state / "state.json"
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    for action in (node.stage, node.status):
        assert "Upgrade the collection" in refusal(action)
