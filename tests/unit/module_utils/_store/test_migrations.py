"""What the released collections stored, as far as files alone tell what it means today."""

import json

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._router.roster import Member, Roster, Settings
from ansible_collections.fleetops.vllm.plugins.module_utils._store import migrations
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import baseline

from tests.support.pack_files import write_files

SETTINGS = Settings("vllm-router", "127.0.0.1", 1, "127.0.0.1", 2, "round_robin", 3, 4, False)


@pytest.mark.parametrize(
    ("written", "is_other"),
    [({"README.md": "new"}, False), ({"model.bin": "longer"}, True), ({"config.json": "[]"}, True), (None, True)],
)
def test_a_model_that_the_first_release_would_not_know_again_has_another_shape(tmp_path, written, is_other):
    shape = digests.of_value([{"model.bin": 3}, digests.of_bytes(b"{}")])
    if written:
        write_files(tmp_path / "model", {"config.json": "{}", "model.bin": "one", **written})
    record = {"format": 1, "server": {"model": str(tmp_path / "model"), "model_id": shape}}
    assert migrations.has_shape(str(tmp_path / "model"), migrations.release(record)["shape"]) is not is_other
    assert "shape" not in migrations.release({**record, "contents": {"model": "known"}})


def test_a_first_baseline_offers_what_it_has_samples_of():
    assert migrations.baseline({"fixed": {"a": {}}, "chat": {}})["offers"] == {baseline.ODDS: True}
    assert migrations.baseline({"chat": {"a": {}}})["offers"] == {baseline.CHAT: True, baseline.CHAT_ODDS: True}
    assert migrations.baseline({"chat": {"a": {}}, "offers": {"it": False}})["offers"] == {"it": False}


@pytest.mark.parametrize(
    ("stored", "members"), [({"a": {"url": "u", "is_out": True}}, {"a": Member("u", True)}), ({"a": 3}, {})]
)
def test_vllm_routers_keys_and_members_are_taken_over_and_its_files_go(tmp_path, stored, members):
    records = {"settings.json": {**vars(SETTINGS), "key": "one\ntwo"}, "members.json": {"members": stored}}
    records["members.json"] |= {"router": "its former name", "revision": 1}
    write_files(tmp_path, {name: json.dumps({"format": 1, **each}) for name, each in records.items()})
    write_files(tmp_path, {"runtimes/a/python": "", "router.json": ""})
    store = Store(str(tmp_path))
    assert migrations.roster(store, Roster, "gate") == Roster("gate", SETTINGS, members, ["one", "two"])
    with pytest.raises(FleetError, match="gate still runs vllm-router"):
        migrations.refuse_former_router(store, "gate")

    migrations.remove_former_router(store)
    migrations.refuse_former_router(store, "gate")
    assert migrations.roster(store, Roster, "gate") is None
    assert [path.name for path in tmp_path.iterdir()] == ["router.json"]
