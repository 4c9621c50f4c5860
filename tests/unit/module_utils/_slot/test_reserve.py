"""The space that lets a node with a full disk revert."""

import errno
import os
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import reserve
from ansible_collections.fleetops.vllm.plugins.module_utils._slot.slot import Slot
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.pack_files import refusal, write_files


@pytest.fixture
def slot(tmp_path):
    store = Store(str(tmp_path))
    store.save(store.load())
    return Slot(store)


def test_a_disk_without_room_for_a_revert_is_refused(slot, monkeypatch):
    def full(*__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    message = refusal(reserve.set_aside, slot, SimpleNamespace(files=[]))
    assert "4 MiB" in message and "(No space left on device), so nothing was stopped" in message


@pytest.mark.parametrize(("comfortable", "left"), [(0, {"home/caches/a/it", "run/it"}), (1 << 70, set())])
def test_only_a_full_disk_costs_what_the_server_can_make_again(slot, tmp_path, monkeypatch, comfortable, left):
    write_files(tmp_path, dict.fromkeys([reserve.FILE, "home/caches/a/it", "run/it", "home/own", "blobs/it"], ""))
    monkeypatch.setattr(reserve, "COMFORTABLE", comfortable)
    reserve.use(slot)
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert found == {"state.json", "home/own", "blobs/it", *left}
