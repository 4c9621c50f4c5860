"""A verified release, described for a platform that builds its own image. Takes no lock, and writes nothing."""

from __future__ import annotations

import base64
import mmap
import os
import re
import zlib
from dataclasses import dataclass
from typing import Dict, Iterator, List, Mapping, Optional

from .._base import digests, paths, ports
from .._base.blanking import looks_secret, spellings
from .._base.errors import FleetError, given, refuse
from .._engine.traits import API_KEY
from .._files import views
from .._files.base import Base, Drift, walk
from .._files.survey import SERVICE, InterpreterSurvey
from .._probe import distributions
from .._records.release import PackUsed, Release
from .._records.service import Deploy
from .._runtime import images, pulling, runtime
from .._runtime.environments import Environment
from .._runtime.wheel_cache import WheelCache
from .._slot import secrets
from .._slot.slot import Slot
from .._store import entries, releases
from .._store.blobs import Blobs
from .._store.records import Managed, RootRecord
from .._store.store import Store
from .._supervisor.registry import serves

_IN_THEIR_PLACES = (paths.MODEL, views.PAYLOAD)
_DISTINCT = 8  # characters. A shorter secret, such as "test", is in any source file by chance.


@dataclass(frozen=True)
class File:
    path: str  # absolute
    sha: str
    mode: int
    size: int


@dataclass(frozen=True)
class Runtime:
    """An environment of the collection's own, which an image has to make again."""

    folder: str
    python: str  # the name of an interpreter of the same series
    requirements: List[str]


@dataclass(frozen=True)
class Export:
    release: str
    label: str
    time: float
    packs: List[PackUsed]
    left_out: List[str]
    files: List[File]
    links: Dict[str, str]  # to the unchanged files of the model
    deleted: List[str]
    originals: Dict[str, str]  # the SHA-256 of each file that is replaced or deleted, and of a few that tell the vLLM
    command: List[str]
    env: Dict[str, str]
    secrets: List[str]  # the names of the variables that the platform must supply
    port: int
    needs_key: bool
    witness: str  # the folder
    runtime: Optional[Runtime]
    base: str = ""  # the image that the release runs from
    base_user: str = ""  # its USER


def describe(slot: Slot, chosen: str | None, todays: Mapping[str, str]) -> tuple[Export, list[str]]:
    """Also returns warnings."""
    deploy = _deploy(slot, chosen)
    release = slot.release(deploy.release)
    server = release.server
    if not (server and server.argv):
        raise FleetError(f"{deploy.label} is the node as it was found, and has nothing to export. Deploy first.")
    if server.rank:
        raise FleetError(f"Release {release.id} is one rank of {server.rank.replica}. Export a server of one node.")
    installs, supplied = runtime.of_release(release, server.argv[0]), secrets.load(slot.store)
    survey = InterpreterSurvey(slot.store, slot.state, SERVICE, installs, every_root=False)
    known = [pair for env in (todays, *secrets.known(slot.store)) for pair in env.items()]
    hidden = sorted(name for name, value in release.env.items() if _is_secret(name, value, known))
    # A view of a package goes over the vendor's files. Those of the model and of a payload keep their places.
    packages = {root: each for root, each in release.roots.items() if not each["top"].startswith(_IN_THEIR_PLACES)}
    others = [record for root, record in views.among(release.roots).items() if root not in packages]
    managed = _managed(packages)
    written = {**managed, **_managed({record["view"]: record for record in others})}
    used = [survey.base(path, record) for path, record in packages.items()]
    used += [base for name in release.imports for base in survey.named(name.split(".")[0]) if base not in used]
    foreign = _foreign(list(dict.fromkeys(used)))
    with slot.store.blobs() as blobs:
        files = [
            File(installs.inside(path), entry["sha"], entry["mode"], os.path.getsize(blobs.path(entry["sha"])))
            for path, file in sorted(written.items())
            if (entry := file["current"])
        ]
        refuse(
            f"Release {release.id} holds a secret, so nothing was exported. Have the server read it from its "
            "environment, and deploy again:",
            _leaks(server.argv, files, blobs, known + [(name, release.env[name]) for name in hidden]),
        )
    needs_key = not (server.allow_unauthenticated or ports.resolve(server.host).is_loopback)
    originals = {
        **foreign,
        **({} if release.locked else _versions(survey, release, used)),
        **_landmarks(survey, release),
        **{path: file["original"]["sha"] for path, file in managed.items() if file["original"]},
    }
    export = Export(
        release=release.id,
        label=deploy.label,
        time=deploy.time,
        packs=release.packs,
        left_out=release.left_out,
        files=files,
        links={path: to for record in others for path, to in _links(record["view"])},
        deleted=sorted(installs.inside(path) for path, file in managed.items() if not file["current"]),
        originals={installs.inside(path): sha for path, sha in originals.items()},
        command=server.argv,
        env={name: value for name, value in release.env.items() if name not in hidden and name not in supplied},
        secrets=sorted({*supplied, *hidden, *[API_KEY] * needs_key}),
        port=server.port,
        needs_key=needs_key,
        witness=slot.store.path("witness"),
        runtime=_runtime(slot.store, release, server.argv[0]) if release.locked else None,
        base=(pulling.source_of(slot.store, release.image.id) or release.image.ref) if release.image else "",
        base_user=images.settings(release.image).get("User") or "" if release.image else "",
    )
    return export, list(
        _warnings(
            hidden,
            [] if release.image else sorted(foreign),
            survey.drift() if release.id == slot.service.release else [],
        )
    )


def read(store: Store, pieces: list[tuple[str, int, int]]) -> str:
    """These parts of blobs, each as its hash, offset and length: joined, compressed, and as Base64."""
    parts = []
    with store.blobs() as blobs:
        for sha, offset, length in pieces:
            if not re.fullmatch(r"[0-9a-f]{64}", sha):
                raise FleetError(f"{sha!r} is no SHA-256. Leave `pieces` unset.")
            with open(blobs.path(sha), "rb") as stream:
                stream.seek(offset)
                parts.append(stream.read(length))
    return base64.b64encode(zlib.compress(b"".join(parts), 1)).decode()


def _deploy(slot: Slot, chosen: str | None) -> Deploy:
    service, kept = slot.service, releases.stored(slot.store)
    committed = slot.kept_release(service.release)
    if committed and committed.server and not serves(committed.server) and chosen in (None, committed.id):
        return Deploy("baked", service.started_at, committed.id, undone=False)  # nothing verifies an image
    deploys = [deploy for deploy in reversed(service.history) if deploy.release in kept]
    wanted = chosen or service.last_good
    for deploy in deploys:
        if wanted in (deploy.release, deploy.label):
            return deploy
    if not (deploys and chosen):
        raise FleetError(f"{slot.store.folder} has no verified release. Deploy or bake, or correct vllm_state_dir.")
    choices = ", ".join(f"{deploy.label} ({deploy.release})" for deploy in deploys if deploy.time)
    raise FleetError(f"This node keeps no release {chosen}. Set vllm_export_release to a label or an id of: {choices}.")


def _runtime(store: Store, release: Release, python: str) -> Runtime:
    """A node that has installed from an index has no wheels, and so no hashes."""
    environment = Environment(store, os.path.basename(os.path.dirname(os.path.dirname(python))))
    record, hashes = environment.record(), {}
    for sha in record.wheels if record else ():
        wheel = os.path.basename(WheelCache(store).find(sha) or "")
        hashes[re.sub(r"[_.]+", "-", wheel.partition("-")[0]).lower()] = f" --hash=sha256:{sha}"
    if not hashes.keys() >= release.locked.keys():
        hashes = {}
    lines = [f"{name}=={version}{hashes.get(name, '')}" for name, version in sorted(release.locked.items())]
    site = release.roots[given(release.root)]["site"]
    return Runtime(environment.folder, os.path.basename(os.path.dirname(site)), lines)


def _managed(roots: Mapping[str, RootRecord]) -> dict[str, Managed]:
    return {entries.join(root, name): file for root, record in roots.items() for name, file in record["files"].items()}


def _links(view: str) -> Iterator[tuple[str, str]]:
    found = (os.path.join(view, name) for name in walk(view))
    return ((path, os.readlink(path)) for path in sorted(found) if os.path.islink(path))


def _foreign(used: list[Base]) -> dict[str, str]:
    """What a script had done to a package before we came is in no record of the release, which relies on it."""
    files = ((base, name) for base in used for name in base.originals() if not base.is_link(name))
    return {base.absolute(name): given(base.original(name))["sha"] for base, name in files if base.was_modified(name)}


def _versions(survey: InterpreterSurvey, release: Release, used: list[Base]) -> dict[str, str]:
    """The metadata of these packages and of all that they require, any of which may have been upgraded by hand."""
    found, waiting = set(), [base.metadata for base in used]
    while waiting:
        folder = waiting.pop()
        if folder and folder not in found and os.path.isfile(os.path.join(folder, "METADATA")):
            found.add(folder)
            with open(os.path.join(folder, "METADATA"), encoding="utf-8", errors="replace") as stream:
                required = re.findall(r"(?m)^Requires-Dist: *([\w.-]+)(?!.*\bextra *==)", stream.read())
            for name in required:
                waiting += [each for site in survey.sites for each in distributions.named(site, name)][:1]
    ours = {*release.roots, *survey.state["roots"]}
    files = (os.path.join(folder, "METADATA") for folder in found - ours)
    return {file: digests.of_file(file) for file in files}


def _landmarks(survey: InterpreterSurvey, release: Release) -> dict[str, str]:
    """A release that only adds files must not go over another vLLM either."""
    record = release.roots[str(release.root)]
    base, found = survey.base(str(release.root), record), {}
    if base.base_version == record["base_version"]:
        if original := base.original("__init__.py"):
            found[base.absolute("__init__.py")] = original["sha"]
        metadata = os.path.join(base.metadata or "", "METADATA")
        if base.metadata and base.live_version == base.base_version and os.path.isfile(metadata):
            found[metadata] = digests.of_file(metadata)
    return found


def _holds(text: str, secret: str) -> bool:
    if len(secret) < _DISTINCT:
        return len(secret) >= _DISTINCT // 2 and text == secret
    return any(each in text for each in _forms(secret))


def _forms(secret: str) -> set[str]:
    return {each for each in spellings(secret) if len(each) >= _DISTINCT}


def _is_secret(name: str, value: str, known: list[tuple[str, str]]) -> bool:
    """Staging keeps secrets out of a release. An export goes into an image, and so does not rely on that."""
    return looks_secret(name, value) or any(_holds(value, secret) for __, secret in known)


def _leaks(argv: list[str], files: list[File], blobs: Blobs, known: list[tuple[str, str]]) -> Iterator[str]:
    for name, secret in known:
        if any(_holds(word, secret) for word in argv):
            yield f"The server's flags have the value of {name}."
    flag = ""
    for word in argv:
        flag, __, value = word.partition("=") if word.startswith("--") else (flag, "", word)
        if looks_secret(flag.replace("-", "_"), value):
            yield f"The flag {flag or 'for the model'} has a token, or an address with a login."
    forms = {each.encode(errors="surrogateescape"): name for name, secret in known for each in _forms(secret)}
    for file in files:
        if forms and file.size:
            with open(blobs.path(file.sha), "rb") as stream:
                content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            with content:
                names = [name for form, name in forms.items() if content.find(form) >= 0]
            yield from (f"{file.path} has the value of {name}." for name in names)


def _warnings(hidden: list[str], foreign: list[str], drift: list[Drift]) -> Iterator[str]:
    for name in hidden:
        yield f"{name} seems to hold a secret, so it is left out. Give it to the container when that starts."
    if foreign:
        yield (
            f"The release relies on files that are not as their installer left them, such as {foreign[0]}. Its build "
            "fails on an image without the same changes. For the vendor's own, export from a fresh node or container."
        )
    if drift:
        yield f"{drift[0].path} was {drift[0].kind} on the node. The export has the release's own files."
