"""Tries a release in child processes, while the old server keeps serving."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator

from .._base import durable
from .._base.children import Account
from .._base.errors import FleetError, given, refuse
from .._engine import argv
from .._files.changes import Changes
from .._files.kernels import trials
from .._files.kernels.spec import Planned
from .._files.kernels.trials import Trials
from .._model import patched
from .._model.contents import MODEL
from .._probe.selection import offered_gpus, selecting
from .._records.calls import Rehearsed
from .._records.release import Release
from .._records.request import Request
from .._records.service import Intent
from .._runtime import runtime as runtimes
from .._slot import staged
from .._slot.slot import Slot
from .._store.store import Store
from .._supervisor import accounts, registry
from . import preflight, rehearsal_helper
from . import preview as previews
from .assembly import assemble, kernel_cache
from .preview import Preview

SELF_TEST_MIB = 1024  # a GPU context, and a few small tensors


class Rehearsal:
    def __init__(self, store: Store, release: Release, preview: Preview, timeout: float) -> None:
        self.store, self.release, self.preview, self.timeout = store, release, preview, timeout
        self.runtime = preview.runtime
        self.warnings: list[str] = []
        self.account: Account | None = accounts.prepare(store, release.server)
        if self.account and "HOME" not in release.env:
            durable.set_owner(preview.env["HOME"], self.account.uid, self.account.gid)

    def try_python(self) -> None:
        server = self.release.server
        request = {
            "compile": [path for path in self.preview.changed if path.endswith(".py")],
            "removed": [top.split(".")[0] for top in self.preview.removed],
            "models": [server.model] if server and MODEL in self.release.contents else [],
            "imports": self.release.imports,
            "argv": server.argv[2:] if server else None,
            "flags": server.args if server else {},
            "off": argv.switched_off(server.args) if server else [],
            "for_another_machine": not registry.serves(server),
            "named": self.preview.named,
        }
        supervisor = registry.supervisor_of(self.store, server) if server else None
        finished, answer = self.runtime.run_helper(
            rehearsal_helper, request, self.preview.env, self.timeout, self.account, like=supervisor
        )
        self.warnings += answer["warnings"] if answer else []
        problems = list(answer["problems"]) if answer else []
        if not answer or answer["doing"]:
            problems.append(f"{answer['doing'] if answer else 'starting'}: {self.runtime.python} {finished.explain()}")
        problems += self.preview.problems(self.account)
        who = f" as the account {server.user}" if server and server.user else ""
        refuse(
            f"The release failed its rehearsal{who}, and nothing was changed:",
            (each.replace(self.preview.prefix, "") for each in problems),
        )

    def leaves_out_one_of(self, kernels: list[Planned]) -> bool:
        """Notes the last optional kernel that does not load. Its files may hide good ones, so assemble again."""
        for planned in reversed(kernels):
            if planned["optional"]:
                try:
                    self.try_kernel(planned, self_test=False)
                except FleetError as error:
                    Trials(kernel_cache(self.store), planned).note(
                        self.release.id, str(error).replace(self.preview.prefix, "")
                    )
                    return True
        return False

    def try_kernel(self, planned: Planned, self_test: bool) -> None:
        """One that loads and computes wrongly is never tolerated, even if it is optional."""
        cache = kernel_cache(self.store)
        result = cache.result(planned["key"])
        if result is None:
            raise FleetError(f"Kernel {planned['name']} is not built. Run the deploy again.")
        if not Trials(cache, planned).failure(self.release.id):
            env = selecting(
                self.release.platform, self.release.server.args if self.release.server else {}, self.preview.env
            )
            trials.try_loading(planned, result, self.runtime, env, self.account, self.timeout, self_test)


@contextmanager
def rehearsing(changes: Changes, python: str, release: Release, timeout: float) -> Iterator[Rehearsal]:
    with previews.of(release, python, changes) as preview:
        yield Rehearsal(changes.survey.store, release, preview, timeout)


def can_self_test(kernels: list[Planned], request: Request, release: Release, first_of_kind: bool) -> bool:
    """An untried kernel can hang a card, so it meets one GPU first. Others wait for their own stop."""
    if all(planned["toolchain"] == "host" or not planned["kernel"]["self_test"] for planned in kernels):
        return True
    gpus = offered_gpus(request.node, release.server.args if release.server else {}, release.env)
    if not (first_of_kind and gpus):
        return False
    return (gpus[0]["memory_total_mib"] or 0) - (gpus[0]["memory_used_mib"] or 0) >= SELF_TEST_MIB


def _with_todays_gpus(request: Request, release: Release) -> Request:
    """Where staging has only remembered them, they are judged here."""
    server, runtime = release.server, runtimes.of_release(release, request.python)
    if not (server and registry.serves(server) and (fresh := runtime.fresh_gpus(request.interpreter, request.env))):
        return request
    facts = {**request.node, **fresh}
    refuse(preflight.NOT_READY, preflight.gpus(facts, server.args, release.env))
    return replace(request, node=facts)


def rehearse(store: Store, release_id: str, first_of_kind: bool, timeout: float) -> tuple[Rehearsed, list[str]]:
    """Also returns warnings."""
    with Slot.locked(store) as slot:
        cache = kernel_cache(store)
        for planned in staged.load(slot, release_id, Intent.DEPLOY).kernels:
            if planned["optional"] and cache.result(planned["key"]):
                Trials(cache, planned).note(release_id, None)
    while True:
        result = _rehearse(store, release_id, first_of_kind, timeout)
        if result:
            return result


def _rehearse(store: Store, release_id: str, first_of_kind: bool, timeout: float) -> tuple[Rehearsed, list[str]] | None:
    """None if one more optional kernel has to be left out."""
    request = given(staged.load(Slot(store), release_id, Intent.DEPLOY).request)
    with assemble(request, {}, read_only=False) as assembly:
        slot, release, changes = assembly.slot, assembly.release, assembly.changes
        entry = staged.load(slot, release_id, Intent.DEPLOY)
        if release.id != release_id:
            raise FleetError("The node has changed since this release was staged. Run the deploy again.")
        refuse("These kernels are not built. Run the deploy again:", (planned["name"] for planned in assembly.unbuilt))
        assembly.store_contents()
        refuse("The release failed its rehearsal, and nothing was changed:", patched.problems(release))
        request = _with_todays_gpus(request, release)
        self_test = can_self_test(entry.kernels, request, release, first_of_kind)
        with rehearsing(changes, request.python, release, timeout) as trial:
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
    return Rehearsed(assembly.left_out, untested), assembly.left_out + trial.warnings
