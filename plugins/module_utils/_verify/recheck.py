"""New checks for the release that is in service. They verify its server again, and restart nothing."""

from __future__ import annotations

from typing import Any

from .._records.release import Release
from .._records.service import Intent
from .._slot import staged
from .._slot.slot import Slot
from .._store import releases
from .._store.store import Store


def judged(slot: Slot, release_id: str) -> Release:
    """The record whose checks count now. One that is yet to be verified comes before the one that was."""
    attempt = slot.service.attempt
    if attempt and attempt.release == release_id:
        return slot.release(release_id, {release_id: attempt.record})
    entry = staged.peek(slot, release_id, Intent.DEPLOY)
    return entry.release if entry and entry.only_checks else slot.release(release_id)


def conclude(store: Store, release_id: str, has_passed: bool) -> dict[str, Any]:
    with Slot.locked(store) as slot:
        entry = staged.peek(slot, release_id, Intent.DEPLOY)
        if entry and entry.only_checks:
            if has_passed:
                slot.describe_anew(release_id, releases.save(store, entry.release))
            staged.drop(slot, release_id)
    return {"changed": has_passed}
