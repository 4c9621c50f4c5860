"""Hand edits in the files of the server's vLLM that no pack has changed, found by its installer's record."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Iterator

from .._base.errors import FleetError
from .._files.base import Base, Drift, walk
from .._files.survey import Survey
from .._model.hashes import Hashes
from .._records.release import Release
from .._slot.slot import Slot

# A vendor may change its files after their installation, so this kind is shown, and fails nothing.
AS_FOUND = "found modified"
_LOADED = (".py", ".so", ".json", ".jinja")  # the last two are tuned kernels' settings and chat templates


def find(slot: Slot, survey: Survey, release: Release) -> list[Drift]:
    """An install without a record, such as an editable one, has none. A view's own listing tells of edits in that."""
    if release.image or not (release.root and release.root in release.roots):  # no one edits an image
        return []
    base, served = survey.base(release.root, release.roots[release.root]), str(release.imported)
    if base.replaced or not any(base.installed.values()):
        return []
    hashes = Hashes(slot.store, read_only=False)
    patched = release.roots[release.root]["files"]
    found = {name: kind for name, kind in _differing(base, served, hashes) if name not in patched}
    with suppress(FleetError, OSError), slot.store.locked(create=False, timeout=0):  # or else they are read again
        hashes.save()
    return [
        Drift(os.path.join(served, name), kind if _is_since_we_came(slot, base.absolute(name)) else AS_FOUND)
        for name, kind in sorted(found.items())
    ]


def _differing(base: Base, served: str, hashes: Hashes) -> Iterator[tuple[str, str]]:
    present = set(walk(served)) if os.path.isdir(served) else set()
    paths = {name: os.path.join(served, name) for name, sha in base.installed.items() if sha and name in present}
    known = hashes.of(filter(os.path.isfile, paths.values()))
    yield from ((name, "edited") for name, path in paths.items() if known.get(path) != base.installed[name])
    yield from ((name, "added") for name in present - base.installed.keys() if name.endswith(_LOADED))
    yield from ((name, "deleted") for name in base.installed.keys() - present if name.endswith(_LOADED))


def _is_since_we_came(slot: Slot, path: str) -> bool:
    """By the ctime, which `cp -p` cannot keep. A deleted file leaves its time on the folder, as others do too."""
    if os.path.lexists(path):
        first = min((deploy.time for deploy in slot.service.history if deploy.time), default=slot.service.started_at)
        return os.lstat(path).st_ctime > first
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    others = filter(os.path.exists, (slot.store.path("state.json"), os.path.join(path, "__pycache__")))
    return os.stat(path).st_ctime > max(map(os.path.getctime, others))
