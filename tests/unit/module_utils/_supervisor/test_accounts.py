import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor import accounts


def test_two_servers_of_a_machine_create_their_account_once(tmp_path, monkeypatch):
    added = []

    def useradd(argv, *args):
        time.sleep(0.2)
        added.append(argv[-1])

    monkeypatch.setattr(accounts.children, "run_checked", useradd)
    monkeypatch.setattr(accounts, "exists", lambda user: user in added)
    monkeypatch.setattr(accounts, "lookup", lambda server: server.user in added)
    stores = [Store(str(tmp_path / name)) for name in ("left", "right")]
    for name in ("left", "right"):
        (tmp_path / name).mkdir()
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda store: accounts.prepare(store, SimpleNamespace(user="shared")), stores))
    assert added == ["shared"] and sorted(map(accounts.created, stores)) == [[], ["shared"]]
