"""Real FastAPI and uvicorn, with the witness in place as the launcher would put it."""

import http.client
import json
import socket
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace

from ansible_collections.fleetops.vllm.plugins.module_utils._engine.client import Client
from ansible_collections.fleetops.vllm.plugins.module_utils._launcher import launcher_files
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import secrets
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import exposure

from tests.support.fleet import free_port, wait_for
from tools.layout import VENDOR_PYTHON

KEY = "s3cret-one"
APP = """
import asyncio, os, sys, fastapi, uvicorn
app, calls = fastapi.FastAPI(root_path="/api"), []
for path in ("/health", "/metrics", "/health_generate"):
    app.get(path)(lambda: calls)
app.post("/sleep")(lambda: calls.append("sleep"))
app.delete("/hidden/{name}", include_in_schema=False)(lambda name: calls.append(name))
app.get("/v1/models")(lambda: {"data": [{"id": "model"}]})
@app.post("/hold")
async def hold(request: fastapi.Request):
    calls.append("hold")
    while not os.path.exists("let-go"):
        await asyncio.sleep(0.02)
    return request.headers.get("authorization")
@app.post("/stream")
async def stream():
    async def pieces():
        calls.append("hold")
        while not os.path.exists("let-go"):
            yield " "
            await asyncio.sleep(0.05)
        yield "1"
    return fastapi.responses.StreamingResponse(pieces())
@app.post("/v1/completions")
async def complete():
    await asyncio.sleep(60 * os.path.exists("hang"))
    calls.append("completion")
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

    described = SimpleNamespace(host="127.0.0.1", port=port, args={}, commands={})
    client = Client(described, key)
    env.update(secrets.unseal(secrets.seal({"api_key": key})))
    with subprocess.Popen([VENDOR_PYTHON, "-c", APP, str(port)], env=env, cwd=folder) as child:
        try:
            wait_for(listens)
            yield SimpleNamespace(
                ask=ask,
                described=described,
                pid=child.pid,
                store=store,
                problems=lambda: [*exposure.route_problems(store, client, 60)],
            )
        finally:
            child.kill()
