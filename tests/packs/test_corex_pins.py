"""Of the CoreX fork we have only hashes. A pack that claims to apply there needs a pin for each file that differs."""

from pathlib import Path

import pytest

from tools.layout import CHECKOUT


def hashes(file):
    return {tuple(line.split()) for line in file.read_text().splitlines() if line and not line.startswith("#")}


@pytest.mark.parametrize(
    ("pack", "differing"),
    [
        ("honor_host", 1),
        ("engine_fixes", 4),
        ("extra_fields", 0),
        ("hot_path", 1),
        ("paged_attention_v2", 1),
        ("qwen3_parsers", 1),
        ("qwen3_5", 1),
    ],
)
def test_each_file_that_a_pack_changes_is_pinned_as_the_fork_has_it(pack, differing):
    pins = hashes(CHECKOUT / "files" / "packs" / pack / "pins.sha256")
    changed = {path for _, path in pins}
    needed = {(sha, path) for sha, path in hashes(Path(__file__).with_name("corex_fork.sha256")) if path in changed}
    assert needed <= pins
    assert len(needed) == differing
