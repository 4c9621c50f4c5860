"""How large a pack may be. Far above real use: these stop a mistake before it fills a memory or a disk."""

from __future__ import annotations

from ...module_utils._base.errors import FleetError

MIB = 1 << 20

MANIFEST_BYTES = 1 * MIB
MANIFEST_DEPTH = 50
MANIFEST_EXPANDED = 16 * MIB  # characters once aliases are expanded; each value counts as at least VALUE_COST
VALUE_COST = 64
CHECKSUMS_BYTES = 16 * MIB
# Parsing takes many times a text's size. At these limits, a pack is read and applied within 1 GiB of memory.
DIFF_BYTES = 32 * MIB
DIFF_LINES = 1_000_000
DIFF_NAME = 10_000  # characters
TEMPLATE_BYTES = 1 * MIB
TEMPLATE_TAGS = 20_000
APPENDED_BYTES = 16 * MIB
HELD_BYTES = 128 * MIB  # what all packs keep in memory: parsed diffs, rendered templates and `content`
FILES = 50_000  # of all packs together
BUNDLE_BYTES = 8192 * MIB
UNLISTED_BYTES = 1024 * MIB  # of what only the code around a shell script names; a release may have to carry it

CHECK_NAME = "Check that it names what you meant."
USE_COPY = "Send large files with a copy step, which does not hold them in memory."
SMALLER_DIFF = f"Write the diff for the package's folder alone, or split it. {USE_COPY}"


def check_size(what: str, size: int, limit: int, advice: str = CHECK_NAME) -> None:
    if size > limit:
        raise FleetError(f"{what} has {size:,} bytes, and the limit is {limit // MIB} MiB. {advice}")


def check_number(what: str, number: int, unit: str, limit: int, advice: str) -> None:
    if number > limit:
        raise FleetError(f"{what} has {number:,} {unit}, and the limit is {limit:,}. {advice}")


def check_count(what: str, count: int) -> None:
    if count > FILES:
        raise FleetError(f"{what} has more than {FILES:,} files, which is the limit. Name only what the node needs.")
