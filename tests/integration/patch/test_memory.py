"""With 1 GiB of memory, a pack's text is either applied, or refused for a limit that the manual states."""

import base64
import os
import subprocess
import sys

import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import limits

from tests.support.clones import ROOT
from tests.support.pack_files import load, refusal
from tests.support.patch_node import write_wheel

MIB = limits.MIB
MAIL = f"From {'a' * 40} Mon Sep 17 00:00:00 2001\nContent-Transfer-Encoding: base64\n\n".encode()
DIFF = {"diff": {"src": "big"}}
TEMPLATE = {"template": {"src": "big", "dest": "vllm/new.py"}}


def creating(content):
    added = b"+" + content.replace(b"\n", b"\n+")[:-1]
    return b"--- /dev/null\n+++ b/vllm/new.py\n@@ -0,0 +1,%d @@\n%s" % (content.count(b"\n"), added)


def capped(node, pack):
    command = [sys.executable, "-m", "tests.support.capped", node.folder, node.python, pack]
    env = {**os.environ, "PYTHONPATH": "collections"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_127_mib_diff_is_refused_with_the_limit(node):
    pack = node.pack(DIFF, files={"big": creating(b"a\n")})
    os.truncate(pack / "big", 127 * MIB)
    assert "has 133,169,152 bytes, and the limit is 32 MiB. Write the diff for the package's" in capped(node, pack)


@pytest.mark.slow
@pytest.mark.parametrize(("byte", "size"), [(b"a", limits.DIFF_BYTES), (b"\xff", limits.HELD_BYTES // 6)])
def test_a_costly_diff_at_both_limits_is_applied(node, byte, size):
    """One emoji makes every character of a Python text take four bytes, and a stray byte takes six in JSON."""
    lines = limits.DIFF_LINES - 4
    content = "😀\n".encode() + (byte * (size // lines - 2) + b"\n") * lines
    assert capped(node, node.pack(DIFF, files={"big": creating(content)})) == "applied\n"
    assert (node.site / "vllm/new.py").read_bytes() == content


@pytest.mark.slow
def test_a_template_at_both_limits_is_applied(node):
    filler = "-" * (limits.TEMPLATE_BYTES // limits.TEMPLATE_TAGS - len("{{a}}"))
    pack = node.pack(TEMPLATE, files={"big": ("{{a}}" + filler) * limits.TEMPLATE_TAGS})
    assert capped(node, pack) == "applied\n"
    assert node.read("vllm/new.py") == ("x" + filler) * limits.TEMPLATE_TAGS


@pytest.mark.parametrize(
    ("step", "name", "limit"),
    [
        (DIFF, "big", 32),
        (TEMPLATE, "big", 1),
        ({"append": {"src": "big", "path": "vllm/a.py"}}, "big", 16),
        ({"copy": {"checksums": "big", "dest": "vllm/"}}, "big", 16),
        ({"delete": {"path": "vllm/a.py"}}, "pins.sha256", 16),
    ],
)
def test_a_text_that_is_one_byte_too_large_is_refused(node, step, name, limit):
    pack = node.pack(step, files={name: ""})
    os.truncate(pack / name, limit * MIB + 1)
    assert f"{name} has {limit * MIB + 1:,} bytes, and the limit is {limit} MiB" in refusal(load, pack)


@pytest.mark.parametrize(
    ("step", "text", "expected"),
    [
        (DIFF, lambda: creating(b"\n" * 1_000_000), "1,000,003 lines, and the limit is 1,000,000"),
        (DIFF, lambda: MAIL + base64.encodebytes(creating(b"\n" * 1_000_000)), "lines, and the limit is 1,000,000"),
        (DIFF, lambda: b"diff --git " + b"a " * MIB + b"\n", "characters, and the limit is 10,000"),
        (TEMPLATE, lambda: "{{a}}" * 20_001, "20,001 Jinja tags, and the limit is 20,000"),
        ({"copy": {"checksums": "big", "dest": "vllm/"}}, lambda: "\r" * 200_000 + "x", "line 200001: expected"),
    ],
    ids=["lines", "encoded lines", "name", "tags", "bare CRs"],
)
def test_a_text_that_costs_more_than_its_size_is_refused(node, step, text, expected):
    assert expected in refusal(load, node.pack(step, files={"big": text()}))


def test_texts_count_together_across_packs(node, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", MIB)
    first, second = (node.pack(DIFF, files={"big": creating(letter * (MIB // 2) + b"\n")}) for letter in (b"a", b"b"))
    assert len(load(first).sources) == 1
    assert "the limit is 1 MiB. Send large files with a copy step" in refusal(load, first, second)


def test_a_wheels_listing_is_bounded(node):
    pack = node.pack({"wheel": {"src": "*.whl"}})
    write_wheel(pack, "extra", "1", {"extra/__init__.py": "", "other-1.dist-info/RECORD": b"\n" * (16 * MIB + 1)})
    assert "RECORD has 16,777,217 bytes, and the limit is 16 MiB" in refusal(node.patch, pack)
