"""The script and shell steps: what a user's script does to the packages and the model, remembered by its inputs."""

from __future__ import annotations

import os
import re
import select
import socket
import tempfile
from functools import partial
from typing import Any, Callable, Dict, Iterator, cast

from .._base import detached, digests, locks, paths
from .._base.errors import FleetError, refuse
from .._probe import distributions
from .._runtime.runtime import InImage
from .._store.blobs import MEMO
from .._store.store import Store
from . import carried, elf, printed, rebuilt, wheels
from .sandbox import contained, copied, overlaid, world
from .sandbox.job import Job, Outcome
from .sharing import Sharing
from .spec import Pack, ScriptStep, stated
from .tree import Tree

LOCK = "script.lock"
LOCK_TIMEOUT = 4 * 3600.0
_LISTED = 10
# Temporary files, caches and logs, on which no server may rely.
_SCRATCH = re.compile(r"^/(tmp|run|dev/shm|var/(tmp|cache|log|lib/apt))/|/\.cache/|\.(log|lock)$|^/var/lib/dpkg/lock")
_NOT_TAKEN = "The release would lack its write to"
_BARE_IMPORTS = 'for name in {}; do "$PYTHON" -c "import $name"; done; true'
Result = Dict[str, Any]  # as JSON: written, carried, further, printed and elsewhere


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

    def apply(self, step: ScriptStep, pack: Pack) -> None:
        tree, tops = self.tree, self._tops(step, pack)
        setting = {name: it for name, it in stated(step).items() if name not in ("label", "why", "when", "accept")}
        met = [self._node(), {top: world.fingerprint(tree, top) for top in tops}]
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
        self.sharing.note(key, result, set(_contents(result)) - set(step["files"].values()))
        recipe = [{**setting, "files": rebuilt.sources(step, tree), "fail_on": None}, met, result["further"]]
        self._take(step, pack, result, digests.of_value(recipe))
        if result["elsewhere"]:
            listed = ", ".join(result["elsewhere"])
            self.warnings.append(f"Pack {pack['name']}, {step['label']} also wrote, and these are not taken: {listed}")

    def _tops(self, step: ScriptStep, pack: Pack) -> set[str]:
        tree = self.tree
        staged = {path.split("/")[0] for path in tree.staged}
        named = {"vllm", *step["packages"], *(path.split("/")[0] for path in pack["pins"]), *pack["packages"]}
        tops = set(filter(tree.has_package, named - {"torch"}.difference(step["packages"]))) | staged
        return tops | {paths.MODEL} if tree.survey.model else tops

    def _node(self) -> list[object]:
        """What makes nodes of one kind, as far as a script can tell."""
        survey = self.tree.survey
        return [
            self.sharing.kind,
            os.uname().machine,
            survey.installs.interpreter["version"],
            survey.installs.tools(),
            [base.base_version for base in survey.named("torch")[:1]],
            [survey.installs.inside(base.path) for base in survey.named("vllm")[:1]],
        ]

    def _fits(self, step: ScriptStep, result: Result) -> bool:
        if printed.unaccepted(result["printed"], step["accept"]):
            return False
        same = (world.fingerprint(self.tree, top) == seen for top, seen in result["further"].items())
        if self.tree.blobs.missing(_contents(result)) or not all(same):
            return False
        names = carried.given_names(step)
        return "carried" in result or not carried.is_named(step, names, result["written"], self.tree)

    def _run(self, step: ScriptStep, tops: set[str], key: str, older: list[Result]) -> Result:
        """In a process of its own, which outlives this call."""
        store, blobs, shown = self.tree.survey.store, self.tree.blobs, set(tops)
        if os.uname().sysname != "Linux":
            raise FleetError(f"a script can be isolated only on Linux, and this is {os.uname().sysname}. Run it there.")
        at = step["at"]
        if at and any(paths.is_within(*map(os.path.realpath, (path, at))) for path in ("/bin/sh", "/etc", "/tmp")):
            raise FleetError(f"`at` is {at}, which would hide the node's own files. Name the checkout's folder.")

        def keep(file: str, sha: str) -> None:
            os.makedirs(blobs.scratch, 0o700, exist_ok=True)  # an interrupted caller has removed it
            blobs.add_file(file, sha)

        def isolated(what: ScriptStep) -> Outcome:
            with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as work:
                job = Job(what, self.tree, shown, os.path.realpath(work), keep)
                if isinstance(runtime := self.tree.survey.installs, InImage):
                    return contained.run(job, runtime)
                try:
                    return overlaid.run(job)
                except overlaid.Unavailable as error:
                    return copied.run(job, str(error))

        def usual() -> str:
            """What importing the packages prints, before the script has changed them."""
            names = " ".join(top for top in sorted(tops) if top.isidentifier())
            bare = cast(ScriptStep, {**step, "interpreter": ["/bin/sh", "-c", _BARE_IMPORTS.format(names)]})
            return isolated(bare).finished.output

        def attempt() -> Result:
            outcome = isolated(step)
            return {"again": sorted(outcome.further)} if outcome.further else self._judge(step, outcome, tops, usual)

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

    def _judge(self, step: ScriptStep, outcome: Outcome, tops: set[str], usual: Callable[[], str]) -> Result:
        tree, finished, written = self.tree, outcome.finished, outcome.written
        output = finished.output
        hint = "\nA script that it calls has Windows line endings. Save that with LF." if "\\r'" in output else ""
        if not finished.ok:
            ending = finished._replace(output="").explain().rpartition(", ")[0]
            raise FleetError(f"the script {ending}{printed.whole(output)}{hint}")
        lost = self._lost(outcome)
        elsewhere = lost[:_LISTED] + [f"and {len(lost) - _LISTED} more"] * (len(lost) > _LISTED)
        if lost and step["kind"] == "script":  # which has no `accept`
            raise FleetError(
                f"the script wrote {', '.join(elsewhere)}, outside the packages and the model, so the release would "
                "lack that. Have it write into a package, or run it from a `shell` step and `accept` that."
            )
        lines = printed.suspects(output, step["fail_on"])
        if printed.unaccepted(lines, step["accept"]):
            lines = printed.beyond(lines, printed.suspects(usual(), step["fail_on"]))
        lines += [f"{_NOT_TAKEN} {path}" for path in lost]
        printed.refuse_trouble(lines, step["accept"], output, hint)
        if all(staged == tree.get(path) for path, staged in written.items()):
            raise FleetError(
                "the script changed nothing in a package or in the model. Fix its anchor, or drop the step. "
                f"It exited with 0{printed.whole(output)}{hint}"
            )
        refuse("The script left files that cannot be used:", self._unusable(written))
        further = {path.split("/")[0] for path in written} - tops
        return {
            "written": written,
            "carried": carried.survey(step, written, outcome.carried, tree) if outcome.carried else None,
            "further": {top: world.fingerprint(tree, top) for top in further},
            "printed": lines,
            "elsewhere": elsewhere,
        }

    def _lost(self, outcome: Outcome) -> list[str]:
        """The writes that a server might miss. A distribution's commands only call into it, as the old ones do."""
        records = (staged for path, staged in outcome.written.items() if staged and path.endswith(".dist-info/RECORD"))
        rows = [row for staged in records for row in self.tree.blobs.read(staged.sha).decode().splitlines()]
        listed = (path for path in distributions.parse_record(rows) if "/bin/" in path and path.startswith("../"))
        commands = tuple(path[path.rindex("/bin/") :] for path in listed)
        return [path for path in outcome.elsewhere if not (_SCRATCH.search(path) or path.endswith(commands))]

    def _unusable(self, written: dict[str, Any]) -> Iterator[str]:
        blobs = self.tree.blobs
        for path, staged in written.items():
            if staged and elf.is_library(path):
                try:
                    elf.check(path, blobs.path(staged.sha), self.tree.survey.installs.native_program())
                except FleetError as error:
                    yield str(error)

    def _take(self, step: ScriptStep, pack: Pack, result: Result, recipe: str) -> None:
        tree, given = self.tree, set(step["files"].values())
        written = {path: staged and tuple(staged) for path, staged in result["written"].items()}
        if found := result.get("carried"):
            top = carried.top_of(pack["name"])
            files = {
                name: (sha if sha in given else self.builds.settle(recipe, f"{top}/{name}", sha), mode)
                for name, (sha, mode) in found["files"].items()
            }
            written.update(carried.take(step, pack["name"], {**found, "files": files}, written, tree))
        for path in [path for path in written if path.endswith(".dist-info/RECORD") and written[path]]:
            # pip has installed a distribution. That is a wheel step, after which its files need no pins.
            listed = distributions.parse_record(tree.blobs.read(written[path][0]).decode().splitlines())
            members = {name: written[name] for name in listed if written.get(name)}
            if path.replace("/RECORD", "/METADATA") in members:
                wheels.install(path.split("/")[0], members, tree)
        check, pinned = tree.on_touch, step["pinned"]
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
    payload = result["carried"]["files"].values() if result.get("carried") else ()
    return [staged[0] for staged in (*result["written"].values(), *payload) if staged]
