import pytest

from tests.support.trees import patched_site

pytestmark = pytest.mark.slow


def lines_by_file(*packs):
    site = patched_site(*packs)
    return {path.relative_to(site): sorted(path.read_bytes().splitlines()) for path in site.rglob("*.py")}


def test_the_order_of_the_packs_changes_only_the_order_of_their_lines():
    packs = ["cpu_backend", "honor_host", "engine_fixes", "extra_fields", "qwen3_parsers"]
    assert lines_by_file(*packs) == lines_by_file(*reversed(packs))
