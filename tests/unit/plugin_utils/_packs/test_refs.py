import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import refs

from tests.support.pack_files import refusal

URL, COMMIT = "https://git.invalid/a", "a" * 40
CHECKED = [{"git": URL, "ref": "main", "commit": COMMIT}]


def entry(git=URL, ref="main"):
    return {"name": "p", "payload": {"git": git, "ref": ref}}


@pytest.mark.parametrize("ref", [None, ""])
@pytest.mark.parametrize("entries", [[], ["p", {"name": "q", "payload": "/folder"}, entry()], "malformed", [entry(7)]])
def test_entries_are_left_alone_by_default(entries, ref):
    assert refs.choose(entries, ref, None)[0] == entries


def test_a_ref_replaces_that_of_every_git_payload():
    assert refs.choose(["p", entry(), entry(ref=None)], "v2", None)[0] == ["p", entry(ref="v2"), entry(ref="v2")]


@pytest.mark.parametrize("entries", [["p"], [entry(), entry(URL + "b")]])
def test_a_ref_needs_one_repository(entries):
    assert "must come from one repository" in refusal(refs.choose, entries, "v2", None)


def test_a_checked_commit_is_taken_and_published_without_credentials():
    private = URL.replace("//", "//user:secret@")
    chosen, payloads = refs.choose(["p", entry(private)], None, CHECKED)
    assert chosen == ["p", entry(private, COMMIT)]
    assert refs.seen(payloads, [{"commit": None}, {"commit": COMMIT}]) == CHECKED


@pytest.mark.parametrize(
    ("entries", "ref", "commits"),
    [([entry(ref="other")], None, CHECKED), ([entry()], "other", CHECKED), ([entry()], None, [])],
)
def test_a_payload_that_was_not_checked_is_refused(entries, ref, commits):
    assert "was not checked" in refusal(refs.choose, entries, ref, commits)


@pytest.mark.parametrize("commits", ["", COMMIT, [COMMIT], [{**CHECKED[0], "commit": "main"}]])
def test_malformed_commits_are_refused(commits):
    assert "a full commit" in refusal(refs.choose, [entry()], None, commits)


def test_a_number_is_no_ref():
    assert "Quote it" in refusal(refs.choose, [entry()], 1.1, None)
