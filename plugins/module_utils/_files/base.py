"""One root as it is now: what the vendor's files were, and how the managed ones have drifted."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Callable, Iterator, NamedTuple, cast

from .._base import paths
from .._base.errors import FleetError
from .._probe import distributions
from .._probe.installs import Root
from .._store import bytecode, entries
from .._store.records import Access, Entry, Managed, RootRecord


class Drift(NamedTuple):
    path: str
    kind: str  # reinstalled, upgraded, edited or deleted


def blank_record(top: str, root: Root, owner: str) -> RootRecord:
    metadata = root.dist_info
    return {
        "top": top,
        "site": root.site,
        "owner": owner,
        "distribution": distributions.distribution_of(os.path.basename(metadata)) if metadata else None,
        "metadata_site": os.path.dirname(metadata) if metadata else root.site,
        "base_version": root.version,
        "version": root.version,
        "files": {},
        "folders": {},
    }


def untouched(record: RootRecord) -> RootRecord:
    """The record of the same root as the vendor left it."""
    blank = {name: value for name, value in record.items() if name != "view"}
    blank.update(files={}, folders={}, version=record["base_version"])
    if record["version"] and not record["base_version"]:  # a wheel brings it: no distribution has it yet
        blank["distribution"] = None
    return cast(RootRecord, blank)


def walk(folder: str, prefix: str = "") -> Iterator[str]:
    """Every file and link below `folder` that is neither bytecode nor a file of ours."""
    with os.scandir(folder) as children:
        for child in children:
            if child.name == bytecode.CACHE or child.name.startswith(paths.RESERVED_PREFIX):
                continue
            if child.is_dir(follow_symlinks=False):
                yield from walk(child.path, prefix + child.name + "/")
            else:
                yield prefix + child.name


class Base:
    def __init__(self, path: str, record: RootRecord, fetch: Callable[[str], None] | None = None) -> None:
        """`fetch` brings the files of a root that is not on the node until it is read."""
        self.path = path
        self._fetch = fetch
        self.record = record
        self.top = record["top"]
        self._live: dict[str, Entry | None] = {}
        self._real_folders = {""}

    def absolute(self, relative: str) -> str:
        if self._fetch:
            self._fetch(self.path)
            self._fetch = None
        return entries.join(self.path, relative)

    @cached_property
    def metadata(self) -> str | None:
        name = self.record["distribution"]
        return next(iter(distributions.named(self.record["metadata_site"], name)), None) if name else None

    @cached_property
    def live_version(self) -> str | None:
        return distributions.version(self.metadata) if self.metadata else None

    @cached_property
    def replaced(self) -> bool:
        """Whether another version was installed, or the root removed, since our commit. Our originals are void."""
        vanished = not os.path.isdir(self.record["site"])
        return vanished or self.live_version != self.record["version"]

    @property
    def base_version(self) -> str | None:
        return self.live_version if self.replaced else self.record["base_version"]

    @cached_property
    def installed(self) -> dict[str, str | None]:
        """The hashes that the vendor's installer recorded. Empty while a wheel of ours has replaced its record."""
        if not self.metadata or self.base_version != self.live_version:
            return {}
        listed = ((*path.partition("/"), sha) for path, sha in distributions.record(self.metadata).items())
        return {relative: sha for top, __, relative, sha in listed if top == self.top}

    def live(self, relative: str) -> Entry | None:
        if relative not in self._live:
            self._refuse_links(relative)
            self._live[relative] = entries.observe(self.absolute(relative))
        return self._live[relative]

    def is_link(self, relative: str) -> bool:
        return os.path.islink(self.absolute(relative))

    def original(self, relative: str) -> Entry | None:
        managed, live = self.record["files"].get(relative), self.live(relative)
        if managed is None:
            return live
        if self.replaced:
            # No installer has rewritten an editable install, or one that has only lost its metadata.
            is_editable = self.record["metadata_site"] != self.record["site"]
            lost_metadata = self.live_version is None and live is not None
            if (is_editable or lost_metadata) and self._is(relative, managed["current"]) and self._present:
                return managed["original"]
            # An installer leaves files that it does not know, and those are still ours.
            left_over = managed["original"] is None and self._is(relative, managed["current"])
            return None if left_over and relative not in self.installed else live
        if self._is(relative, managed["current"]) or self._is(relative, managed["original"]):
            return managed["original"]
        return live if self._as_installed(relative) else managed["original"]

    def was_modified(self, relative: str) -> bool:
        """Whether what we take for the original contradicts the installer's record."""
        original = self.original(relative)
        if original is None or not any(self.installed.values()):
            return False
        return relative not in self.installed or self.installed[relative] not in (original["sha"], None)

    @cached_property
    def _present(self) -> list[str]:
        return list(walk(self.absolute(""))) if os.path.isdir(self.path) else [""] if os.path.isfile(self.path) else []

    def originals(self) -> list[str]:
        """The path of every original file. Links that the vendor put there are listed too."""
        managed, live = self.record["files"], self._present
        return sorted(
            {path for path in live if path not in managed} | {path for path in managed if self.original(path)}
        )

    def folders(self) -> dict[str, Access | None]:
        """The original state of the folders that we made or removed."""
        recorded = self.record["folders"]
        return {path: access for path, access in recorded.items() if access is None or not self.replaced}

    def owner_for_new(self) -> tuple[int, int]:
        """New files belong to the root's owner, where we may give files away."""
        if os.geteuid() != 0:
            return os.geteuid(), os.getegid()
        found = os.stat(self.path if os.path.exists(self.path) else os.path.dirname(self.path))
        return found.st_uid, found.st_gid

    def drift(self) -> list[Drift]:
        kinds = ((path, self._drift(path, managed)) for path, managed in sorted(self.record["files"].items()))
        return [Drift(self.absolute(path), kind) for path, kind in kinds if kind]

    def _drift(self, relative: str, managed: Managed) -> str | None:
        if self.replaced and self.live_version not in (None, self.record["base_version"]):
            return "upgraded"
        if self._is(relative, managed["current"]):
            return None
        if self.live(relative) is None:
            return "deleted"
        vendors = self.replaced or self._is(relative, managed["original"]) or self._as_installed(relative)
        return "reinstalled" if vendors else "edited"

    def _is(self, relative: str, entry: Entry | None) -> bool:
        return entries.sha(self.live(relative)) == entries.sha(entry)

    def _as_installed(self, relative: str) -> bool:
        live = self.live(relative)
        return live is not None and self.installed.get(relative) == live["sha"]

    def _refuse_links(self, relative: str) -> None:
        if relative in self._real_folders:
            return
        self._refuse_links(os.path.dirname(relative))
        if os.path.islink(self.absolute(relative)):
            raise FleetError(
                f"{self.absolute(relative)} is a symbolic link, and a change through it could leave the root. "
                "Replace the link with what it points to."
            )
        self._real_folders.add(relative)


class ModelBase(Base):
    """The model's folder. In a hub's cache every file is a link, and nothing is ever written through one."""

    def live(self, relative: str) -> Entry | None:
        if relative not in self._live:
            self._live[relative] = entries.observe(os.path.realpath(self.absolute(relative)))
        return self._live[relative]

    def is_link(self, relative: str) -> bool:
        return False
