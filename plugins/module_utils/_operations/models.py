"""Makes the content of the model, and of all that flags name, a part of a release, and tells whether it is there."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from typing import Iterator

from .._base import children, paths
from .._base.errors import FleetError, refuse
from .._model import contents, named, numbers, patched
from .._model.contents import Parts
from .._model.hashes import Hashes
from .._probe import machine
from .._records.release import Release, Server
from .._slot import credentials
from .._slot.slot import Slot
from .._store import migrations
from .._store.records import view_of
from .._store.store import Store
from .._supervisor import accounts
from .._supervisor.registry import serves

_ROOM = 0.8  # of the available memory
_NEW_ACCOUNT = children.Account(65534, 65534, [])  # like one that is yet to be made, it owns nothing
_NAME_UNREADABLE = 'for file; do test -r "$file" || printf "%s\\n" "$file"; done'


def core(release: Release) -> Parts:
    server = release.server
    return contents.parts(server.model, server.args, release.root) if server and serves(server) else {}


def further(release: Release, store: Store) -> Parts:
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


def as_it_is(release: Release, hashes: Hashes) -> Release:
    """With the digests of the files that are there now."""
    opened, rest = core(release), further(release, hashes.store)
    files = contents.paths(opened) + contents.paths(rest)
    hashes.require_few(files)
    whole = {part: {**rest.get(part, {}), **files} for part, files in opened.items()}
    return replace(
        release,
        contents=contents.digested(opened, hashes),
        further_contents=contents.digested(rest, hashes),
        numbers=numbers.digested(whole, hashes.of(files)),
        shape=None,
    )


def read_ahead(release: Release) -> None:
    """Into the kernel's cache, while the old server still serves, if the model fits there. It only saves time."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        files = contents.paths(core(release))
        for file in files if contents.size(files) < _ROOM * (machine.available_mib() << 20) else ():
            with open(file, "rb") as stream:
                while os.sendfile(nowhere.fileno(), stream.fileno(), None, 1 << 30):
                    pass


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
            or (release.image and role is named.Role.INPUT and not os.path.exists(path))  # the rehearsal looks there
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
    flagged = named.read_by(server.args)
    files = [*filter(os.path.exists, flagged), *filter(contents.is_opened, contents.paths(core(release)))]
    found = children.run(["/bin/sh", "-c", _NAME_UNREADABLE, "sh", *files], 600, {}, account=account)
    for file in found.output.splitlines()[:10]:
        yield f"The account {server.user} cannot read {file}. Give it access to that and to the folders above."


def has_other_shape(release: Release) -> bool:
    return bool(release.shape and release.server and not migrations.has_shape(str(release.server.model), release.shape))


def changed_parts(release: Release, hashes: Hashes, patiently: bool = True) -> list[str]:
    """Those whose files are not the recorded ones, as an operator would call them."""
    changed = {contents.MODEL} if has_other_shape(release) or patched.has_other_originals(release) else set()
    recorded = [(release.contents, core(release))] if release.contents and not changed else []
    if release.further_contents is not None and not changed:
        recorded.append((release.further_contents, further(release, hashes.store)))
    for then, parts in recorded:
        if not patiently:
            hashes.require_few(contents.paths(parts))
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
