"""Builds the kernels of a staged deploy, while the old server keeps serving."""

from __future__ import annotations

import base64
import os
import tempfile
from typing import Any, Mapping

from .._base import detached
from .._base.errors import FleetError, given
from .._files.kernels.build import build
from .._records.request import Request
from .._records.service import Intent
from .._runtime import runtime
from .._slot import staged
from .._slot.slot import Slot
from .._slot.staged import Staged
from .._store.store import Store
from .assembly import kernel_cache


def _deploy(slot: Slot, release_id: str) -> tuple[Staged, Request]:
    entry = staged.load(slot, release_id, Intent.DEPLOY)
    return entry, given(entry.request)


def provide_kernels(
    store: Store, release_id: str, keys: list[str], share: list[str], sent: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Fill the node's kernel cache: by compiling, or from a parcel of other nodes' builds."""
    cache = kernel_cache(store)
    lacking = [key for key in keys if cache.result(key) is None]
    with store.blobs() as blobs:
        if sent:
            blobs.receive(sent["path"])
        for key in lacking:
            if sent:
                cache.receive(key, blobs.path(sent["built"][key]), sent["built"][key])
            else:
                _compile(store, release_id, key)
    return {"changed": bool(lacking), "provided": lacking, "exports": {key: _export(store, key) for key in share}}


def _compile(store: Store, release_id: str, key: str) -> None:
    """Takes only the kernel's own lock. The build outlives this call, and the next one finds or awaits it."""
    entry, request = _deploy(Slot(store), release_id)
    planned = next((each for each in entry.kernels if each["key"] == key), None)
    if planned is None:
        raise FleetError(f"Release {release_id} has no kernel with the key {key}.")

    def work() -> dict[str, Any]:
        with store.blobs() as blobs:
            return dict(
                build(planned, kernel_cache(store), blobs.path, runtime.of_release(entry.release, request.python))
            )

    detached.run(work)


def _export(store: Store, key: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as folder:
        archive = os.path.join(folder, "kernel")
        sha = kernel_cache(store).export(key, archive)
        with open(archive, "rb") as stream:
            return {"sha": sha, "content": base64.b64encode(stream.read()).decode()}
