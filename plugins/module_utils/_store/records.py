"""The records that describe files. docs/architecture.md explains the store."""

from __future__ import annotations

from typing import Any, TypedDict, cast

FORMAT = 1
SERVICE_FORMAT = 2  # of the service's part of state.json, and of release records


class Access(TypedDict):
    mode: int
    uid: int
    gid: int


class Entry(Access):
    sha: str


class Managed(TypedDict):
    """One file's vendor state and ours. None means that there is no such file."""

    original: Entry | None
    current: Entry | None


class RootRecord(TypedDict):
    top: str  # its name in the site folder
    site: str
    owner: str  # "service" or "patch"
    distribution: str | None  # whose version tells whether the originals still apply
    metadata_site: str
    base_version: str | None  # the vendor's
    version: str | None  # the one that we left; differs after a wheel step
    files: dict[str, Managed]  # by path below the root; "" for a root that is one file
    folders: dict[str, Access | None]  # the original state of folders that we made (None) or removed


class ViewedRecord(RootRecord):
    """A root that is only read. Its originals stay where they are, and its changes go to a view."""

    view: str  # the path in the state folder that stands for the root's


def view_of(record: RootRecord) -> str | None:
    return cast(ViewedRecord, record).get("view")


class State(TypedDict):
    """While the committed release has views, `views` holds their records, as `roots` does for the others."""

    format: int
    id: str  # marker files name it
    commit: str | None  # of the last finished commit; writing it is what finishes one
    roots: dict[str, RootRecord]  # by real path
    patched: list[str]  # releases of the standalone module, oldest first
    service: Any  # see _records/service.py; None until a release is committed for a service
