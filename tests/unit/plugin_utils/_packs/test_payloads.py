import shutil

import pytest

from tests.support.pack_files import commit_all, git, load, refusal, sha, write_files, write_pack


def head(repository):
    return git(repository, "rev-parse", "HEAD").decode().strip()


@pytest.fixture
def repository(tmp_path):
    files = {"d/a.py": "one\n", "d/b.py": "", "other": "", ".gitignore": "*.so\n__pycache__\n"}
    commit_all(write_files(tmp_path / "checkout", files))
    return tmp_path / "checkout"


@pytest.fixture
def entry(tmp_path):
    folder = write_pack(tmp_path / "p", [{"copy": {"src": "d", "dest": "vllm/"}}])
    return lambda payload: {"path": str(folder), "payload": payload}


@pytest.mark.parametrize(
    ("files", "suffix"),
    [
        ({"other": "x", "d/__pycache__/a.pyc": ""}, ""),
        ({"d/a.py": "x"}, "-dirty"),
        ({"d/new.py": ""}, "-dirty"),
        ({"d/ignored.so": ""}, "-dirty"),
    ],
)
def test_only_what_the_pack_takes_makes_the_commit_dirty(repository, entry, files, suffix):
    assert load(entry(str(write_files(repository, files)))).packs[0]["commit"] == head(repository) + suffix


def test_a_deleted_source_makes_it_dirty(repository, entry):
    (repository / "d/b.py").unlink()
    assert load(entry(str(repository))).packs[0]["commit"].endswith("-dirty")


def test_a_broken_checkout_warns(repository, entry):
    shutil.rmtree(repository / ".git/objects")
    bundle = load(entry(str(repository)))
    assert bundle.packs[0]["commit"] is None and "will not be recorded" in bundle.warnings[0]


@pytest.mark.parametrize("ref", ["branch", "tag", "full", "short"])
def test_fetching_a_ref(repository, entry, ref):
    commit_all(write_files(repository, {".gitattributes": "*.py eol=crlf\n"}))
    wanted = head(repository)
    git(repository, "branch", "branch")
    git(repository, "tag", "-m", "annotated", "tag")
    commit_all(write_files(repository, {"d/a.py": "two\n"}))
    payload = {"git": f"file://{repository}", "ref": {"full": wanted, "short": wanted[:8]}.get(ref, ref)}
    pack = load(entry(payload)).packs[0]
    assert (pack["commit"], pack["steps"][0]["files"][0]["sha"]) == (wanted, sha("one\n"))


def test_a_run_sees_one_commit_although_the_branch_moves(repository, entry, new_run):
    moving = entry({"git": str(repository), "ref": "main"})
    first = load(moving).packs
    commit_all(write_files(repository, {"d/a.py": "two\n"}))
    assert load(moving).packs == first
    new_run()
    assert load(moving).packs[0]["commit"] == head(repository)


def test_a_failed_fetch_is_the_same_for_every_host(repository, entry):
    missing = entry({"git": f"file://user:secret@{repository}", "ref": "later"})
    message = refusal(load, missing)
    assert "Cannot fetch 'later'" in message and "secret" not in message
    git(repository, "branch", "later")
    assert refusal(load, missing) == message


def test_a_git_payload_needs_a_ref(entry):
    assert "'ref' is missing" in refusal(load, entry({"git": "file:///nowhere"}))
