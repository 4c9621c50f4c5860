"""The script and shell steps: what a user's script does to the packages and the model, remembered by its inputs."""

from __future__ import annotations

import os
import select
import shutil
import socket
import tempfile
from functools import partial
from typing import Any, Dict, Iterator

from .._base import detached, digests, locks, paths
from .._base.errors import FleetError, refuse
from .._probe import installs_metadata
from .._sandbox import copied, harvest, overlaid
from .._sandbox.job import Job, Outcome
from .._store.blobs import MEMO
from .._store.store import Store
from . import elf, printed, rebuilt, wheels
from .sharing import Sharing
from .spec import Pack, ScriptStep, ShellStep
from .tree import Tree

LOCK = "script.lock"
LOCK_TIMEOUT = 4 * 3600.0
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang++", "nvcc")
_LISTED = 10
Result = Dict[str, Any]  # as JSON: written, further, printed and elsewhere


def wait_for_script(store: Store) -> None:
    """One that outlived its connection holds the store's lock for longer than a run would wait for that."""
    if os.access(store.path(LOCK), os.W_OK):
        with locks.locked(store.path(LOCK), LOCK_TIMEOUT):
            return


class Scripts:
    """Runs the scripts of one tree, or recalls their results."""

    def __init__(self, tree: Tree, sharing: Sharing) -> None:
        self.tree = tree
        self.sharing = sharing
        self.builds = rebuilt.Builds(tree)
        self.warnings: list[str] = []

    def apply(self, step: ScriptStep | ShellStep, pack: Pack) -> None:
        tree, tops = self.tree, self._tops(step, pack)
        setting = {name: value for name, value in step.items() if name not in ("label", "why", "when", "accept")}
        met = [self._node(), {top: harvest.fingerprint(tree, top) for top in tops}]
        key = digests.of_value([setting, met])
        # A script may reach for further packages, which differ between roots. So a key has several results.
        results = tree.blobs.recall(key) or []
        result = next((each for each in results + self.sharing.received.get(key, []) if self._fits(step, each)), None)
        if result is None:
            if step["kind"] == "shell":
                self.sharing.before_running(key)
            result = self._run(step, tops, key, results[:3])
        if result not in results:
            results = [result, *results[:3]]
            tree.blobs.remember(key, results)
        tree.keep_memo(key, (sha for each in results for sha in _contents(each)))
        self.sharing.note(key, result, _contents(result))
        recipe = [{**setting, "files": rebuilt.sources(step, tree), "fail_on": None}, met, result["further"]]
        self._take(step, result, digests.of_value(recipe))
        if result["elsewhere"]:
            listed = ", ".join(result["elsewhere"])
            self.warnings.append(f"Pack {pack['name']}, {step['label']} also wrote, and these are not taken: {listed}")

    def _tops(self, step: ScriptStep | ShellStep, pack: Pack) -> set[str]:
        tree = self.tree
        staged = {path.split("/")[0] for path in tree.staged}
        named = {"vllm", *step["packages"], *(path.split("/")[0] for path in pack["pins"]), *pack["packages"]}
        tops = set(filter(tree.has_package, named - {"torch"}.difference(step["packages"]))) | staged
        return tops | {paths.MODEL} if tree.survey.model else tops

    def _node(self) -> list[object]:
        """What makes nodes of one kind, as far as a script can tell."""
        survey = self.tree.survey
        compilers = (shutil.which(name, path=survey.installs.env.get("PATH")) for name in _COMPILERS)
        return [
            self.sharing.kind,
            os.uname().machine,
            survey.installs.interpreter["version"],
            [found and os.path.getsize(found) for found in compilers],
            [base.base_version for base in survey.named("torch")[:1]],
            [base.path for base in survey.named("vllm")[:1]],
        ]

    def _fits(self, step: ScriptStep | ShellStep, result: Result) -> bool:
        if step["kind"] == "shell" and printed.unaccepted(result["printed"], step["accept"]):
            return False
        same = (harvest.fingerprint(self.tree, top) == seen for top, seen in result["further"].items())
        return not self.tree.blobs.missing(_contents(result)) and all(same)

    def _run(self, step: ScriptStep | ShellStep, tops: set[str], key: str, older: list[Result]) -> Result:
        """In a process of its own, which outlives this call."""
        store, blobs, shown = self.tree.survey.store, self.tree.blobs, set(tops)
        if os.uname().sysname != "Linux":
            raise FleetError(f"a script can be isolated only on Linux, and this is {os.uname().sysname}. Run it there.")

        def keep(file: str, sha: str) -> None:
            os.makedirs(blobs.scratch, 0o700, exist_ok=True)  # an interrupted caller has removed it
            blobs.add_file(file, sha)

        def attempt() -> Result:
            with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as work:
                job = Job(step, self.tree, shown, os.path.realpath(work), keep)
                try:
                    outcome = overlaid.run(job)
                except overlaid.Unavailable as error:
                    outcome = copied.run(job, str(error))
            return {"again": sorted(outcome.further)} if outcome.further else self._judge(step, outcome, tops)

        def lasting(ours: socket.socket, callers: socket.socket) -> Result:
            """A first deploy that is refused leaves no state folder, so there the caller decides, if it lives."""
            callers.close()
            with locks.locked(store.path(LOCK), LOCK_TIMEOUT):
                try:
                    result = attempt()
                    if "again" not in result and (store.exists or select.select([ours], [], [], 0)[0]):
                        blobs.remember(key, [result, *older])
                        blobs.keep([MEMO + key, *_contents(result)])
                    return result
                finally:
                    os.unlink(store.path(LOCK))

        while True:
            ends = socket.socketpair()
            with ends[0], ends[1]:
                lasts = step["kind"] == "shell" and self.sharing.keeps
                result = detached.run(partial(lasting, *ends) if lasts else attempt)
            if "again" not in result:
                return result
            shown.update(result["again"])

    def _judge(self, step: ScriptStep | ShellStep, outcome: Outcome, tops: set[str]) -> Result:
        tree, finished, written, hint = self.tree, outcome.finished, outcome.written, outcome.hint
        if "\\r'" in finished.output:
            hint += "\nA script that it calls has Windows line endings. Save that with LF."
        if not finished.ok:
            raise FleetError(f"the script {finished.explain()}{hint}")
        lines = []
        if step["kind"] == "shell":
            lines = printed.suspects(finished.output, step["fail_on"])
            if step["fail_on"] != []:  # the script may have left something out for it, without a word
                lines += [f"Blocked: a write to {path}" for path in outcome.blocked]
            printed.refuse_trouble(lines, step["accept"], hint)
        elsewhere = outcome.elsewhere[:_LISTED]
        if len(outcome.elsewhere) > _LISTED:
            elsewhere.append(f"and {len(outcome.elsewhere) - _LISTED} more")
        if all(staged == tree.get(path) for path, staged in written.items()):
            only = f" It wrote only {', '.join(elsewhere)}, which no package or model holds." if elsewhere else ""
            raise FleetError(
                f"the script changed nothing. Fix its anchor, or drop the step.{only} It {finished.explain()}{hint}"
            )
        refuse("The script left files that cannot be used:", self._unusable(written))
        further = {path.split("/")[0] for path in written} - tops
        return {
            "written": written,
            "further": {top: harvest.fingerprint(tree, top) for top in further},
            "printed": lines,
            "elsewhere": elsewhere,
        }

    def _unusable(self, written: dict[str, Any]) -> Iterator[str]:
        blobs = self.tree.blobs
        for path, staged in written.items():
            if staged and elf.is_library(path):
                try:
                    elf.check(path, blobs.path(staged.sha), self.tree.survey.installs.interpreter["executable"])
                except FleetError as error:
                    yield str(error)

    def _take(self, step: ScriptStep | ShellStep, result: Result, recipe: str) -> None:
        tree, given = self.tree, set(step["files"].values())
        written = {path: staged and tuple(staged) for path, staged in result["written"].items()}
        for path in [path for path in written if path.endswith(".dist-info/RECORD") and written[path]]:
            # pip has installed a distribution. That is a wheel step, after which its files need no pins.
            listed = installs_metadata.parse_record(tree.blobs.read(written[path][0]).decode().splitlines())
            members = {name: written[name] for name in listed if written.get(name)}
            if path.replace("/RECORD", "/METADATA") in members:
                wheels.install(path.split("/")[0], members, tree)
        check, pinned = tree.on_touch, step["pinned"] if step["kind"] == "shell" else None
        if pinned is not None:
            tree.on_touch = lambda path, changes: check(path, changes and path.split("/")[0] in pinned)
        try:
            for path, staged in sorted(written.items(), key=lambda each: (each[1] is not None, each[0])):
                if staged:
                    sha = staged[0] if staged[0] in given else self.builds.settle(recipe, path, staged[0])
                    tree.put(path, sha, staged[1])
                elif tree.exists(path):
                    tree.delete(path)
        finally:
            tree.on_touch = check


def _contents(result: Result) -> list[str]:
    return [staged[0] for staged in result["written"].values() if staged]
