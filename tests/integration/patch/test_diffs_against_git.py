"""Random trees and changes, with real git and diff writing the diffs and git giving the right result."""

import shutil
import subprocess

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._files import hunks
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import diff_files
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.pack_files import commit_all, git, write_files
from tests.support.patch_node import Node, emptied, seeded, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

NAMES = ["a.py", "b.py", "d/c.py", "d/e/f", "with space.py", "x b/y and z", "größe.py", 'q"uo\\te', "t\tab", "d", "d/e"]
LINES = [b"a", b"b", b"c", b"", b" ", b"-", b"--", b"- ", b"-- a/x", b"++ b/x", b"@@ -1 +1 @@", b"diff --git a/x b/x"]
LINES += [b"\\ x", b"cr\r", b"in\rside", b"\x0c", b"\xff\xfe", "ü\u2028".encode(), b"\xef\xbb\xbfa", b"a long line" * 9]
MESSAGE = (
    "Fix\n\nAs in:\n---\n x | 1 +\n 1 file changed, 1 insertion(+)\n\n"
    "diff --git a/vllm/x b/vllm/x\n--- a/vllm/x\n+++ b/vllm/x\n@@ -1 +1 @@\n-quoted\n+only\nOnly in a: b\n"
)


@st.composite
def edited(draw, lines, alphabet):
    lines = list(lines)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(lines)))
        lines[at : at + draw(st.integers(0, 2))] = draw(st.lists(st.sampled_from(alphabet), max_size=3))
    return lines


@st.composite
def histories(draw, commits, modes=(0o644, 0o755), least=0):
    """Successive trees. Each file is new, or is some earlier file, changed or not."""
    trees = [{}]
    for _ in range(commits + 1):
        tree = {}
        for name in draw(st.lists(st.sampled_from(NAMES), unique=True, max_size=6)) + list(trees[-1])[:2]:
            earlier = [trees[-1][name]] * 3 if name in trees[-1] else []
            fresh = draw(st.lists(st.sampled_from(LINES), min_size=least, max_size=25))
            lines = draw(st.sampled_from([*(file[0] for file in [*earlier, *trees[-1].values()]), fresh]))
            if draw(st.booleans()):
                lines = draw(edited(lines, LINES))
            if not any(f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/") for other in tree):
                tree[name] = (lines, draw(st.sampled_from([b"\n", b"\n", b""])), draw(st.sampled_from(modes)))
        trees.append(tree)
    joined = [
        {f"vllm/{name}": (b"\n".join(lines) + end * bool(lines), mode) for name, (lines, end, mode) in tree.items()}
        for tree in trees[1:]
    ]
    assume(joined[0] != joined[1])
    return [{"vllm/__init__.py": (b"# stays\n", 0o644), **tree} for tree in joined]


def check_out(folder, tree):
    shutil.rmtree(folder / "vllm", ignore_errors=True)
    return write_files(folder, tree)


def assert_applies_and_reverts(folder, python, first, diff, last):
    node = Node(folder, python, first)
    before = node.snapshot()
    pack = node.pack({"diff": {"src": "x.patch"}}, files={"x.patch": diff}, pins={})
    [pins] = node.pins(pack)["pins"].values()
    lines = (f"\\{shas[0]}  " + path.replace("\\", "\\\\") + "\n" for path, shas in pins.items())
    node.patch(write_files(pack, {"pins.sha256": "".join(lines)}))
    assert snapshot(node.site / "vllm", markers=False) == snapshot(check_out(folder / "expected", last) / "vllm")
    node.patch()
    assert node.snapshot() == before


@seeded(40)
@given(
    histories(1),
    st.sampled_from([["--no-renames"], ["-M30"], ["-C", "-C"], ["-B", "-M"]]),
    st.sampled_from([[], ["--no-prefix"], ["-U1"], ["--full-index"], ["--src-prefix=old/", "--dst-prefix=new/"]]),
    st.sampled_from(["core.quotePath=true", "core.quotePath=false", "diff.suppressBlankEmpty=true"]),
)
def test_git_diff(tmp_path, python, trees, renames, style, setting):
    emptied(tmp_path)
    repository = tmp_path / "repository"
    for tree in trees:
        commit_all(check_out(repository, tree))
    diff = git(repository, "-c", setting, "diff", *renames, *style, "HEAD~", "HEAD")
    assert_applies_and_reverts(tmp_path, python, trees[0], diff, trees[-1])


@seeded(15)
@given(histories(3), st.sampled_from([[], ["--no-signature"], ["--cover-letter"], ["--attach"], ["--base=HEAD~3"]]))
def test_format_patch_series_with_diffs_in_its_messages(tmp_path, python, trees, style):
    assume(all(before != after for before, after in zip(trees, trees[1:])))
    emptied(tmp_path)
    repository = tmp_path / "repository"
    for tree in trees:
        commit_all(check_out(repository, tree), MESSAGE)
    diff = git(repository, "format-patch", "--stdout", *style, "HEAD~3")
    assert_applies_and_reverts(tmp_path, python, trees[0], diff, trees[-1])


@seeded(15)
@given(histories(1, modes=[0o644], least=1), st.sampled_from(["UTC", "XXX+8", "XXX-5:30"]))
def test_recursive_diff(tmp_path, python, trees, zone):
    # diff -N cannot tell an empty file from none, and only remarks on a file that became a folder.
    names = [name for tree in trees for name in tree]
    assume(all(data for tree in trees for data, _ in tree.values()))
    assume(not any(other.startswith(f"{name}/") for name in names for other in names))
    emptied(tmp_path)
    for side, tree in zip(("old", "new"), trees):
        check_out(tmp_path / side, tree)
    command = [shutil.which("diff"), "-ruN", "old", "new"]
    diff = subprocess.run(command, cwd=tmp_path, env={"TZ": zone}, capture_output=True, check=False).stdout
    assert_applies_and_reverts(tmp_path, python, trees[0], diff, trees[-1])


@st.composite
def moved_changes(draw):
    """Few distinct lines, so that a hunk fits in several places."""
    alphabet = [b"a\n", b"a\n", b"b\n"]
    old = draw(st.lists(st.sampled_from(alphabet), min_size=4, max_size=30))
    return [b"".join(lines) for lines in (old, draw(edited(old, [*alphabet, b"new\n"])), draw(edited(old, alphabet)))]


@seeded(400)
@given(moved_changes(), st.integers(1, 3))
def test_offsets_are_those_of_git_apply(tmp_path, versions, context):
    old, new, target = versions
    assume(old != new and new)
    emptied(tmp_path)
    folder = write_files(tmp_path, {"a/f": old, "b/f": new, "f": target})
    diff = git(folder, "diff", "--no-index", "--no-prefix", f"-U{context}", "a/f", "b/f", check=False).stdout
    [[change]] = diff_files.document(write_files(folder, {"diff": diff}) / "diff", [], None)["commits"]
    refused = git(folder, "apply", "diff", check=False).returncode
    try:
        ours = hunks.apply(target, change["hunks"], "f")
    except FleetError:
        ours = None
    assert ours == (None if refused else (folder / "f").read_bytes())


@pytest.mark.parametrize("sources", ["ba", "ca", "bca", "aab"], ids=["swap", "rewrite", "rotation", "copies"])
def test_moves_that_depend_on_each_other(tmp_path, python, sources):
    """git only breaks up files that are larger than the random ones."""
    texts = {name: "".join(f"{name * 9} {number}\n" for number in range(99)) for name in "abc"}
    first = {f"vllm/{name}": texts[name] for name in ("abc" if sources == "bca" else "ab" if sources == "ba" else "a")}
    last = {f"vllm/{name}": texts[source] + "changed\n" for name, source in zip("abc", sources)}
    for tree in (first, last):
        commit_all(check_out(tmp_path / "repository", tree))
    diff = git(tmp_path / "repository", "diff", "-B", "-C", "HEAD~")
    assert b"similarity index" in diff
    assert_applies_and_reverts(tmp_path, python, first, diff, last)
