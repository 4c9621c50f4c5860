"""Fills a node's kernel cache: by compiling, or from another node's archive."""

from __future__ import annotations

import base64
import os
import tempfile
from typing import Any, Mapping

from .._base import detached
from .._base.errors import FleetError
from .._kernels.build import build
from .._store import releases
from .._store.store import Store
from . import staged
from .assembly import kernel_cache


def provide(store: Store, options: Mapping[str, Any]) -> dict[str, Any]:
    cache, archive = kernel_cache(store), options["archive"]
    lacking = [key for key in options["kernels"] if cache.result(key) is None]
    for key in lacking:
        if archive:
            cache.receive(key, archive["path"], archive["sha"])
        else:
            _compile(store, options["release"], key)
    return {"changed": bool(lacking), "exports": {key: _export(store, key) for key in options["share"]}}


def _compile(store: Store, release_id: str, key: str) -> None:
    """Takes only the kernel's own lock. The build outlives this call, and the next one finds or awaits it."""
    pending = staged.load(store, release_id)
    planned = next((each for each in pending["kernels"] if each["key"] == key), None)
    if planned is None:
        raise FleetError(f"Release {release_id} has no kernel with the key {key}.")
    python, env = pending["request"]["node"]["python"]["executable"], releases.load(store, release_id)["env"]

    def work() -> dict[str, Any]:
        with store.blobs() as blobs:
            return dict(build(planned, kernel_cache(store), blobs.path, python, env))

    detached.run(work)


def _export(store: Store, key: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as folder:
        archive = os.path.join(folder, "kernel")
        sha = kernel_cache(store).export(key, archive)
        with open(archive, "rb") as stream:
            return {"sha": sha, "content": base64.b64encode(stream.read()).decode()}
