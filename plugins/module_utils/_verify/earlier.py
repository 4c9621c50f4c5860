"""The stored baseline that a release is compared with. One that an earlier collection took is completed here."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Iterable

from .._base.errors import given
from .._records.release import Server
from .._slot.slot import Slot
from .baseline import CHAT, CHAT_ODDS, FOLDER, ODDS, Baseline, load, numerics_of

_DECIDING = re.compile(r"config\.json|tokenizer\.\w+|.*\.(safetensors|bin|pt|gguf)")


def latest(slot: Slot, release_ids: Iterable[str]) -> tuple[str | None, Baseline | None]:
    """The first numbers that any of these has given, and whose they are, with what the first known one offered."""
    first = None
    for release_id in release_ids:
        found = load(slot.store, release_id)
        if found and not (found.offers and found.numerics.architecture):
            found = _completed(slot, release_id, found)
        first = first or found
        if first and found and found.has_numbers:
            return release_id, replace(found, offers=first.offers, features=first.features, task=first.task)
    return None, first


def _completed(slot: Slot, release_id: str, stored: Baseline) -> Baseline:
    """An earlier collection noted less. The samples and the release's record tell the rest."""
    shown = {ODDS: stored.fixed, CHAT: stored.chat, CHAT_ODDS: stored.chat}
    is_earliest = not stored.offers
    stored = replace(stored, offers=stored.offers or {name: True for name, found in shown.items() if found})
    release = slot.kept_release(release_id)
    if not (release and release.server and release.server.argv):
        return stored
    now = numerics_of(slot.store, release)
    stored = replace(stored, numerics=replace(stored.numerics, architecture=now.architecture))
    if not is_earliest:
        return stored
    known = replace(stored.numerics, dtype=now.dtype, quantisation=now.quantisation, cache=now.cache)
    model = known.model if os.path.isabs(str(now.model)) else now.model  # a link may lead elsewhere by now
    numbers, successor = now.numbers, slot.release(given(slot.service.release))
    if numbers is None and _has_same_weights(
        release.server, given(successor.server), slot.store.path(FOLDER, f"{release_id}.json")
    ):
        numbers = numerics_of(slot.store, successor).numbers
    return replace(stored, numerics=replace(known, model=model, numbers=numbers))


def _has_same_weights(old: Server, new: Server, witness: str) -> bool:
    """Without digests: in the same folder, nothing that decides its numbers is younger than `witness`."""
    if not (new.model and os.path.isdir(new.model) and old.model == new.model):
        return False
    files = [each for each in Path(new.model).iterdir() if _DECIDING.fullmatch(each.name)]
    is_young = any(each.stat().st_mtime > os.path.getmtime(witness) for each in files if each.exists())
    return not is_young and old.args.get("tokenizer") == new.args.get("tokenizer")
