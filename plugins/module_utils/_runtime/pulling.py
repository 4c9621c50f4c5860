"""Which image a name stands for in the node's engine, and keeping that while a release needs it.

We never make or move the tag that the user names. A kept image has a tag of this state folder's, so that it outlives
the user's. One that we have pulled has a second, which servers on one machine share: only such an image is deleted.

pulled/HASH.json  an image that is kept
pulled/HASH.ref   the image that a name last stood for in its registry
pulled/SHA.blob   a layer that bringing.py has taken in, until the image is loaded
"""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Collection, Dict, List, Optional

from .._base import digests, durable, jobs, locks, paths
from .._base.children import Finished
from .._base.errors import MAKE_ROOM, FleetError
from .._records.service import read_service
from .._store.store import Store
from .._supervisor.containers import Engine

FOLDER = "pulled"
TIMEOUT = 6 * 3600
OURS = "localhost/fleetops-vllm/"
_PULLED = OURS + "pulled:"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# What an engine prints, and what to do about it.
_ADVICE = {
    r"no space left": f"The engine's disk is full. {MAKE_ROOM}",
    r"no matching manifest|no image found in (manifest list|image index)": "It is for another architecture.",
    r"unauthorized|denied|authentication required|no basic auth|invalid username": (
        "The registry refused the login, or has no such image. Check vllm_registry_login and the image's name."
    ),
}
# An image's own command that loses nothing by being replaced.
_ONLY_SERVES = re.compile(
    r"(nvidia_entrypoint\.sh |(tini|dumb-init) (-- )?)?"
    r"(vllm (serve )?|python[\d.]* (-u )?-m vllm\.entrypoints\.openai\.api_server |(ba)?sh (-c )?)?"
)
# What an engine prints if the registry has given no answer about the image.
_OUTAGE = re.compile(
    r"dial tcp|network is unreachable|connection (refused|reset)|time(d )?out|deadline exceeded|\bEOF\b"
    r"|too ?many ?requests|internal server error|bad gateway|service unavailable",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Blob:
    sha: str
    size: int
    unpacked: str = ""  # a layer's digest, as an engine lists it


@dataclass(frozen=True)
class Variant:
    """What a name stands for on one architecture."""

    id: str
    source: str  # a name with a digest, by which it can be pulled, if it can
    blobs: List[Blob] = field(default_factory=list)  # its settings, and then its layers


@dataclass(frozen=True)
class Wanted:
    image: str  # as the user wrote it
    source: str  # the same in full. It is empty for a name that no registry has.
    engine: Optional[str]
    options: List[str]
    relies_on: List[str] = field(default_factory=list)  # the image's settings that a pasted line would have run
    variants: Dict[str, Variant] = field(default_factory=dict)  # by architecture. With none, the engine decides.
    why_not: str = ""  # the registry did not answer the controller
    ticket: str = ""  # equal for all calls of a run
    is_public: bool = False  # the registry has shown it without a login


@dataclass(frozen=True)
class Found:
    id: str  # the engine's
    architecture: str
    source: str = ""  # as a Variant's
    is_assumed: bool = False  # as a _Meant's


@dataclass(frozen=True)
class _Kept:
    engine: str
    id: str
    tag: str
    source: str = ""  # as a Variant's


@dataclass(frozen=True)
class _Meant:
    tag: str
    source: str
    ticket: str  # of the run in which the engine looked the name up
    is_assumed: bool = False  # no registry could be asked, so it is the image that the server has


class Depot:
    """`login` is the registry's user and password, in Base64."""

    def __init__(self, store: Store, wanted: Wanted, login: str | None) -> None:
        self.store, self.wanted, self.login, self.engine = store, wanted, login, Engine.find(wanted.engine, store)
        self.architecture = _ARCHITECTURES.get(os.uname().machine, os.uname().machine)
        self.variant = wanted.variants.get(self.architecture)
        self._meant_file = f"{digests.of_value([self.engine.name, wanted.image])}.ref"
        if wanted.variants and not self.variant:
            raise self._foreign(" and ".join(sorted(wanted.variants)))

    def present(self, read_only: bool) -> Found | None:
        """Only a name that the engine alone can look up is pulled here, so that nothing to do stays one call."""
        found = self.find(read_only)
        if not (found or self.variant or read_only) and self._meant() and self._attend(self._pull):
            found = self.find(read_only)
        if found and self.wanted.relies_on:
            self._refuse_entrypoint(self._details(found.id).get("Config") or {})
        return found

    def _refuse_entrypoint(self, settings: dict[str, Any]) -> None:
        words = [word for name in self.wanted.relies_on for word in settings.get(name) or []]
        if not _ONLY_SERVES.fullmatch("".join(f"{os.path.basename(word)} " for word in words)):
            raise FleetError(
                f"vllm_command relies on how {self.wanted.image} starts, with {words[0]}. That is not run here, and "
                "does more than start vLLM, so nothing was stopped. Give the line `--entrypoint vllm` and `serve` with "
                "all flags. Put its variables into vllm_env, and its changes to files into a pack."
            )

    def find(self, read_only: bool) -> Found | None:
        """Unless `read_only`, the image is kept from now on."""
        wanted, variant, meant = self.wanted, self.variant, self._meant()
        if variant:
            names, source = [self._tag(variant.id), variant.id, variant.source], variant.source
        elif meant:  # then a tag of the user's may be an older image, and does not count
            is_current = read_only or meant.ticket == wanted.ticket or "@" in wanted.image
            names, source = [meant.tag] * is_current, meant.source
        else:
            names, source = [wanted.image], ""
        details = next(filter(None, map(self.engine.inspect, filter(None, names))), None)
        if details is None:
            return None
        if details["Architecture"] != self.architecture:
            raise self._foreign(details["Architecture"])
        if not read_only and (variant or not meant):
            tag = self._keep(details, source)
            if variant and variant.blobs:
                self._note(_Meant(tag, source, ""), self._meant_file)
        is_assumed = bool(not variant and meant and meant.is_assumed and meant.ticket == wanted.ticket)
        return Found(details["Id"], self.architecture, source, is_assumed)

    def _foreign(self, architectures: str) -> FleetError:
        return FleetError(
            f"The image {self.wanted.image} is for the architecture {architectures}, and this node has "
            f"{self.architecture}. Nothing was stopped. Name an image for that in vllm_runtime."
        )

    def _meant(self) -> _Meant | None:
        return self.store.read_disposable(_Meant, FOLDER, self._meant_file) or self._served(None)

    def _served(self, meant: _Meant | None) -> _Meant | None:
        """The server's image, if it has come from a registry under the wanted name."""
        server = read_service(self.store.load(), self.store.path("state.json")).installed
        image = server.image if server else None
        kept = _kept(self.store, image.id) if image and image.engine == self.engine.name else None
        if not (image and kept):
            return None
        has_the_name = image.ref == self.wanted.image or kept.source == self.wanted.source
        return _Meant(kept.tag, kept.source, "") if has_the_name or (meant and meant.tag == kept.tag) else None

    def _stays(self) -> bool:
        """An outage changes no image, and blocks no other change. Returns whether the server has one to keep."""
        served = None if self.variant else self._served(self._meant())
        if not (served and self.engine.inspect(served.tag)):
            return False
        self._note(replace(served, ticket=self.wanted.ticket, is_assumed=True), self._meant_file)
        return True

    def _tag(self, image_id: str) -> str:
        return f"{OURS}{digests.of_value(self.store.folder)[:12]}:{image_id[7:19]}"

    def _keep(self, details: dict[str, Any], source: str) -> str:
        tag = self._tag(self.variant.id if self.variant else details["Id"])
        name = f"{digests.of_value([self.engine.name, tag])}.json"
        if source or not self.store.read_disposable(_Kept, FOLDER, name):
            self._note(_Kept(self.engine.name, details["Id"], tag, source), name)
        if tag not in _tags(details):
            self.engine.output("tag", details["Id"], tag)
        return tag

    def _note(self, record: object, name: str) -> None:
        if self.store.read_disposable(type(record), FOLDER, name) != record:
            durable.make_folder(self.store.path(FOLDER))
            self.store.write(record, FOLDER, name)

    def _attend(self, work: Callable[[], None]) -> bool:
        def is_done() -> bool:
            return self.find(read_only=False) is not None

        return jobs.attend(self.store.path(FOLDER, f"{self._meant_file[:12]}.job"), self.wanted.ticket, is_done, work)

    def _pull(self) -> None:
        wanted, variant = self.wanted, self.variant
        source = variant.source if variant else wanted.source
        if not variant and "@" not in source and self.engine.inspect(source):
            if self._stays():  # a pull would move the user's tag
                return
            raise FleetError(
                f"{wanted.why_not} The node's own {wanted.image} may be another image than its registry's, so nothing "
                "was stopped. Run again later, or name the image by its digest."
            )
        before = self._all_ids()
        with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as folder:
            pulled = self.engine.run("pull", "--quiet", source, timeout=TIMEOUT, env=self._log_in(folder))
        if not pulled.ok and _OUTAGE.search(pulled.output) and self._stays():
            return
        self._check("pull", pulled)
        details = self._details(source)
        is_new = details["Id"] not in before
        if "@" in source:
            tag = self._arrived(details, source, is_new)
        else:
            repository = source.rpartition(":")[0]
            known = (each.partition("@") for each in details.get("RepoDigests") or [])
            by_tag, source = (
                source,
                next((f"{repository}@{sha}" for name, __, sha in known if repository.endswith(name)), ""),
            )
            tag = self._arrived(details, source, is_new)
            self.engine.output("rmi", by_tag)  # only that tag goes, since the image has ours
        if not variant:
            self._note(_Meant(tag, source, wanted.ticket), self._meant_file)

    def _details(self, name: str) -> dict[str, Any]:
        details = self.engine.inspect(name)
        if details is None:
            raise FleetError(
                f"{self.engine.name} has taken {name}, and does not list it. Check its storage, and run again."
            )
        return details

    def _log_in(self, folder: str) -> dict[str, str]:
        """Returns the variables for the engine's client. Without a login of ours, it uses the node's own."""
        if not self.login:
            return {}
        host = self.wanted.source.partition("/")[0]
        auths = {"https://index.docker.io/v1/" if host == "docker.io" else host: {"auth": self.login}}
        durable.write_json(f"{folder}/config.json", {"auths": auths}, 0o600)
        return {"DOCKER_CONFIG": folder, "REGISTRY_AUTH_FILE": f"{folder}/config.json"}

    def _arrived(self, details: dict[str, Any], source: str, is_new: bool) -> str:
        tag = self._keep(details, source)
        if is_new:
            self.engine.output("tag", details["Id"], _PULLED + details["Id"][7:19])
        return tag

    def _check(self, verb: str, finished: Finished) -> None:
        if not finished.ok:
            advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, finished.output, re.IGNORECASE))
            raise FleetError(
                f"The node cannot {verb} {self.wanted.image}, and nothing was stopped. "
                f"{next(advice, 'Put right what its engine says.')}\n{self.engine.name} {finished.explain()}"
            )

    def _all_ids(self) -> set[str]:
        listed = self.engine.output("images", "--all", "--quiet", "--no-trunc")
        return {f"sha256:{each}" for each in re.findall(r"\b[0-9a-f]{64}\b", listed)}


def collect(store: Store, used: Collection[str]) -> None:
    """Lets go of all images but those with these ids. One that cannot be deleted now is tried again next time."""
    folder = store.path(FOLDER)
    if not os.path.isdir(folder):
        return
    with suppress(FleetError), locks.locked(folder, 0):  # a run that is pulling collects afterwards
        records = {name: store.read_disposable(_Kept, FOLDER, name) for name in _names(folder, ".json")}
        for name, kept in records.items():
            with suppress(FleetError):
                if kept and kept.id not in used:
                    _let_go(Engine.of(store, kept.engine), kept)
                    os.remove(store.path(FOLDER, name))
        tags = {kept.tag for kept in records.values() if kept and kept.id in used}
        for name in _names(folder, ".ref"):
            meant = store.read_disposable(_Meant, FOLDER, name)
            if not (meant and meant.tag in tags):
                os.remove(store.path(FOLDER, name))
        for name in _names(folder, ".blob", ".part", ".tar"):
            os.remove(store.path(FOLDER, name))


def _names(folder: str, *endings: str) -> list[str]:
    return [name for name in paths.names(folder) if name.endswith(endings)]


def _kept(store: Store, image_id: str) -> _Kept | None:
    """If the image has come from a registry."""
    records = (store.read_disposable(_Kept, FOLDER, name) for name in _names(store.path(FOLDER), ".json"))
    return next((kept for kept in records if kept and kept.id == image_id and kept.source), None)


def source_of(store: Store, image_id: str) -> str | None:
    """A name with a digest, if the image has come from a registry."""
    kept = _kept(store, image_id)
    return kept.source if kept else None


def _let_go(engine: Engine, kept: _Kept) -> None:
    """An engine deletes an image with its last tag, so that of another's image stays, even if it is ours."""
    tags = _tags(engine.inspect(kept.id) or {})
    mark = tags & {_PULLED + kept.id[7:19]}
    others = tags - mark - {kept.tag}
    if kept.tag in tags and (mark or others):
        engine.output("rmi", kept.tag)
    if mark and not any(tag.startswith(OURS) for tag in others):
        engine.output("rmi", *mark)
        if not others and engine.inspect(kept.id):  # Docker still knows it by its digest
            engine.output("rmi", kept.id)


def _tags(details: dict[str, Any]) -> set[str]:
    return {tag for tag in details.get("RepoTags") or [] if "@" not in tag}
