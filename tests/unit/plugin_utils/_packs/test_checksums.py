import subprocess

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import paths
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import checksums

from tests.support.pack_files import refusal, sha, write_files

A, B = sha("a"), sha("b")
NAME = "vllm/größe (1).py"
CLEAN = f"{A}  {NAME}\n{B}  {NAME}\n"


def read(tmp_path, content):
    return checksums.read(write_files(tmp_path, {"sums": content}) / "sums", paths.target)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n# note\n  "),
        CLEAN.encode("utf-8-sig") * 2,
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(A, A.upper()),
        CLEAN.replace("  ", " *"),
        CLEAN.replace("  ", " *./"),
        CLEAN.replace("  ", " "),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("vllm/", ".\\vllm\\"),
        f"SHA256 ({NAME}) = {A}\nSHA2-256(./{NAME})= {B}\n",
    ],
)
def test_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == {NAME: [A, B]}


@pytest.mark.parametrize("style", ["--text", "--binary", "--tag"])
def test_reads_what_sha256sum_writes(tmp_path, style):
    names = ["back\\slash", "line\nbreak", "two  spaces", "#hash"]
    write_files(tmp_path, {name: name for name in names})
    written = subprocess.run(["sha256sum", style, *names], cwd=tmp_path, capture_output=True, check=True).stdout
    assert read(tmp_path, written) == {name: [sha(name)] for name in names}


def test_every_bad_line_is_named(tmp_path):
    message = refusal(read, tmp_path, f"{A[:32]}  a\n{A}\n{A}  ../a\n{A[1:]}  a\n{A}  ok\n")
    assert "line 1: expected 64 hex digits, a space and a path, found an MD5 hash" in message
    assert "line 2:" in message and "line 3: '../a' leaves its root" in message and "line 4:" in message
    assert "line 5" not in message
