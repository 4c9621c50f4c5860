"""Two names for a release: its id on one node, and its configuration, which nodes share."""

from __future__ import annotations

from .._base import digests
from .._probe.gpus import SELECTORS
from .._records.release import Release
from .._store import codec, releases
from .._store.releases import ID_LENGTH
from .._store.store import Store

# Frozen. One more name here, or another value under one of them, gives every release a new id and restarts every fleet.
# A new field of Server is safe while it has its default, at which the codec leaves it out.
_HASHED = ("owner", "roots", "kernels", "server", "env", "root", "platform")
# Checks judge a release, and are no part of it. The collection's first release hashed them too.
_ONCE_HASHED = ("checks", "pack_checks", "forbid_log")
_BLANK = {"id": "", "blobs": [], "imports": [], "packs": [], "kind": ""}
# These say where on a node something is, and not what it is.
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_PLACES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VLLM_HOST_IP", *_INTERFACES, *SELECTORS)


def release_id(release: Release, checked_like: Release | None = None) -> str:
    """Taken before the kernels' files are added: binaries are not reproducible, so a kernel counts by its cache key."""
    hashed = {name: codec.encode(getattr(release, name)) for name in _HASHED}
    checks: dict[str, object] = {name: getattr(checked_like, name) if checked_like else [] for name in _ONCE_HASHED}
    return digests.of_value({**_BLANK, **hashed, **checks})[:ID_LENGTH]


def on_node(store: Store, release: Release) -> str:
    """A release that got its id when checks counted keeps it, whatever its checks are now."""
    own, stored = release_id(release), releases.stored(store)
    for known in [] if own in stored else stored:
        first = store.read_disposable(Release, "releases", known + ".json")
        if first and release_id(release, checked_like=first) == known:
            return known
    return own


def configuration(release: Release) -> str:
    """Equal on nodes that differ only in their hardware, addresses, ports and folders."""
    server = release.server
    parts = [
        [pack.digest for pack in release.packs],
        release.roots[release.root]["base_version"] if release.root else None,
        {name: value for name, value in release.env.items() if name not in _PLACES},
        server and [server.args, server.model_id or server.model, server.manager, server.user],
        *([release.locked] if release.locked else []),
        release.contents,
        *([release.further_contents] if release.further_contents else []),
    ]
    return digests.of_value(parts)[:ID_LENGTH]
