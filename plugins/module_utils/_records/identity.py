"""When two records are the same release. An id is only a name, and a release gets that of an equal one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Dict, List, Mapping, Optional

from .._base import digests
from .._store import codec
from .._store.records import RootRecord, view_of
from .._store.releases import ID_LENGTH
from .release import Release, Server


@dataclass(frozen=True)
class Identity:
    """All that decides what a server answers. Checks judge a release, and the node's hardware is no part of it."""

    vllm: Optional[str]
    locked: Dict[str, str]
    files: Optional[Dict[str, Any]]
    kernels: List[str]  # cache keys
    contents: Dict[str, str]
    further_contents: Optional[Dict[str, str]]
    server: Optional[Server]
    env: Dict[str, str]

    @classmethod
    def of(cls, release: Release) -> Identity:
        return cls(
            vllm=release.root,
            locked=release.locked,
            files=_files(release.roots),
            kernels=release.kernels,
            contents=release.contents,
            further_contents=release.further_contents,
            server=release.server and as_run(release.server),
            env=release.env,
        )


def as_run(server: Server) -> Server:
    """Without what is only read from its command or from the node, which a later collection may read better."""
    return replace(server, args={}, groups=[], reuses_address=False, needs_tmp=False)


def is_same(one: Release, other: Release) -> bool:
    """Binaries are not reproducible, so where the packs give the same files, a kernel counts by its cache key."""
    first, second = Identity.of(one), Identity.of(other)
    if one.packed and one.packed == other.packed:
        return replace(first, files=None) == replace(second, files=None)
    return first == second


def packed(roots: Mapping[str, RootRecord]) -> str:
    """For `Release.packed`, before the kernels' files are added."""
    return digests.of_value(_files(roots))


def new_id(release: Release) -> str:
    """Like nodes get the same one, and so does a run with --check. Nothing else rests on how it is made."""
    return digests.of_value([codec.encode(replace(Identity.of(release), files=None)), release.packed])[:ID_LENGTH]


def _files(roots: Mapping[str, RootRecord]) -> dict[str, Any]:
    return {path: {**record, "view": bool(view_of(record))} for path, record in roots.items()}
