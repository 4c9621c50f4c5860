import os

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests
from ansible_collections.fleetops.vllm.plugins.module_utils._files import spec
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import limits

from tests.support.pack_files import load, refusal, sha, write_files, write_pack

FILES = {name: name for name in ("d/a.py", "d/b.txt", "d/.hidden.py", "d/s/c.py", "d/__pycache__/a.pyc", "x[1].py")}


def copied(*entries):
    return {file["path"]: file["sha"] for step in load(*entries).packs[0]["steps"] for file in step["files"]}


def copying(tmp_path, files=FILES, **copy):
    return write_pack(tmp_path / "p", [{"copy": {"dest": "vllm/", **copy}}], files)


@pytest.mark.parametrize(
    ("src", "dest", "expected"),
    [
        ("d/a.py", "vllm/z.py", {"vllm/z.py": "d/a.py"}),
        ("./d/a.py", "vllm/", {"vllm/a.py": "d/a.py"}),
        ("d/a.py", "./", {"a.py": "d/a.py"}),
        ("x[1].py", "vllm/", {"vllm/x[1].py": "x[1].py"}),
        ("d", "vllm/e", {f"vllm/e/{name}": f"d/{name}" for name in ("a.py", "b.txt", ".hidden.py", "s/c.py")}),
        ("d/*.py", "vllm/", {"vllm/a.py": "d/a.py"}),
        ("d/**/*.py", "vllm/", {"vllm/a.py": "d/a.py", "vllm/s/c.py": "d/s/c.py"}),
        ("*/s/c.py", "vllm/", {"vllm/d/s/c.py": "d/s/c.py"}),
    ],
)
def test_what_goes_where(tmp_path, src, dest, expected):
    assert copied(copying(tmp_path, src=src, dest=dest)) == {path: sha(name) for path, name in expected.items()}


@pytest.mark.parametrize(
    ("copy", "expected"),
    [
        ({"src": "d/aa.py"}, "Did you mean 'a.py'?"),
        ({"src": "d/*.so"}, "matches 'd/*.so'"),
        ({"src": "d/*.py", "dest": "vllm/a.py"}, "dest must be a folder"),
        ({"src": "../secret"}, "leaves"),
        ({"src": "/etc/hostname"}, "leaves"),
        ({"src": "d", "dest": "vllm/../../x"}, "leaves its root"),
        ({"src": "d", "content": ""}, "found src and content"),
    ],
)
def test_mistakes_are_named(tmp_path, copy, expected):
    assert expected in refusal(load, copying(tmp_path, **copy))


@pytest.mark.parametrize("src", ["d", "d/*", "d/link"])
@pytest.mark.parametrize(
    ("target", "expected"), [("../../secret", "outside"), ("gone", "no file"), ("link", "no file")]
)
def test_bad_links(tmp_path, src, target, expected):
    write_files(tmp_path, {"secret": "s"})
    folder = copying(tmp_path, src=src)
    (folder / "d/link").symlink_to(target)
    assert expected in refusal(load, folder)


@pytest.mark.parametrize("src", ["d", "d/link/secret", "d/*/secret"])
def test_a_linked_folder_cannot_lead_outside(tmp_path, src):
    folder = copying(tmp_path, src=src)
    (folder / "d/link").symlink_to(write_files(tmp_path / "outside", {"secret": "s"}))
    assert "outside" in refusal(load, folder)


def test_links_inside_are_followed_but_not_in_circles(tmp_path):
    folder = copying(tmp_path, src="d/s")
    (folder / "d/s/link.py").symlink_to("../a.py")
    assert copied(folder)["vllm/link.py"] == sha("d/a.py")
    (folder / "d/s/up").symlink_to("..")
    assert "a folder that holds it" in refusal(load, folder)


def test_a_pipe_is_refused_and_not_read(tmp_path):
    folder = copying(tmp_path, src="d")
    os.mkfifo(folder / "d/pipe")
    assert "not a regular file" in refusal(load, folder)


def test_only_named_payload_files_are_hashed_once_and_unconverted(tmp_path, monkeypatch):
    raw = b"\xef\xbb\xbfa\r\n\xff"
    payload = write_files(tmp_path / "checkout", {"a.py": raw, "own.py": "theirs", "other/b.py": "b"})
    (payload / "other/link").symlink_to("/")
    steps = [{"copy": {"src": src, "dest": "vllm/"}} for src in ("a.py", "a.*", "pack:own.py")]
    folder = write_pack(tmp_path / "p", steps, {"a.py": "unused", "own.py": "ours"})
    hashed, of_file = [], digests.of_file
    monkeypatch.setattr(digests, "of_file", lambda path: hashed.append(path) or of_file(path))
    bundle = load({"path": str(folder), "payload": str(payload)})
    assert bundle.sources == {sha(raw): payload / "a.py", sha("ours"): folder / "own.py"}
    assert hashed == [str(payload / "a.py"), str(folder / "own.py")]


def test_a_missing_payload_is_one_problem(tmp_path):
    steps = [{"copy": {"src": "a.py", "dest": "vllm/"}}]
    message = refusal(load, write_pack(tmp_path / "p", steps, requires={"payload": "your checkout"}))
    assert "needs a payload, and got none: your checkout" in message and "a.py" not in message


def test_checksummed_files(tmp_path):
    files = {"b/SHA256SUMS": f"{sha('1')} *./one.so\n", "b/one.so": "1", "b/stray.so": "2", "b/notes.txt": ""}
    folder = copying(tmp_path, files, checksums="b/SHA256SUMS")
    assert copied(folder) == {"vllm/one.so": sha("1")}
    [warning] = load(folder).warnings
    assert "does not list stray.so beside it" in warning
    write_files(folder, {"b/one.so": "version https://git-lfs...", "b/SHA256SUMS": f"{sha('1')}  one.so\n{sha('')} no"})
    message = refusal(load, folder)
    assert f"SHA256SUMS expects {sha('1')}" in message and "git lfs pull" in message and "no does not exist" in message
    assert "lists no file" in refusal(load, write_files(folder, {"b/SHA256SUMS": "# none\n"}))


@pytest.mark.parametrize("need", ["util.py", "s/util.py"])
def test_a_script_keeps_its_siblings_beside_it(tmp_path, need):
    steps = [{"script": {"src": "s/fix.py", "needs": [need]}}]
    step = load(write_pack(tmp_path / "p", steps, {"s/fix.py": "f", "s/util.py": "u"})).packs[0]["steps"][0]
    assert (step["main"], step["files"]) == ("s/fix.py", {"s/fix.py": sha("f"), "s/util.py": sha("u")})


def test_a_script_and_a_shell_are_one_record_and_keep_the_digests_that_nodes_have_stored(tmp_path):
    steps = [{"script": {"src": "fix.py"}}, {"shell": {"src": "fix.sh"}}]
    script, shell = load(write_pack(tmp_path / "a", steps, {"fix.py": "f", "fix.sh": "s"})).packs[0]["steps"]
    assert script.keys() == shell.keys() == spec.stated(shell).keys()
    assert spec.stated(script).keys() == {"kind", "label", "why", "main", "files", "packages"}

    steps[0]["script"]["args"] = [1]
    (pack,) = load(write_pack(tmp_path / "p", steps, {"fix.py": "f", "fix.sh": "s"})).packs
    assert spec.digest({**pack, "commit": "any"}).startswith("73fb1cab45b1")


def test_a_wheel_is_exactly_one_well_named_file(tmp_path):
    folder = write_pack(tmp_path / "p", [{"wheel": {"src": "*.whl"}}], {"new.whl": ""})
    assert "not named like a wheel" in refusal(load, folder)
    assert "Name exactly one file" in refusal(load, write_files(folder, {"a-1-py3-none-any.whl": ""}))
    (folder / "new.whl").unlink()
    assert load(folder).packs[0]["steps"][0]["filename"] == "a-1-py3-none-any.whl"


def test_limits_are_checked_before_anything_is_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "of_file", pytest.fail)
    folder = copying(tmp_path, src="d")
    os.truncate(folder / "d/a.py", limits.BUNDLE_BYTES + 1)
    assert "the limit is 8192 MiB" in refusal(load, folder)
    monkeypatch.setattr(limits, "FILES", 3)
    assert "more than 3 files" in refusal(load, folder)


def test_an_optional_copy_warns_of_an_absent_source_only(tmp_path):
    folder = copying(tmp_path, src="extra.py", optional=True)
    assert copied(folder) == {} and "extra.py does not exist" in load(folder).warnings[0]
    (folder / "extra.py").symlink_to("gone")
    assert "leads to no file" in refusal(load, folder)


def test_a_copy_goes_to_each_dest(tmp_path):
    folder = copying(tmp_path, src="d/a.py", dest=["vllm/z.py", "vllm/ops/", "./"])
    assert copied(folder) == dict.fromkeys(("vllm/z.py", "vllm/ops/a.py", "a.py"), sha("d/a.py"))
    assert set(copied(copying(tmp_path, content="x", dest=["vllm/a", "vllm/b"]))) == {"vllm/a", "vllm/b"}
    assert "Write 'other/'" in refusal(load, copying(tmp_path, src="d/*.py", dest=["vllm/", "other"]))
    assert "is empty" in refusal(load, copying(tmp_path, src="d/a.py", dest=[]))


@pytest.mark.parametrize("where", ["before", "after", "another pack"])
def test_a_binary_that_another_step_copies_is_not_left_out(tmp_path, where):
    files = {"b/SHA256SUMS": f"{sha('a')}  a.so\n", "b/a.so": "a", "b/extra.so": "e", "b/stray.so": "s"}
    payload = write_files(tmp_path / "payload", files)
    listed, extra = ({"copy": {"dest": "vllm/", **keys}} for keys in ({"checksums": "b/SHA256SUMS"}, {"src": "b/e*"}))
    packs = {"before": [[extra, listed]], "after": [[listed, extra]], "another pack": [[listed], [extra]]}[where]
    folders = [write_pack(tmp_path / f"p{number}", steps) for number, steps in enumerate(packs)]
    (warning,) = load(*({"path": str(folder), "payload": str(payload)} for folder in folders)).warnings
    assert "does not list stray.so beside it" in warning
