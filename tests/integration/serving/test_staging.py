"""What is refused, or only predicted, while the old server keeps serving."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import FAKE_VLLM, wait_for
from tests.support.pack_files import refusal
from tests.support.patch_node import snapshot


def copy(path, content):
    return {"copy": {"content": content, "dest": path}}


def test_check_mode_on_a_new_node_predicts_and_leaves_nothing(node):
    before, pack = snapshot(node.site), node.pack()
    predicted = node.predict(pack)
    assert predicted["result"] == "would change" and predicted["summary"].endswith(", 2 files")
    assert not node.state.exists()
    assert snapshot(node.site) == before
    assert node.rehearse(pack)["summary"].split()[:2] == predicted["summary"].split()[:2]


@pytest.mark.parametrize(
    ("keys", "args", "expected"),
    [
        ({}, {"no_such_flag": 1}, "unrecognized arguments: --no-such-flag 1"),
        ({}, {"max_model_len": "long"}, "invalid int value: 'long'"),
        ({"steps": [copy("vllm/unused.py", "def f(:\n")]}, {}, "compiling vllm/unused.py"),
        ({"steps": [copy("vllm/x.py", "import absent\n")], "imports": ["vllm.x"]}, {}, "No module named 'absent'"),
        ({"steps": [copy("vllm/x.py", "import os\nos.abort()\n")], "imports": ["vllm.x"]}, {}, "killed by signal 6"),
    ],
)
def test_rehearsal_catches(node, keys, args, expected):
    before = snapshot(node.site)
    assert expected in refusal(node.deploy, node.pack(**keys), vllm_args=args)
    assert (snapshot(node.site), node.last["result"], node.listens()) == (before, "failed", False)


@pytest.mark.slow
def test_rehearsal_does_not_see_files_that_the_release_drops(node):
    node.deploy(node.pack(steps=[copy("vllm/old/x.py", ""), copy("helper/__init__.py", "")]))
    message = refusal(node.deploy, node.pack(imports=["vllm.old", "helper"]))
    assert "importing vllm.old: ModuleNotFoundError" in message
    assert "importing helper: ModuleNotFoundError" in message


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"vllm_host": "0.0.0.0"}, "without a key"),
        ({"vllm_args": {"api_key": "x", "port": 1}}, "Set vllm_api_key"),
        ({"vllm_port": 70000}, "from 1 to 65535"),
        ({"vllm_model": None}, "vllm_model is not set"),
        ({"vllm_service_name": "../x"}, "vllm_service_name"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(node, variables, expected):
    assert expected in refusal(node.deploy, node.pack(), **variables)
    assert not node.state.exists()


def test_a_key_in_the_plain_environment_is_refused(node):
    node.env["VLLM_API_KEY"] = "x"
    assert "Set vllm_api_key instead" in refusal(node.deploy, node.pack())


def test_a_vllm_that_ignores_its_host_is_refused_before_it_is_exposed(node):
    (node.site / "vllm/entrypoints/openai/api_server.py").write_text('sock.bind(("", args.port))\n')
    assert "Add honor_host" in refusal(node.deploy)


def test_a_stray_process_on_the_port_is_named(node):
    with socket.create_server(("127.0.0.1", node.port)):
        assert f"Port {node.port} is held by py" in refusal(node.deploy, node.pack())


@pytest.mark.slow
def test_a_stray_that_takes_the_port_after_the_start_never_passes(node):
    def squat():
        wait_for(lambda: node.service().get("phase") == "started")
        return socket.create_server(("127.0.0.1", node.port))

    with ThreadPoolExecutor() as pool:
        stray = pool.submit(squat)
        message = refusal(node.deploy, node.pack("slow_start=60"), vllm_request_timeout=5)
    stray.result().close()
    assert "which is not this service" in message


@pytest.mark.slow
def test_a_node_that_changed_since_staging_keeps_its_server(node):
    node.deploy(node.pack())
    pid = node.debug()["pid"]
    node.once("after", "rehearse", lambda: shutil.copy(FAKE_VLLM / "vllm/__init__.py", node.site / "vllm"))
    assert "nothing was stopped" in refusal(node.deploy, node.pack())
    assert node.debug()["pid"] == pid


@pytest.mark.slow
def test_a_newer_state_format_is_refused(node):
    node.rehearse(node.pack())
    file = node.state / "state.json"
    file.write_text(file.read_text().replace('"format": 1', '"format": 3'))
    for action in (node.deploy, node.status):
        assert "Upgrade the collection" in refusal(action)
