"""Makes the content of the model, and of all that flags name, a part of a release, and tells whether it is there."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from typing import Iterator

from .._base import children, digests, paths
from .._base.errors import Damaged, FleetError, refuse
from .._launcher.launcher import STARTED
from .._model import contents, named, numbers
from .._model import patched as view
from .._model.contents import Parts
from .._model.hashes import Hashes
from .._model.identity import model_id
from .._records.release import Release, Server
from .._slot import credentials
from .._slot.slot import Slot
from .._store import releases
from .._store.records import view_of
from .._store.store import Store
from .._supervisor import accounts
from .._supervisor.registry import serves

READ_AT_ONCE = 64 << 20  # bytes. More is read in a call of its own, which holds no lock.
_NEW_ACCOUNT = children.Account(65534, 65534, [])  # like one that is yet to be made, it owns nothing
_NAME_UNREADABLE = 'for file; do test -r "$file" || printf "%s\\n" "$file"; done'


class Unhashed(FleetError):
    """The action plugin answers this by having one node read them, and calling again with their hashes."""

    def __init__(self, files: dict[str, str], size: int) -> None:
        message = "The model's files have changed during this run. Wait until they are complete, then run again."
        super().__init__(message, unhashed=files, unhashed_bytes=size)


def _core(release: Release) -> Parts:
    server = release.server
    return contents.parts(server.model, server.args, release.root) if server and serves(server) else {}


def _further(release: Release, store: Store) -> Parts:
    server = release.server
    if not (server and serves(server)):
        return {}
    return contents.further(server.model, server.args, release.root, [store.folder, *_written(release, False)])


def _written(release: Release, in_model: bool) -> set[str]:
    """The real paths of what its packs write: in packages in place, or else in the view of the model."""
    return {
        os.path.normpath(os.path.join(path, name))
        for path, root in release.roots.items()
        if (root["top"] == paths.MODEL if in_model else not view_of(root))
        for name, file in root["files"].items()
        if file["current"]
    }


def _read(files: list[str], hashes: Hashes, patiently: bool = False) -> dict[str, str]:
    unknown = hashes.unknown(files)
    size = contents.size(unknown.values())
    if size > READ_AT_ONCE and not patiently:
        raise Unhashed(unknown, size)
    return hashes.of(files)


def _as_it_is(release: Release, hashes: Hashes) -> Release:
    """With the digests of the files that are there now."""
    core, further = _core(release), _further(release, hashes.store)
    known = _read(contents.paths(core) + contents.paths(further), hashes)
    whole = {part: {**further.get(part, {}), **files} for part, files in core.items()}
    return replace(
        release,
        contents=contents.digested(core, hashes),
        further_contents=contents.digested(further, hashes),
        numbers=numbers.digested(whole, known),
    )


def own_id(release: Release) -> str:
    """A rank's id hashes the other ranks too."""
    rank = release.server and release.server.rank
    return rank.parts[rank.number] if rank and rank.parts else release.id


def identified(slot: Slot, release: Release, hashes: Hashes) -> Release:
    """`release` with the digests of its files, and an id that hashes them.

    A release from before some of them counted keeps its id, so that an upgrade restarts nothing. The one in service is
    taken to have the content that is there now, and its record says so from then on.
    """
    release = replace(_as_it_is(release, hashes), bare_id=release.id)
    committed = slot.kept_release(slot.service.release)
    if committed and _is_in_service(committed, release):
        return replace(release, id=own_id(committed))
    by_core = _hashed(release.id, release.contents) if release.contents else release.id
    by_all = _hashed(by_core, release.further_contents)
    kept = {name: _sound_release(slot, name) for name in (release.id, by_core)}
    for name, earlier in kept.items():
        if earlier and _files(earlier) == _files(release):
            return replace(release, id=name)
    taken = committed if committed and own_id(committed) == by_core else kept[by_core]
    return replace(release, id=by_all if release.further_contents or (taken and taken.further_contents) else by_core)


def _hashed(name: str, parts: object) -> str:
    return digests.of_value([name, parts])[: releases.ID_LENGTH]


def _sound_release(slot: Slot, name: str) -> Release | None:
    with suppress(Damaged):  # an unused record is dropped later
        return slot.kept_release(name)
    return None


def _is_in_service(committed: Release, new: Release) -> bool:
    is_alike = committed.bare_id == new.bare_id or own_id(committed) in (new.id, _hashed(new.id, committed.contents))
    if not is_alike or committed.further_contents is not None:
        return is_alike and _files(committed) == _files(new)
    return committed.contents.items() <= new.contents.items()


def _files(release: Release) -> object:
    return release.contents, release.further_contents


def complete_record(slot: Slot, new: Release) -> None:
    """Note what the server runs on, where an earlier version of the collection has not."""
    old = slot.kept_release(slot.service.release)
    if old is None:
        return
    if slot.service.credentials is None and not has_other_credentials(slot, old.server):
        slot.note_credentials(credentials.digest(old.server))
    if old.further_contents is not None or not serves(old.server) or _has_other_shape(old):
        return
    if own_id(old) == own_id(new):
        noted = {name: getattr(new, name) for name in ("contents", "further_contents", "numbers", "bare_id")}
        server = old.server and new.server and replace(old.server, args=new.server.args)  # as they are read today
        slot.describe_anew(old.id, releases.save(slot.store, replace(old, server=server, **noted)))
        return
    with suppress(Unhashed):  # a model that is about to be left is not worth reading
        now = _as_it_is(old, Hashes(slot.store, read_only=True))
        if old.contents in ({}, now.contents) and (now.contents or now.further_contents):
            slot.describe_anew(old.id, releases.save(slot.store, now))


def has_other_credentials(slot: Slot, server: Server | None) -> bool:
    """Than those that it was started with."""
    if slot.service.credentials is not None:
        return slot.service.credentials != credentials.digest(server)
    files, mark = filter(os.path.exists, credentials.paths(server)), slot.store.path("run", STARTED)
    started = os.path.getmtime(mark) if os.path.exists(mark) else slot.service.started_at
    return any(os.path.getmtime(file) > started for file in files)


def refuse_unusable(release: Release, is_to_start: bool) -> None:
    server = release.server
    if server and serves(server):
        problems = [*missing(release)] or [*credentials.problems(server)]
        problems = problems or [*(_unreadable(release, server) if is_to_start else ())]
        refuse("The server could not start with these files, so nothing was stopped:", problems)


def missing(release: Release) -> Iterator[str]:
    """What its flags name, and neither the node nor its packs have."""
    provided = {*_written(release, True), *_written(release, False)}
    for flag, path, role in named.by(release.server.args if release.server else {}):
        real = os.path.realpath(path)
        if (
            role is named.Role.OTHER
            or os.access(path, os.R_OK)
            or any(paths.is_within(each, real) for each in provided)
        ):
            continue
        why = "cannot be read by this account" if os.path.exists(path) else "is no file or folder on this node"
        written = f" If the server only writes there, make that folder with an empty file {named.CACHE_TAG} in it."
        advice = "Put that right, or correct vllm_args." + written * (role is named.Role.INPUT)
        yield f"--{flag} names {path}, which {why}. {advice}"


def _unreadable(release: Release, server: Server) -> Iterator[str]:
    if not (server.user and os.geteuid() == 0):
        return
    account = accounts.lookup(server) if accounts.exists(server.user) else _NEW_ACCOUNT
    flagged = [each.path for each in named.by(server.args) if each.role is not named.Role.OTHER]
    files = [*filter(os.path.exists, flagged), *filter(contents.is_opened, contents.paths(_core(release)))]
    found = children.run(["/bin/sh", "-c", _NAME_UNREADABLE, "sh", *files], 600, {}, account=account)
    for file in found.output.splitlines()[:10]:
        yield f"The account {server.user} cannot read {file}. Give it access to that and to the folders above."


def _has_other_shape(release: Release) -> bool:
    return bool(release.server and release.server.model_id not in (None, model_id(release.server.model)))


def changed_parts(release: Release, hashes: Hashes, patiently: bool = True) -> list[str]:
    """Those whose files are not the recorded ones, as an operator would call them."""
    changed = {contents.MODEL} if _has_other_shape(release) or view.has_other_originals(release) else set()
    recorded = [(release.contents, _core(release))] if release.contents and not changed else []
    if release.further_contents is not None and not changed:
        recorded.append((release.further_contents, _further(release, hashes.store)))
    for then, parts in recorded:
        _read(contents.paths(parts), hashes, patiently)
        changed.update(part for part, __ in then.items() ^ contents.digested(parts, hashes).items())
    hashes.save()
    model = release.server and release.server.model
    return [f"The model {model}" if part == contents.MODEL else f"What --{part} names" for part in sorted(changed)]


def reverts_to_other_model(slot: Slot, release: Release) -> bool:
    """The node may be down and its disk full, so large files that have been written count as changed, unread."""
    try:
        return bool(changed_parts(release, Hashes(slot.store, read_only=True), patiently=False))
    except (FleetError, OSError):
        return True
