"""Copy, edit, append and delete; pins; and how packs stack."""

import os
import sys
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files import standalone
from ansible_collections.fleetops.vllm.plugins.module_utils._records.needs import Lacking

from tests.support.pack_files import refusal, sha, write_files
from tests.support.patch_node import Node, delete, edit, put, snapshot, write_archive

pytestmark = pytest.mark.usefixtures("quick")


def test_a_bad_anchor_names_pack_step_file_and_the_nearest_text(node):
    before = node.snapshot()
    missing = {**edit("vllm/core/c.py", "secnod = 2", ""), "why": "Counts twice."}
    message = refusal(node.patch, node.pack(put("vllm/new.py", ""), missing, edit("vllm/core/c.py", " = ", "=")))
    for part in (
        "Pack p0, step 2 (edit vllm/core/c.py)",
        "at line 2",
        "second = 2",
        "Counts twice.",
        "step 3",
        "3 times",
    ):
        assert part in message
    assert node.snapshot() == before and not node.state.exists()


def test_exactly_one_alternative_must_match(node):
    def pack(*anchors):
        options = [{"find": anchor, "replace": anchor.upper()} for anchor in anchors]
        return node.pack({"edit": {"path": "vllm/core/c.py", "alternatives": options}})

    assert "alternatives match 2 times" in refusal(node.patch, pack("first", "third"))
    node.patch(pack("vendor", "third"))
    assert node.read("vllm/core/c.py") == "first = 1\nsecond = 2\nTHIRD = 3\n"


def test_an_edit_keeps_crlf_and_bytes_that_are_not_utf8(tmp_path, python):
    node = Node(tmp_path, python, {"vllm/a.py": b"\xef\xbb\xbfa\r\nb\r\n\xff"})
    node.patch(node.pack(edit("vllm/a.py", "a\nb\n", "a\nx\nb\n")))
    assert (node.site / "vllm/a.py").read_bytes() == b"\xef\xbb\xbfa\r\nx\r\nb\r\n\xff"


def test_overlapping_patches_and_an_anchor_in_its_replacement_apply_once(node):
    packs = node.pack(edit("vllm/a.py", "A = 1", "A = 1 + 1")), node.pack(edit("vllm/a.py", "+ 1", "+ 1 + 2"))
    assert node.patch(*packs)["changed"]
    inode, state = (node.site / "vllm/a.py").stat().st_ino, snapshot(node.state)
    assert not node.patch(*packs)["changed"]
    assert node.read("vllm/a.py") == "A = 1 + 1 + 2\n"
    assert ((node.site / "vllm/a.py").stat().st_ino, snapshot(node.state)) == (inode, state)


def test_a_patch_is_revised_then_removed(node):
    before = node.snapshot()
    node.patch(node.pack(edit("vllm/a.py", "1", "2"), edit("vllm/b.py", "1", "2")))
    node.patch(node.pack(edit("vllm/a.py", "1", "3")))
    assert (node.read("vllm/a.py"), node.read("vllm/b.py")) == ("A = 3\n", "B = 1\n")
    node.patch()
    assert node.snapshot() == before


def test_every_failed_pin_is_listed_with_both_hashes(node):
    pack = node.pack(put("vllm/a.py", "x"), delete("vllm/b.py"), pins={"vllm/a.py": "an older A"})
    message = refusal(node.patch, pack)
    for part in (sha("A = 1\n"), sha("an older A"), "run the pin playbook", sha("B = 1\n"), "no pin"):
        assert part in message


def test_pins_are_written_from_originals_whatever_is_deployed(node):
    node.patch(node.pack(edit("vllm/a.py", "1", "2")))
    pack = node.pack(edit("vllm/a.py", "1", "3"), put("vllm/new.py", ""), pins={})
    assert node.pins(pack)["pins"] == {"p1": {"vllm/a.py": [sha("A = 1\n")]}}


def test_package_versions_are_required(node):
    assert "is 1.0" in refusal(node.patch, node.pack(requires={"packages": {"vllm": ">=2"}}))
    assert "does not find" in refusal(node.patch, node.pack(requires={"packages": {"torch": ""}}))
    assert node.patch(node.pack(put("vllm/n", ""), requires={"packages": {"vllm": "==1.*"}, "platform": "corex"}))[
        "changed"
    ]


def test_new_files_are_readable_whatever_the_umask(node):
    umask = os.umask(0o077)
    try:
        node.patch(node.pack(put("vllm/x/y.py", ""), put("fresh/z.py", ""), put("vllm/tool.sh", "")))
    finally:
        os.umask(umask)
    modes = {path: oct(mode)[-3:] for path, (_, mode, *_) in node.snapshot().items()}
    assert [modes[path] for path in ("vllm/x", "fresh", "vllm/tool.sh")] == ["755"] * 3
    assert [modes[path] for path in ("vllm/x/y.py", "fresh/z.py")] == ["644"] * 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_owners_are_kept_and_inherited(node):
    os.chown(node.site / "vllm", 11, 12)
    os.chown(node.site / "vllm/a.py", 21, 22)
    node.patch(node.pack(put("vllm/a.py", ""), put("vllm/x/y.py", "")))
    found = node.snapshot()
    assert [found[path][2:] for path in ("vllm/a.py", "vllm/x", "vllm/x/y.py")] == [(21, 22), (11, 12), (11, 12)]


def test_a_library_must_be_for_this_machine(node):
    def pack(content):
        return node.pack({"copy": {"src": "k.so", "dest": "vllm/"}}, files={"k.so": content})

    header = Path(sys.executable).read_bytes()[:64]
    assert "not an ELF library" in refusal(node.patch, pack("version https://git-lfs"))
    assert "32-bit" in refusal(node.patch, pack(header[:4] + b"\1" + header[5:]))
    assert "riscv" in refusal(node.patch, pack(header[:18] + b"\xf3\0" + header[20:]))
    assert node.patch(pack(header))["changed"]


@pytest.mark.parametrize("target", ["vllm/link/new.py", "vllm/link/f", "vllm/file_link"])
def test_nothing_is_written_through_a_link(node, target):
    outside = write_files(node.folder / "outside", {"f": "f"})
    (node.site / "vllm/link").symlink_to(outside)
    (node.site / "vllm/file_link").symlink_to(outside / "f")
    before = snapshot(outside)
    assert "symbolic link" in refusal(node.patch, node.pack(put(target, "x"), pins={target: "f"}))
    assert snapshot(outside) == before


def test_the_standard_library_is_not_a_target(node):
    assert "standard library" in refusal(node.patch, node.pack(put("json/x.py", "")))


@pytest.mark.parametrize("make", [Path.mkdir, os.mkfifo])
def test_something_else_in_a_new_files_place_is_refused_also_in_check_mode(node, make):
    make(node.site / "vllm/thing")
    assert "vllm/thing" in refusal(node.patch, node.pack(put("vllm/thing", "")), check=True)


def test_check_mode_shows_the_result_and_leaves_nothing(node):
    large = "x\n" * 200_000
    pack = node.pack(
        edit("vllm/a.py", "1", "2"),
        {"copy": {"src": "big", "dest": "vllm/"}},
        put("vllm/blob", "\0"),
        delete("vllm/b.py"),
    )
    write_files(pack, {"big": large})
    before = snapshot(node.folder)
    predicted = node.patch(pack, check=True, diff=True)
    assert snapshot(node.folder) == before
    shown = [(each["before"], each["after"].split(", mode")[0]) for each in predicted["diff"]]
    blob = sha("\0")
    assert shown == [
        ("A = 1\n", "A = 2\n"),
        ("B = 1\n", ""),
        ("", f"400000 bytes, sha256 {sha(large)}"),
        ("", f"1 bytes, sha256 {blob}"),
    ]
    assert node.patch(pack, diff=True) == predicted


def test_a_file_that_was_changed_after_its_install_is_pinned_only_on_request(node):
    write_files(node.site, {"vllm/a.py": "A = 1  # touched\n"})
    pack = node.pack(edit("vllm/a.py", "1", "2"), pins={})
    assert "may not be originals" in refusal(node.pins, pack)
    assert node.pins(pack, trust_modified=True)["pins"]["p0"] == {"vllm/a.py": [sha("A = 1  # touched\n")]}


def test_only_what_the_node_lacks_is_asked_for(node):
    step = {"copy": {"src": "d", "dest": "vllm/"}}
    node.patch(node.pack(step, files={"d/old": "old"}))
    options, _ = node.options(node.pack(step, files={"d/old": "old", "d/new": "new"}))
    with pytest.raises(Lacking) as raised:
        standalone.patch(options, False, False)
    assert raised.value.needs.names == [sha("new")]
    write_archive(node.folder / "archive", {sha("new"): b"changed on the way"})
    archived = {**options, "archive": str(node.folder / "archive")}
    assert "damaged in transfer" in refusal(standalone.patch, archived, False, False)


@pytest.mark.parametrize(
    ("when", "applies"),
    [({"vllm": ">=1,<2"}, True), ({"vllm": "<1"}, False), ({"vllm": None}, True), ({"absent": ">=1"}, False)],
)
def test_a_step_is_passed_over_outside_its_versions(node, when, applies):
    node.patch(node.pack({**edit("vllm/a.py", "1", "2"), "when": when}, edit("vllm/b.py", "1", "3")))
    assert (node.read("vllm/a.py"), node.read("vllm/b.py")) == ("A = 2\n" if applies else "A = 1\n", "B = 3\n")


def test_a_range_that_cannot_be_judged_is_refused(node):
    step = edit("vllm/a.py", "1", "2")
    assert "no version specifier" in refusal(node.patch, node.pack({**step, "when": {"vllm": "0.35"}}))
    write_files(node.site, {"bare/__init__.py": ""})
    assert "no known version" in refusal(node.patch, node.pack({**step, "when": {"bare": ">1"}}))
