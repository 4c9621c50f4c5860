"""The script step: what a user's patch script does to a private copy of the packages."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from .._base import children, digests, paths
from .._base.errors import FleetError
from . import script_helper
from .sandbox import Copy
from .spec import ScriptStep
from .tree import Staged, Tree
from .watch import Watch

TIMEOUT = 600


class Scripts:
    """Runs the scripts of one tree in `work`, or recalls their results."""

    def __init__(self, tree: Tree, work: str) -> None:
        self.tree = tree
        self.work = os.path.realpath(work)
        self.copy = Copy(tree, os.path.join(self.work, "site"))
        self.watch = Watch(os.path.join(self.work, "spare"))

    def apply(self, step: ScriptStep, pinned: set[str]) -> None:
        tree = self.tree
        wanted = {"vllm", *step["packages"], *pinned, *(path.split("/")[0] for path in tree.staged)}
        tops = set(filter(tree.has_package, wanted))
        key = digests.of_value(
            [
                step["main"],
                step["files"],
                tree.staged,
                {top: tree.version(top) for top in tops},
                tree.survey.installs.interpreter["version"],
            ]
        )
        # The same script may have met different originals in another root, so a key has several results.
        results = tree.blobs.recall(key) or []
        result = next(filter(self._applies, results), None)
        if result is None:
            result = self._run(step, tops)
            results = [result, *results[:3]]
            tree.blobs.remember(key, results)
        tree.keep_memo(key, (after[0] for known in results for after in known["changes"].values() if after))
        for path, after in sorted(result["changes"].items(), key=lambda change: change[1] is not None):
            if after:
                tree.put(path, *after)
            else:
                tree.delete(path)

    def _applies(self, result: dict[str, Any]) -> bool:
        if self.tree.blobs.missing(after[0] for after in result["changes"].values() if after):
            return False
        if any(self._listing(top) != listing for top, listing in result["listings"].items()):
            return False
        return all(self.tree.get(path) == (seen and Staged(*seen)) for path, seen in result["inputs"].items())

    def _listing(self, top: str) -> str:
        return digests.of_value(self.tree.files(top))

    def _run(self, step: ScriptStep, tops: set[str]) -> dict[str, Any]:
        finished, report = self._execute(step, tops)
        repaired = self.watch.repair()  # before anything that could raise, or read a live file
        denied = report["denied"] if report else []
        further = set(filter(None, map(self._package_at, denied))) - self.copy.tops
        if repaired or (denied and not further):
            raise FleetError(
                f"the script writes to the live install by a fixed path ({', '.join((repaired + denied)[:5])}), "
                "which is as it was. Have it locate the package with importlib.util.find_spec."
            )
        if further:  # it found a package that the copy lacked
            return self._run(step, tops | further)
        if not finished.ok:
            raise FleetError(f"the script {finished.explain()}")
        changes = self.copy.changes()
        if not changes:
            raise FleetError(f"the script changed nothing. Fix its anchor, or drop the step. It {finished.explain()}")
        inputs = {path for top in self.copy.tops for path in self.tree.files(top)}
        if report and report["read"] is not None:  # otherwise there is no telling what it read
            inputs.intersection_update(report["read"])
        return {
            "listings": {top: self._listing(top) for top in self.copy.tops},
            "inputs": {path: self.tree.get(path) for path in (*inputs, *changes) if not self.tree.is_link(path)},
            "changes": changes,
        }

    def _execute(self, step: ScriptStep, tops: set[str]) -> tuple[children.Finished, Any]:
        installs = self.tree.survey.installs
        self.copy.show(tops)
        roots = [root.path for top in self.copy.tops for root in installs.find(top)]
        for root in roots:
            self.watch.cover(root)
        home = tempfile.mkdtemp(dir=self.work)
        for name, sha in step["files"].items():
            os.makedirs(os.path.dirname(os.path.join(home, paths.relative(name))), exist_ok=True)
            with open(os.path.join(home, name), "wb") as stream:
                self.tree.blobs.copy_into(sha, stream)
        search = os.pathsep.join(filter(None, (self.copy.folder, installs.env.get("PYTHONPATH"))))
        request = {
            "script": os.path.join(home, step["main"]),
            "copy": self.copy.folder,
            "work": self.work,
            "live": self.tree.survey.sites + roots,
        }
        env = {**installs.env, "PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": home}
        return children.run_helper(script_helper, request, installs.python, env, TIMEOUT)

    def _package_at(self, path: str) -> str | None:
        sites = (site for site in self.tree.survey.sites if paths.is_within(path, site))
        tops = (os.path.relpath(path, site).split(os.sep)[0] for site in sites)
        return next((top for top in tops if top != "." and self.tree.has_package(top)), None)
