"""What the store does when its files, or the disk, are not as it left them."""

import errno
import os
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests, durable, state_folder
from ansible_collections.fleetops.vllm.plugins.module_utils._store import releases
from ansible_collections.fleetops.vllm.plugins.module_utils._store.blobs import MEMO, Blobs
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.pack_files import refusal, write_files

RELEASE = {"id": "a", "owner": "service", "roots": {}, "blobs": ["b"]}


@pytest.fixture
def blobs(tmp_path):
    (tmp_path / "scratch").mkdir()
    return Blobs(str(tmp_path / "blobs"), str(tmp_path / "scratch"))


def test_an_original_is_kept_whole_from_another_file_system(blobs, monkeypatch):
    sha, rename = blobs.add_bytes(b"original"), os.rename

    def within_a_folder(source, target):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    monkeypatch.setattr(os, "rename", within_a_folder)
    blobs.keep([sha])
    assert (os.listdir(blobs.scratch), os.listdir(blobs.folder), blobs.read(sha)) == ([], [sha], b"original")


def test_a_file_that_changes_while_it_is_read_is_not_taken_for_its_old_content(blobs, tmp_path):
    sha, file = digests.of_bytes(b"old"), write_files(tmp_path, {"file": "new"}) / "file"
    assert "changed while it was being read" in refusal(blobs.add_file, str(file), sha)
    assert blobs.missing([sha]) == [sha]


def test_a_damaged_result_counts_as_none(blobs):
    write_files(Path(blobs.folder), {MEMO + "key": "[cut"})
    assert blobs.recall("key") is None


def test_saving_a_release_mends_its_damaged_record(tmp_path):
    store = Store(str(write_files(tmp_path, {"releases/a.json": "{cut"})))
    assert releases.save(store, RELEASE) == "a"
    assert releases.load(store, releases.Contents, "a") == releases.Contents(**RELEASE)


@pytest.mark.parametrize("theirs", [{"state.json": "no JSON"}, {"state.json/notes": ""}])
def test_anothers_state_file_is_not_taken_for_a_damaged_one_of_ours(tmp_path, theirs):
    assert "it has state.json" in refusal(state_folder.refuse_foreign, str(write_files(tmp_path, theirs)))


def test_removing_never_follows_a_link(tmp_path):
    write_files(tmp_path, {"users/file": "", "ours/inner/file": ""})
    for link in ("link", "ours/link"):
        (tmp_path / link).symlink_to(tmp_path / "users")
    for name in ("link", "ours", "absent"):
        durable.remove_whole(str(tmp_path / name))
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "users", tmp_path / "users/file"]
