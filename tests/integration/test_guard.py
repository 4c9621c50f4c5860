"""The key's guard, put in place by the witness, around real FastAPI and uvicorn."""

import http.client
import json
import socket
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._engine.client import Client
from ansible_collections.fleetops.vllm.plugins.module_utils._health import exposure
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import launcher_files
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.fleet import free_port, wait_for
from tools.layout import VENDOR_PYTHON

pytestmark = pytest.mark.slow

KEY = "s3cret-one"
APP = """
import sys, fastapi, uvicorn
app, calls = fastapi.FastAPI(root_path="/api"), []
for path in ("/health", "/metrics", "/v1/models", "/health_generate"):
    app.get(path)(lambda: calls)
app.post("/sleep")(lambda: calls.append("sleep"))
app.delete("/hidden/{name}", include_in_schema=False)(lambda name: calls.append(name))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
"""


@contextmanager
def serving(folder, witnessed=True, key=KEY):
    store, port = Store(str(folder)), free_port()
    (folder / "run").mkdir()
    launcher_files.install(store, "python3")
    env = {"FLEETOPS_VLLM_RUN_DIR": store.path("run"), "PYTHONPATH": store.path("witness") * witnessed}

    def listens():
        assert child.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def ask(method, path, authorization=None):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(method, path, headers={"Authorization": authorization} if authorization else {})
            answer = connection.getresponse()
            return answer.status, json.load(answer)

    client = Client(SimpleNamespace(host="127.0.0.1", port=port, args={}), key)
    with subprocess.Popen([VENDOR_PYTHON, "-c", APP, str(port)], env={**env, "VLLM_API_KEY": key}) as child:
        try:
            wait_for(listens)
            yield SimpleNamespace(ask=ask, store=store, problems=lambda: [*exposure.route_problems(store, client, 60)])
        finally:
            child.kill()


def test_only_what_reports_answers_without_the_key(tmp_path):
    with serving(tmp_path) as server:
        closed = [("POST", "/sleep"), ("POST", "/api/sleep"), ("GET", "/health_generate"), ("DELETE", "/hidden/a")]
        for authorization in (None, "Bearer wrong", KEY, "Bearer \xe9"):
            assert [server.ask(*route, authorization)[0] for route in closed] == [401] * 4
        assert [server.ask("GET", path) for path in ("/health", "/api/health", "/metrics")] == [(200, [])] * 3
        assert server.problems() == []
        assert ["DELETE", "/hidden/{name}"] in json.loads((tmp_path / "run" / "routes.json").read_text())
        assert [server.ask(*route, f"Bearer {KEY}")[0] for route in closed] == [200] * 4


def test_verify_names_open_routes_without_running_them(tmp_path):
    with serving(tmp_path, witnessed=False) as server:
        (problem,) = server.problems()
        assert "do not ask for it: GET /health_generate, GET /v1/models, POST /sleep. " in problem
        assert server.ask("GET", "/health") == (200, [])


def test_without_a_key_nothing_is_closed(tmp_path):
    with serving(tmp_path, key="") as server:
        assert server.ask("POST", "/sleep")[0] == 200
