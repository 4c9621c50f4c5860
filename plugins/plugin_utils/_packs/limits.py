"""How large a pack may be. Far above real use: these stop a mistake before it fills a memory or a disk."""

from __future__ import annotations

from ...module_utils._base.errors import FleetError

MIB = 1 << 20

MANIFEST_BYTES = 1 * MIB
MANIFEST_DEPTH = 50
MANIFEST_EXPANDED = 16 * MIB  # characters once aliases are expanded; each value counts as at least VALUE_COST
VALUE_COST = 64
CHECKSUMS_BYTES = 16 * MIB
DIFF_BYTES = 128 * MIB
FILES = 50_000  # of all packs together
BUNDLE_BYTES = 8192 * MIB


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise FleetError(
            f"{what} has {size:,} bytes, and the limit is {limit // MIB} MiB. Check that it names what you meant."
        )


def check_count(what: str, count: int) -> None:
    if count > FILES:
        raise FleetError(f"{what} has more than {FILES:,} files, which is the limit. Name only what the node needs.")
