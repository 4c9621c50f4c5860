"""A commit that is killed, runs out of space or loses power leaves wholly the old or wholly the new files."""

import errno
import os
import shutil

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files import session, standalone
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support import faults
from tests.support.pack_files import refusal, write_files
from tests.support.patch_node import MARKER, Node, delete, edit, install, put, snapshot, write_archive

pytestmark = pytest.mark.usefixtures("quick")

FILES = {"vllm/__init__.py": "", "vllm/a.py": "A = 1\n", "vllm/gone/b.py": "B", "vllm/file": "F"}


class Scenario:
    """One change of two roots, with every kind of operation, that can be replayed from the same start."""

    def __init__(self, folder, python, kind):
        self.world = folder / "world"
        self.node = node = Node(self.world, python, FILES)
        node.path.append(self.world / "site" / "second")
        install(node.path[1], "vllm", "1.0", FILES)
        self.folders = [node.site, node.state]
        self.vendor = self.files()
        first = node.pack(edit("vllm/a.py", "1", "2"), delete("vllm/gone"), put("vllm/gone", ""), put("extra/x.py", ""))
        second = node.pack(edit("vllm/a.py", "1", "3"), delete("vllm/file"), put("vllm/file/y.py", ""), put("z.py", ""))
        before, after = {"first": ([], [first]), "revise": ([first], [second]), "restore": ([second], [])}[kind]
        node.patch(*before)
        self.options, sources = node.options(*after, archive=str(folder / "archive"))
        write_archive(folder / "archive", sources)
        self.old = self.files()
        write_files(node.site, {"vllm/__pycache__/a.cpython-38.pyc": ""})
        self._start = shutil.copytree(self.world, folder / "start", ignore=shutil.ignore_patterns("packs"))
        self.trace = self.attempt().trace
        self.new = self.files()
        assert self.old != self.new

    def files(self):
        """Markers are compared by name, as a new store has a new id."""
        found = self.node.snapshot().items()
        return {path: path.endswith(".json") or entry for path, entry in found if "__pycache__" not in path}

    def attempt(self, *fault):
        for folder in self.folders:
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._start, self.world, dirs_exist_ok=True)
        return faults.run(self.patch, self.folders, *fault)

    def patch(self):
        return standalone.patch(self.options, False, False)

    def recover(self):
        store = Store(str(self.node.state))
        with store.locked(create=False):
            session.settle(store, read_only=False)

    def assert_whole(self, where):
        """Recovery leaves one side, and from there both the new files and the vendor's can be reached."""
        self.recover()
        found = self.files()
        assert found in (self.old, self.new), where
        assert self.patch()["changed"] == (found == self.old), where
        assert self.files() == self.new, where
        self.node.patch()
        assert self.files() == self.vendor, where
        return found == self.new

    def commit_point(self):
        renames = [n for n, (name, *paths) in enumerate(self.trace) if name == "rename" and "state.json" in paths[0]]
        return renames[-1]


@pytest.fixture(params=["first", "revise", "restore"])
def scenario(request, tmp_path, python, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # a killed run cannot remove its scratch folder
    return Scenario(tmp_path, python, request.param)


@pytest.mark.slow
def test_killed_at_every_operation(scenario):
    for number, operation in enumerate(scenario.trace):
        assert scenario.attempt(faults.kill_at(number)).ending == "killed"
        assert scenario.assert_whole(operation) == (number > scenario.commit_point()), operation


@pytest.mark.slow
@pytest.mark.parametrize("stay_full", [False, True])
def test_no_space_at_every_operation(scenario, stay_full):
    for number, operation in enumerate(scenario.trace):
        if stay_full and operation[0] not in ("mkdir", "rename"):
            continue
        outcome = scenario.attempt(faults.fail_at(number, stay_full))
        assert outcome.ending == "failed" and "No space left" in outcome.message, operation
        if "Cleaning up failed too" in outcome.message:
            assert stay_full
        else:  # the failed run has put things right by itself, and says which way
            assert scenario.files() == (scenario.new if number > scenario.commit_point() else scenario.old), operation
            assert ("No file was changed" in outcome.message) <= (number <= scenario.commit_point()), operation
        scenario.patch()
        assert scenario.files() == scenario.new, operation


@pytest.mark.slow
@pytest.mark.parametrize("fault", [faults.kill_at, faults.fail_at])
@pytest.mark.parametrize("past_commit", [0, 1])
def test_recovery_is_killed_or_fails_at_every_operation(scenario, fault, past_commit):
    crash = faults.kill_at(scenario.commit_point() + past_commit)
    scenario.attempt(crash)
    trace = faults.run(scenario.recover, scenario.folders).trace
    assert len(trace) > 5
    for number, operation in enumerate(trace):
        scenario.attempt(crash)
        assert faults.run(scenario.recover, scenario.folders, fault(number)).ending != "done"
        scenario.recover()
        assert scenario.files() == (scenario.new if past_commit else scenario.old), operation


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["first"], indirect=True)
def test_killed_on_a_file_system_without_hard_links(scenario, monkeypatch):
    def no_link(*_):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "link", no_link)
    for number, operation in enumerate(scenario.attempt().trace):
        if operation[0] in ("write", "rename"):
            scenario.attempt(faults.kill_at(number))
            scenario.assert_whole(operation)


@pytest.mark.parametrize("scenario", ["revise"], indirect=True)
def test_the_next_run_repairs_and_check_mode_does_not(scenario):
    scenario.attempt(faults.kill_at(scenario.commit_point()))
    mixed = snapshot(scenario.world)
    assert "was interrupted" in refusal(standalone.patch, scenario.options, True, False)
    assert snapshot(scenario.world) == mixed
    assert scenario.patch()["changed"] and scenario.files() == scenario.new


def unsafe_moment(trace, site, state):
    """The first operation that relies on something which a power cut could still take back."""
    unsynced = set()  # files whose data, and folders whose entries, are not on the disk yet

    def is_live(path):
        return path.startswith(site) and f"{MARKER}-" not in path

    for operation, *paths in trace:
        path = paths[-1]
        is_work = path.startswith(site) and not is_live(path)
        if operation == "rename" and paths[0] in unsynced:
            return "renamed before its data was synced", operation, path
        if path.startswith(site) and operation != "sync" and any(each.startswith(state) for each in unsynced):
            return "the journal, the originals or the state are not synced", operation, path
        if is_live(path) and operation in ("rename", "remove") and any(f"{MARKER}-" in each for each in unsynced):
            return "the backups are not synced", operation, path
        ends_a_phase = operation == "rename" and path == f"{state}/state.json"
        ends_a_phase |= operation == "remove" and (path == f"{state}/journal.json" or (is_work and ".old" in path))
        if ends_a_phase and any(is_live(each) for each in unsynced if each != _near(path)):
            return "the roots are not synced", operation, path
        if operation in ("sync", "remove", "rmdir"):
            unsynced.discard(path)
        if operation in ("write", "chmod", "chown", "utime"):
            unsynced.add(path)
        elif operation != "sync":
            unsynced.add(os.path.dirname(path))
    return None


def _near(path):
    return os.path.dirname(os.path.dirname(path)) if f"{MARKER}-" in path else None


def test_syncs_are_ordered_for_a_power_cut(scenario):
    site, state = map(str, scenario.folders)
    # Blobs come from scratch, where their writing is not seen.
    trace = [
        entry
        for operation in scenario.trace
        for entry in [
            operation,
            *[["write", operation[-1]]] * (operation[0] == "rename" and operation[-1][-4:] == ".new"),
        ]
    ]
    assert unsafe_moment(trace, site, state) is None
    for needed in (f"{state}/journal.json.new", state, f"{site}/vllm", f"{MARKER}-"):
        without = [
            each for each in trace if each[0] != "sync" or not (each[1] == needed or needed == f"{MARKER}-" in each[1])
        ]
        assert unsafe_moment(without, site, state), needed
    scenario.attempt(faults.kill_at(scenario.commit_point()))
    assert unsafe_moment(faults.run(scenario.recover, scenario.folders).trace, site, state) is None
