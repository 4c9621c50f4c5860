"""Hand edits in the files of the server's vLLM that no pack has changed, found by its installer's record."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Dict, Optional

from .._base import digests
from .._base.errors import FleetError
from .._files.base import Base, Drift, walk
from .._files.survey import Survey
from .._model.hashes import Hashes
from .._records.release import Release
from .._store import entries
from .._store.store import Store

FILE = "installs.json"
# A vendor may change its files after their installation, so this kind is shown, and fails nothing.
AS_FOUND = "found modified"
_LOADED = (".py", ".so", ".json", ".jinja")  # the last two are tuned kernels' settings and chat templates

Differing = Dict[str, Optional[str]]  # the hashes of the files that contradict the record. One that is gone has none.


@dataclass(frozen=True)
class _Installs:
    """Each as it was when we first saw it."""

    found: Dict[str, Differing]


def note_as_found(store: Store, survey: Survey, release: Release) -> None:
    """Before a deploy's switch, which holds the lock. If a file cannot be read, `find` says so."""
    if (base := _base(survey, release)) and _key(base) not in _known(store):
        with suppress(FleetError, OSError):
            hashes = Hashes(store, read_only=False)
            _keep(store, base, _originals(base, hashes))
            hashes.save()


def find(store: Store, survey: Survey, release: Release) -> list[Drift]:
    base, served = _base(survey, release), str(release.imported)
    if base is None:
        return []
    hashes, known = Hashes(store, read_only=False), _known(store)
    as_found = known[_key(base)] if _key(base) in known else _originals(base, hashes)
    patched = release.roots[str(release.root)]["files"]
    differing = {name: sha for name, sha in _differing(base, served, hashes).items() if name not in patched}
    with suppress(FleetError, OSError), store.locked(create=False, timeout=0):  # or else they are read again
        _keep(store, base, as_found)
        hashes.save()

    def kind(name: str, sha: str | None) -> str:
        if name in as_found and as_found[name] == sha:
            return AS_FOUND
        return "deleted" if sha is None else "edited" if name in base.installed else "added"

    return [Drift(os.path.join(served, name), kind(name, sha)) for name, sha in sorted(differing.items())]


def _base(survey: Survey, release: Release) -> Base | None:
    """None for an install without a record, such as an editable one. No one edits an image."""
    if release.image or not (release.root and release.root in release.roots):
        return None
    base = survey.base(release.root, release.roots[release.root])
    return None if base.replaced or not any(base.installed.values()) else base


def _differing(base: Base, folder: str, hashes: Hashes) -> Differing:
    recorded = base.installed
    present = {name: os.path.join(folder, name) for name in (walk(folder) if os.path.isdir(folder) else ())}
    watched = [name for name in {*present, *recorded} if recorded.get(name) or name.endswith(_LOADED)]
    shas = hashes.of(present[name] for name in watched if name in present and os.path.isfile(present[name]))
    now = {name: shas.get(present.get(name, "")) for name in watched}
    return {name: sha for name, sha in now.items() if _contradicts(base, name, sha)}


def _contradicts(base: Base, name: str, sha: str | None) -> bool:
    if sha is None:
        return name in base.installed and name.endswith(_LOADED)
    return name not in base.installed or base.installed[name] not in (sha, None)


def _originals(base: Base, hashes: Hashes) -> Differing:
    """Of the vendor's folder, as it is without our patches."""
    ours = {name: entries.sha(base.original(name)) for name in base.record["files"]}
    found = {**_differing(base, base.path, hashes), **ours}
    return {name: sha for name, sha in found.items() if _contradicts(base, name, sha)}


def _key(base: Base) -> str:
    return digests.of_value([base.path, base.installed])


def _known(store: Store) -> dict[str, Differing]:
    return (store.read_disposable(_Installs, FILE) or _Installs({})).found


def _keep(store: Store, base: Base, as_found: Differing) -> None:
    known = _known(store)
    if _key(base) not in known:
        store.write(_Installs({**known, _key(base): as_found}), FILE)
