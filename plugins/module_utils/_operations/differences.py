"""What differs between two releases, in an operator's words."""

from __future__ import annotations

import json
import os
from dataclasses import fields
from typing import Any, Iterator, Mapping, NamedTuple

from .._base import digests, paths
from .._model.contents import MODEL
from .._probe.gpus import SELECTORS
from .._records.image import Image
from .._records.release import Rank, Release, Server
from .._records.request import ServerRequest
from .._store import entries
from .._store.releases import ID_LENGTH
from . import models

# A server's plain settings, with the variables that set them.
_SETTINGS = {
    each.name: f"vllm_service_{each.name}" if each.name in ("manager", "name") else f"vllm_{each.name}"
    for each in fields(ServerRequest)
    if each.name not in ("model", "args", "rank")
}
# These say where on a node something is, and not what it is.
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_PLACES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VLLM_HOST_IP", *_INTERFACES, *SELECTORS)


class Difference(NamedTuple):
    text: str
    new: object  # the value that it changes to, where the text does not show it


def between(old: Release, new: Release) -> list[Difference]:
    """The most telling come first."""
    found = [*_images(old.image, new.image), *_locked(old.locked, new.locked), *_packs(old, new)]
    if old.server and new.server:
        found += _contents(old, new, old.server, new.server)
        found += _servers(old.server, new.server)
    # A variable's value is not shown: people do put tokens there.
    found += named("variable", old.env, new.env)
    if old.vendors_version and new.vendors_version and old.vendors_version != new.vendors_version:
        found.insert(0, Difference(f"vLLM {old.vendors_version} -> {new.vendors_version}", None))
    if not (old.image or new.image):
        ways = ("in_place" if each.imported == each.root else "beside" for each in (old, new))
        found += _changed("vllm_install", *ways)
    if old.kernels != new.kernels:
        found.append(Difference("the kernels changed", new.kernels))
    if old.locked and new.locked and old.locked != new.locked:  # these follow from that
        found = [each for each in found if not each.text.startswith(("interpreter ", "variable PATH changed"))]
    return [*found, *named("file", _files(old), _files(new), absent="restored", added="changed")]


def of_checks(old: Release, new: Release) -> list[Difference]:
    """What judges a release, and is no part of it."""
    before, after = ({check["name"]: check for check in each.checks + each.pack_checks} for each in (old, new))
    logs = [name for name in ("forbid_log", "require_log", "allow_log") if getattr(old, name) != getattr(new, name)]
    return [*named("check", before, after), *(Difference(f"the texts of {name} changed", None) for name in logs)]


def configuration(release: Release) -> str:
    """Equal on nodes that differ only in their hardware, addresses, ports and folders."""
    server = release.server
    parts = [
        [pack.digest for pack in release.packs],
        release.vendors_version,
        {name: value for name, value in release.env.items() if name not in _PLACES},
        server and [server.args, MODEL in release.contents or server.model, server.manager, server.user],
        release.locked,
        release.contents,
        release.further_contents or {},
        *([release.image.id] if release.image else []),
    ]
    return digests.of_value(parts)[:ID_LENGTH]


def digest(differences: list[Difference]) -> str:
    """Equal on nodes that get the same change."""
    return digests.of_value(differences)[:ID_LENGTH]


def named(
    what: str, old: Mapping[str, Any], new: Mapping[str, Any], absent: str = "removed", added: str = "added"
) -> Iterator[Difference]:
    for name in sorted({*old, *new}):
        if name not in new:
            yield Difference(f"{what} {name} {absent}", None)
        elif name not in old or old[name] != new[name]:
            yield Difference(f"{what} {name} {'changed' if name in old else added}", new[name])


def _images(old: Image | None, new: Image | None) -> Iterator[Difference]:
    before, after = (each and f"{each.ref} ({each.id.partition(':')[2][:ID_LENGTH]})" for each in (old, new))
    if not (old and new):
        yield from [Difference(f"image {before or 'unset'} -> {after or 'unset'}", new and new.id)] * (old != new)
        return
    if old.id != new.id:
        yield Difference(f"image {before} -> {after}" + ": its tag has moved" * (old.ref == new.ref), new.id)
    yield from _changed("the engine", old.engine, new.engine)
    if old.options != new.options:
        yield Difference("the container's options changed", new.options)


def _locked(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Difference]:
    """vLLM's own version is told apart, as it is without a lock."""
    if not (old and new):
        yield from _changed("vllm_runtime", *("a lock" if each else None for each in (old, new)))
        return
    for name in sorted({*old, *new} - {"vllm"}):
        yield from _changed(f"package {name}", old.get(name), new.get(name))


def _packs(old: Release, new: Release) -> Iterator[Difference]:
    after = {pack.name: pack.digest for pack in new.packs}
    # Where a digest is not known, the files below tell what has changed in a pack.
    before = {pack.name: pack.digest or after.get(pack.name) for pack in old.packs}
    yield from named("pack", before, after)
    if [name for name in before if name in after] != [name for name in after if name in before]:
        yield Difference("the packs' order changed", list(after))


def _shown(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, sort_keys=True, ensure_ascii=False).strip('"')
    return text if len(text) <= 60 else f"{text[:30]}...{text[-27:]}"


def _changed(what: str, old: object, new: object) -> Iterator[Difference]:
    if old != new:
        yield Difference(f"{what} {_shown(old)} -> {_shown(new)}", new)


def _contents(old: Release, new: Release, before: Server, after: Server) -> Iterator[Difference]:
    """What has changed behind the same name."""
    changed = {part for part, digest in new.contents.items() if old.contents.get(part, digest) != digest}
    further = new.further_contents or {}
    if old.further_contents is not None and new.further_contents is not None:
        changed.update(part for part, __ in old.further_contents.items() ^ further.items())

    def now(part: str) -> object:
        core = new.contents.get(part)
        return [core, further[part]] if part in further else core

    if before.model == after.model and (MODEL in changed or models.has_other_shape(old)):
        yield Difference(f"model {_shown(after.model)} has other files", now(MODEL))
    for flag in sorted(changed - {MODEL}):
        if before.args.get(flag) == after.args.get(flag):
            yield Difference(f"--{flag} has other files", now(flag))


def _servers(old: Server, new: Server) -> Iterator[Difference]:
    yield from _changed("model", old.model, new.model)
    for name in sorted({*old.args, *new.args}):
        yield from _changed(f"flag --{name}", old.args.get(name), new.args.get(name))
    yield from _changed("interpreter", *(next(iter(each.argv), None) for each in (old, new)))
    for name, variable in _SETTINGS.items():
        yield from _changed(variable, getattr(old, name), getattr(new, name))
    yield from _ranks(old.rank, new.rank)


def _ranks(old: Rank | None, new: Rank | None) -> Iterator[Difference]:
    yield from _changed("vllm_replica", *(each and f"{each.replica} ({' '.join(each.hosts)})" for each in (old, new)))
    if old and new and old.hosts == new.hosts:
        yield from _changed("the head's address", old.head, new.head)
        yield from _changed("vllm_replica_port", old.port, new.port)
        changed = [host for host, before, now in zip(new.hosts, old.parts, new.parts) if before != now]
        if changed and new.hosts[new.number] not in changed:
            yield Difference(f"a change on {', '.join(changed)}", None)


def _files(release: Release) -> dict[str, object]:
    return {
        paths.shown(os.path.normpath(os.path.join(root["top"], path))): entries.sha(file["current"])
        for root in release.roots.values()
        for path, file in root["files"].items()
    }
