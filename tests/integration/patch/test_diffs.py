"""Diffs as people hand them in, and what is refused."""

import base64
import subprocess

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError

from tests.support.pack_files import commit_all, git, refusal, write_files
from tests.support.patch_node import Node, install, put

pytestmark = pytest.mark.usefixtures("quick")

HUNK = "@@ -1,3 +1,3 @@\n first = 1\n-second = 2\n+second = 20\n third = 3\n"
RESULT = "first = 1\nsecond = 20\nthird = 3\n"


def section(old, new=None, hunk=HUNK):
    return f"--- {old}\n+++ {new or old}\n{hunk}"


def changing(path, hunk=HUNK):
    return f"diff --git a/{path} b/{path}\nindex 1111111..2222222 100644\n" + section(f"a/{path}", f"b/{path}", hunk)


def creating(path):
    header = f"diff --git a/{path} b/{path}\nnew file mode 100644\n"
    return header + section("/dev/null", f"b/{path}", "@@ -0,0 +1 @@\n+new\n")


CLEAN = changing("vllm/core/c.py")


def apply(node, diff, **options):
    return node.patch(node.pack({"diff": {"src": "x.patch", **options}}, files={"x.patch": diff}))


@pytest.mark.parametrize(
    "diff",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.rstrip("\n"),
        f"\n\nA description.\n- with\n- a list\n\n{CLEAN}\n  \n\n",
        f"```diff\n{CLEAN}```\n",
        f"commit {'a' * 40}\nAuthor: x\n\n    --- a/x\n    +++ b/x\n\n{CLEAN}",
        f"Index: vllm/core/c.py\n{'=' * 67}\n"
        + section("vllm/core/c.py\t(revision 1)", "vllm/core/c.py\t(working copy)"),
        section("vllm/core/c.py.orig", "vllm/core/c.py"),
        section("vllm/core/c.py", "vllm/core/c.py.new"),
        section("/tmp/c.py", "./vllm/core/c.py"),
        section("../old/vllm/core/c.py", "../new/vllm/core/c.py"),
        section("/usr/lib/python3/dist-packages/vllm/core/c.py"),
        section("vllm/core/c.py\t1970-01-01 00:00:00.000000000 +0000"),
        section("vllm/core/c.py  2024-05-01 10:00:00.000000000 +0200"),
        changing("src/vllm/core/c.py"),
        "diff --git a/old/vllm/core/c.py b/new/vllm/core/c.py\n"
        + section("a/old/vllm/core/c.py", "b/new/vllm/core/c.py"),
        f"From {'a' * 40} Mon Sep 17 00:00:00 2001\nContent-Transfer-Encoding: base64\n\n"
        + base64.encodebytes(CLEAN.encode()).decode(),
    ],
)
def test_forms_of_one_diff(node, diff):
    assert [change["path"] for change in apply(node, diff)["changes"]] == [str(node.site / "vllm/core/c.py")]
    assert node.read("vllm/core/c.py") == RESULT


@pytest.mark.parametrize(
    ("diff", "expected"),
    [
        ("", "It is empty"),
        ("2c2\n< a\n---\n> b\n", "holds no unified diff"),
        ("*** a\n--- b\n***************\n", "context diff"),
        ("".join(f"\x1b[1m{line}\n" for line in CLEAN.splitlines()), "--no-color"),
        ("".join(f"    {line}\n" for line in CLEAN.splitlines()), "indented"),
        (CLEAN.encode("utf-16"), "PowerShell"),
        (CLEAN + "+added by hand\n", "line 10: the last hunk of b/vllm/core/c.py has more lines"),
        (CLEAN.replace("\n", "\r") + "\n", "bare CRs"),
        (CLEAN.replace("\n", " \n"), "only white space differs"),
        (CLEAN.replace("third = 3", "third = 4"), "line 3 is 'third = 3\\n' and the diff expects 'third = 4\\n'"),
        (changing("vllm/core/c.py", "@@ -2,0 +3,0 @@\n"), "lacks the lines that its header counts"),
        (CLEAN + "remark\n" + HUNK, "belongs to no file"),
        (CLEAN.replace("+++ b/vllm/core/c.py", "+++ b/vllm/a.py"), "another file"),
        (CLEAN.replace("third = 3", "third  = 3"), "Line 3 is 'third = 3\\n' and the diff expects 'third  = 3\\n'"),
        (CLEAN.replace("-second = 2\n+second = 20", "-second = 0\n+second = 2"), "already has its result"),
        (changing("vllm/core/c.py", "@@ -2,0 +3 @@\n+between\n"), "without -U0"),
        (changing("vllm/missing.py"), "vllm/missing.py does not exist"),
        (creating("vllm/a.py"), "vllm/a.py already exists"),
        (creating("vllm/../../escape.py"), "leaves its root"),
        (creating("../../vllm/escape.py"), "leaves its root"),
        (section("/dev/null", "/etc/escape", "@@ -0,0 +1 @@\n+new\n"), "in no installed package"),
        (creating("vllm/.fleetops-vllm.json"), "in no installed package"),
        (creating("tests/vllm/new.py"), "tests/vllm/new.py"),
        (creating("src/vllm/new.py") + creating("docs/vllm/new.md"), 'exclude: ["docs/*"]'),
        (CLEAN + "Only in b/vllm: new.py\n", "vllm/new.py is on one side only"),
        (CLEAN + "Binary files a/vllm/x and y and b/vllm/x and y differ\n", "vllm/x and y is a binary file"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(node, diff, expected):
    before = node.snapshot()
    assert expected in refusal(apply, node, diff)
    assert node.snapshot() == before and not node.state.exists()


def test_a_failing_last_hunk_leaves_the_first_file_alone(node):
    before = node.snapshot()
    message = refusal(apply, node, CLEAN + changing("vllm/a.py", "@@ -1 +1 @@\n-A = 7\n+A = 8\n"))
    assert "step 1 (diff x.patch): vllm/a.py: hunk 1 (line 1) does not match" in message
    assert node.snapshot() == before


def test_paths_outside_packages_are_listed_until_excluded(node):
    install(node.site, "careless", "1", {"tests/__init__.py": ""})
    outside = ["tests/test_c.py", "csrc/vllm/k.cu", "setup.py"]
    diff = "".join(map(changing, outside)) + CLEAN + creating("vllm/tests/kept.py") + creating("vllm/logging.py")
    message = refusal(apply, node, diff)
    assert all(path in message for path in outside) and 'exclude: ["csrc/*", "setup.py", "tests/*"]' in message
    assert "tests/test_c.py" not in refusal(apply, node, diff, exclude=["tests/*"])
    assert "leaves nothing" in refusal(apply, node, diff, exclude=["*"])
    apply(node, diff, exclude=["csrc/*", "setup.py", "tests"])
    assert (node.read("vllm/core/c.py"), node.read("vllm/tests/kept.py")) == (RESULT, "new\n")


def test_a_package_named_like_a_subfolder_does_not_attract_the_diff(node):
    install(node.site, "core", "1", {"core/__init__.py": ""})
    apply(node, CLEAN + creating("vllm/core/new.py"))
    assert node.read("vllm/core/new.py") == "new\n"
    ambiguous = section("/dev/null", "vllm/core/new.py", "@@ -0,0 +1 @@\n+new\n")
    message = refusal(apply, node, ambiguous)
    assert "strip: 0 changes vllm/core/new.py" in message and "strip: 1 changes core/new.py" in message
    apply(node, ambiguous, strip=1)
    assert node.read("core/new.py") == "new\n"


@pytest.mark.parametrize(
    "diff", [changing("core/c.py"), changing("c.py"), section("core/c.py.orig", "core/c.py"), section("./c.py")]
)
def test_a_diff_that_was_made_inside_the_package_finds_its_folder(node, diff):
    apply(node, diff)
    assert node.read("vllm/core/c.py") == RESULT


def test_directory_settles_what_the_files_cannot(node):
    write_files(node.site, {"vllm/v1/core/c.py": node.read("vllm/core/c.py")})
    message = refusal(apply, node, changing("core/c.py"))
    assert "directory: vllm changes vllm/core/c.py" in message and "directory: vllm/v1 changes" in message
    apply(node, changing("core/c.py") + creating("notes.md"), directory="vllm/", exclude=["vllm/*.md"])
    assert node.read("vllm/core/c.py") == RESULT != node.read("vllm/v1/core/c.py")
    assert "`directory: vllm`" in refusal(apply, node, creating("core/new.py"))
    apply(node, creating("core/new.py"), directory="vllm")
    assert node.read("vllm/core/new.py") == "new\n"


def test_a_file_that_has_moved_is_not_looked_for_elsewhere(node):
    assert "vllm/c.py does not exist" in refusal(apply, node, section("vllm.orig/c.py", "vllm/c.py"))


def test_a_diff_may_fill_a_package_that_an_earlier_step_made(node):
    steps = put("fresh/__init__.py", ""), {"diff": {"src": "x.patch"}}
    node.patch(node.pack(*steps, files={"x.patch": creating("fresh/x.py")}))
    assert node.read("fresh/x.py") == "new\n"


def crlf(text):
    return text.replace("\n", "\r\n")


@pytest.mark.parametrize("diff", [CLEAN, crlf(CLEAN), CLEAN.replace(HUNK[16:], crlf(HUNK[16:]))])
@pytest.mark.parametrize("endings", [str, crlf])
def test_the_target_keeps_its_line_endings(tmp_path, python, diff, endings):
    node = Node(tmp_path, python, {"vllm/core/c.py": endings("first = 1\nsecond = 2\nthird = 3\n")})
    apply(node, diff)
    assert node.read("vllm/core/c.py") == endings(RESULT)


def test_mixed_line_endings_are_named(tmp_path, python):
    node = Node(tmp_path, python, {"vllm/core/c.py": "first = 1\r\nsecond = 2\nthird = 3\n"})
    assert "line endings" in refusal(apply, node, CLEAN)


@pytest.fixture
def repository(tmp_path, node):
    commit_all(write_files(tmp_path / "repository", node.files))
    return tmp_path / "repository"


@pytest.mark.parametrize("options", [[], ["--binary"]])
def test_what_is_not_text_is_refused_by_name_until_excluded(node, repository, options):
    write_files(repository, {"vllm/blob": b"\0", "vllm/core/c.py": RESULT})
    (repository / "vllm/link").symlink_to("a.py")
    commit_all(write_files(repository / "vllm/sub", {"f": ""}))
    commit_all(repository)
    diff = git(repository, "diff", *options, "HEAD~")
    message = refusal(apply, node, diff)
    for part in ("vllm/blob is a binary file", "vllm/link is a symbolic link", "vllm/sub is a submodule"):
        assert part in message
    assert len(apply(node, diff, exclude=["vllm/blob", "vllm/link", "vllm/sub"])["changes"]) == 1


def test_a_combined_diff_is_refused(node, repository):
    commit_all(write_files(repository, {"vllm/a.py": "ours\n"}))
    git(repository, "switch", "-c", "side", "HEAD~")
    commit_all(write_files(repository, {"vllm/a.py": "theirs\n"}))
    git(repository, "merge", "main", check=False)
    assert "vllm/a.py has a combined diff" in refusal(apply, node, git(repository, "diff"))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["format-patch --stdout --no-signature -1", "diff HEAD~", "diff -ruN"])
def test_a_diff_that_is_cut_anywhere_is_refused_or_whole(tmp_path, node, repository, command):
    write_files(repository, {"vllm/core/c.py": RESULT, "vllm/a.py": "A = 2\nmore\n", "vllm/new.py": "new\n"})
    commit_all(repository)
    if command == "diff -ruN":
        argv = [*command.split(), "site/vllm", "repository/vllm"]
        diff = subprocess.run(argv, cwd=tmp_path, capture_output=True, check=False).stdout
    else:
        diff = git(repository, *command.split())
    pack = node.pack({"diff": {"src": "x.patch"}})
    accepted = []
    for length in range(len(diff) + 1):
        try:
            node.patch(write_files(pack, {"x.patch": diff[:length]}), check=True)
            accepted.append(diff[length:].lstrip(b"\n")[:5])
        except FleetError:
            pass
    # Only a mail says how many files follow; any other diff may end after any file.
    assert set(accepted) == ({b""} if "format-patch" in command else {b"", b"diff "})
