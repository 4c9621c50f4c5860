from dataclasses import replace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._router import roster
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.pack_files import refusal, write_files

SETTINGS = roster.Settings("vllm-router", "127.0.0.1", 1, "127.0.0.1", 2, "round_robin", 3, 4, False)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"listen": "0.0.0.0"}, "would listen on 0.0.0.0 without a key"),
        ({"service_name": "../other"}, "vllm_router_service_name is '../other'"),
        ({"metrics_listen": "localhost"}, "vllm_router_metrics_listen is 'localhost'"),
        ({"port": 2}, "are both 2"),
    ],
)
def test_settings_that_are_open_or_unusable_are_refused(changes, said):
    SETTINGS.check(has_key=False)
    assert said in refusal(replace(SETTINGS, **changes).check, has_key=False)


def test_a_roster_that_is_anothers_or_damaged_is_named(tmp_path):
    store = Store(str(tmp_path))
    store.write(roster.Roster("one", SETTINGS, {}), roster.FILE)
    assert "holds the router of one, and not of two" in refusal(roster.read, store, "two")
    write_files(tmp_path, {roster.FILE: "{cut"})
    assert "Delete it and run router.yml" in refusal(roster.read, store, "one")
