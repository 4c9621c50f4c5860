"""Builds and rehearses a staged deploy, while the old server keeps serving."""

from __future__ import annotations

import base64
import os
import tempfile
from dataclasses import replace
from typing import Any, Mapping

from .._base import detached
from .._base.errors import FleetError, given, refuse
from .._files.kernels.build import build
from .._files.kernels.trials import Trials
from .._model import patched as model_view
from .._records.request import Request
from .._records.service import Intent
from .._runtime.runtime import Runtime
from .._slot import staged
from .._slot.slot import Slot
from .._slot.staged import Staged
from .._store.store import Store
from . import rehearsal
from .assembling import assembled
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
            return dict(build(planned, kernel_cache(store), blobs.path, Runtime(request.python, entry.release.env)))

    detached.run(work)


def _export(store: Store, key: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as folder:
        archive = os.path.join(folder, "kernel")
        sha = kernel_cache(store).export(key, archive)
        with open(archive, "rb") as stream:
            return {"sha": sha, "content": base64.b64encode(stream.read()).decode()}


def rehearse(store: Store, release_id: str, first_of_kind: bool, timeout: float) -> dict[str, Any]:
    with Slot.locked(store) as slot:
        cache = kernel_cache(store)
        for planned in _deploy(slot, release_id)[0].kernels:
            if planned["optional"] and cache.result(planned["key"]):
                Trials(cache, planned).note(release_id, None)
    while True:
        result = _rehearse(store, release_id, first_of_kind, timeout)
        if result:
            return result


def _rehearse(store: Store, release_id: str, first_of_kind: bool, timeout: float) -> dict[str, Any] | None:
    """None if one more optional kernel has to be left out."""
    with assembled(_deploy(Slot(store), release_id)[1], read_only=False) as (slot, assembly, __):
        release, changes = assembly.release, assembly.changes
        entry, request = _deploy(slot, release_id)
        if release.id != release_id:
            raise FleetError("The node has changed since this release was staged. Run the deploy again.")
        refuse("These kernels are not built. Run the deploy again:", (planned["name"] for planned in assembly.unbuilt))
        assembly.store_contents()
        refuse("The release failed its rehearsal, and nothing was changed:", model_view.problems(release))
        self_test = rehearsal.can_self_test(entry.kernels, request, release, first_of_kind)
        with rehearsal.rehearsing(changes, request.python, release, timeout) as trial:
            if trial.leaves_out_one_of(entry.kernels):
                return None
            for planned in entry.kernels:
                if not planned["optional"] or (self_test and planned["kernel"]["self_test"]):
                    trial.try_kernel(planned, self_test)
            trial.try_python()
        entry = replace(
            entry, release=release, fingerprint=changes.fingerprint(), rehearsed=True, self_tested=self_test
        )
        staged.save(slot, entry)
    untested = [planned["name"] for planned in entry.kernels if planned["kernel"]["self_test"] and not self_test]
    warnings = assembly.left_out + trial.warnings
    return {"changed": True, "left_out": assembly.left_out, "untested": untested, "warnings": warnings}
