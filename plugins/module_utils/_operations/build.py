"""Builds the kernels of a staged deploy, while the old server keeps serving."""

from __future__ import annotations

from typing import Any, Mapping

from .._base import detached
from .._base.errors import FleetError, given
from .._files.kernels.build import build
from .._records.service import Intent
from .._runtime import runtime
from .._slot import staged
from .._slot.slot import Slot
from .._store.store import Store
from .assembly import kernel_cache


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
                cache.receive(key, blobs.path(sent["built"][key]), blobs)
            else:
                _compile(store, release_id, key)
    return {"changed": bool(lacking), "provided": lacking, "exports": {key: cache.export(key) for key in share}}


def _compile(store: Store, release_id: str, key: str) -> None:
    """Takes only the kernel's own lock. The build outlives this call, and the next one finds or awaits it."""
    entry = staged.load(Slot(store), release_id, Intent.DEPLOY)
    installs = runtime.of_release(entry.release, given(entry.request).python)
    planned = next((each for each in entry.kernels if each["key"] == key), None)
    if planned is None:
        raise FleetError(f"Release {release_id} has no kernel with the key {key}.")

    def work() -> dict[str, Any]:
        with store.blobs() as blobs:
            return dict(build(planned, kernel_cache(store), blobs.path, installs))

    detached.run(work)
