"""The key's guard and the workers' ports, around real uvicorn and torch."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._launcher import launcher_files
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import secrets
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import exposure

from tests.support.fleet import free_port
from tests.support.guarded import KEY, serving
from tools.layout import VENDOR_PYTHON

pytestmark = pytest.mark.slow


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
        posts = "POST /hold, POST /sleep, POST /stream, POST /v1/completions"
        assert f"do not ask for it: GET /health_generate, GET /v1/models, {posts}. " in problem
        assert server.ask("GET", "/health") == (200, [])


def test_without_a_key_nothing_is_closed(tmp_path):
    with serving(tmp_path, key="") as server:
        assert server.ask("POST", "/sleep")[0] == 200


def test_each_key_of_a_list_works_and_vllm_sees_the_one_that_it_knows(tmp_path):
    (tmp_path / "let-go").touch()
    with serving(tmp_path, key=[KEY, "another one"]) as server:
        for key in (KEY, "another one"):
            assert server.ask("POST", "/hold", f"Bearer {key}") == (200, f"Bearer {KEY}")
        assert server.ask("POST", "/hold", f"Bearer {[KEY, 'another one']}")[0] == 401
        (problem,) = exposure.key_problems(server.described, [KEY, "another one", "third"], 60)
        assert problem.startswith("The server refuses key 3 ")


WORKER = """
import json, sys, psutil, torch, torch.distributed as dist
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", world_size=1, rank=0)
dist.all_reduce(torch.ones(1))
shared = dist.TCPStore("127.0.0.1", int(sys.argv[1]), 1, True, multi_tenant=True)
anywhere = dist.TCPStore(host_name="localhost", port=0, is_master=True, wait_for_workers=False)
anywhere.set("key", "value")
assert dist.TCPStore("127.0.0.1", anywhere.port).get("key") == b"value"
print(json.dumps([each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]))
"""


def test_torch_listens_only_on_loopback_in_a_server_of_one_machine(tmp_path):
    store = Store(str(tmp_path))
    launcher_files.install(store, "python3")
    env = {"PYTHONPATH": store.path("witness"), "VLLM_HOST_IP": "127.0.0.1"}
    addresses = json.loads(subprocess.check_output([VENDOR_PYTHON, "-c", WORKER, str(free_port())], env=env))
    assert len(addresses) >= 3
    assert set(addresses) == {"127.0.0.1"}


def test_the_guard_follows_a_change_of_keys_and_vllms_own_does_not_stay_valid(tmp_path):
    with serving(tmp_path) as server:
        (tmp_path / "let-go").touch()
        env = secrets.unseal(secrets.seal({"api_key": ["new", "newer"]}))
        assert secrets.can_follow(server.store, SimpleNamespace(is_headless=False), env)
        secrets.save(server.store, env, None)
        for __ in ("with its file", "once that is lost"):
            assert server.ask("POST", "/hold", "Bearer newer") == (200, f"Bearer {KEY}")
            assert {server.ask("POST", "/hold", each)[0] for each in (f"Bearer {KEY}", "Bearer ", None)} == {401}
            tmp_path.joinpath(*secrets.GUARDS_KEYS).unlink(missing_ok=True)
