"""Two runs at once."""

import multiprocessing
import os
import signal

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import locks
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.pack_files import refusal
from tests.support.patch_node import put

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

FORK = multiprocessing.get_context("fork")
NAMES = [f"vllm/f{number}.py" for number in range(30)]


def race(*actions):
    """Start all at one moment. Returns each one's result, or its refusal."""
    barrier, results = FORK.Barrier(len(actions)), FORK.Queue()

    def run(action):
        barrier.wait()
        try:
            results.put(action())
        except FleetError as error:
            results.put(str(error))

    runners = [FORK.Process(target=run, args=[action]) for action in actions]
    for runner in runners:
        runner.start()
    for runner in runners:
        runner.join()
    assert [runner.exitcode for runner in runners] == [0] * len(actions)
    return [results.get() for _ in actions]


def test_runs_on_one_store_take_turns(node):
    before = node.snapshot()
    packs = [node.pack(*(put(name, str(number)) for name in ["vllm/a.py", *NAMES])) for number in range(4)]
    assert race(*(lambda pack=pack: node.patch(pack)["changed"] for pack in packs)) == [True] * 4
    assert len({node.read(name) for name in ["vllm/a.py", *NAMES]}) == 1
    node.patch()
    assert node.snapshot() == before


def test_of_two_stores_one_gets_the_root(node):
    def run(name):
        pack = node.pack(*(put(path, name) for path in NAMES))
        return lambda: node.patch(pack, state_dir=str(node.folder / name)) and name

    results = race(run("one"), run("two"))
    [winner] = {node.read(name) for name in NAMES}
    results.remove(winner)
    assert "another store" in results[0] or "changed after they were read" in results[0]


def test_the_lock_holds_and_dies_with_its_holder(node):
    store, held = Store(str(node.state)), FORK.Event()

    def hold():
        with store.locked(create=True):
            held.set()
            signal.pause()

    holder = FORK.Process(target=hold)
    holder.start()
    try:
        held.wait()
        assert "Another run still holds the lock" in refusal(store.locked(create=True, timeout=0.1).__enter__)
    finally:
        os.kill(holder.pid, signal.SIGKILL)
        holder.join()
    assert node.patch(node.pack(put("vllm/n", "")))["changed"]


def test_the_folder_may_vanish_just_before_it_is_locked(node, monkeypatch):
    """A first run that only asks for sources removes the state folder again."""
    locked, removals = locks.locked, [node.state.rmdir]

    def late(path, timeout):
        if removals:
            removals.pop()()
        return locked(path, timeout)

    monkeypatch.setattr(locks, "locked", late)
    assert node.patch(node.pack(put("vllm/n", "")))["changed"] and not removals


def test_a_file_in_the_state_folders_place_is_refused_and_left_alone(node):
    node.state.touch(0o600)
    assert "is a file" in refusal(node.patch) and node.state.stat().st_mode & 0o777 == 0o600
