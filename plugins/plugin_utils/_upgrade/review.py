"""Runs the packs' steps on a candidate, as a deploy would, and gives each a verdict."""

from __future__ import annotations

import json
import re
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Dict, Iterator, List, Sequence

from packaging.utils import canonicalize_name

from ...module_utils._base import paths
from ...module_utils._base.errors import FleetError
from ...module_utils._files import steps, versions
from ...module_utils._files.pins import PinCheck
from ...module_utils._files.plan import packages_of
from ...module_utils._files.scripts import Scripts
from ...module_utils._files.sharing import Sharing
from ...module_utils._files.spec import Pack, Step
from ...module_utils._files.survey import STANDALONE, InterpreterSurvey
from ...module_utils._files.tree import Tree
from ...module_utils._store.store import Store
from .._packs.loader import Bundle
from .._reports import tables
from . import imports, upstream
from .candidate import Candidate

_ONLY_ON_NODES = ("shell",)
_ON_A_NODE = "Try it on one, with vllm_rehearse_only."


class Verdict(Enum):
    APPLIES = "applies"
    NEW_PINS = "new pins"
    UPSTREAM = "upstream"
    CONFLICTS = "conflicts"
    SKIPPED = "skipped"
    UNCHECKED = "not checked"


@dataclass
class Finding:
    pack: str
    step: str
    verdict: Verdict
    details: List[str] = field(default_factory=list)
    pins: Dict[str, str] = field(default_factory=dict)  # those that the pack lacks


@dataclass(frozen=True)
class Review:
    version: str
    findings: List[Finding]

    def lines(self) -> list[str]:
        rows = tables.aligned([[each.verdict.value, each.pack, each.step] for each in self.findings])
        shown = [f"On vLLM {self.version}:"]
        for row, finding in zip(rows, self.findings):
            shown += [row, *(f"    {line}" for detail in finding.details for line in detail.splitlines())]
        return shown

    def summary(self, written: list[str]) -> str:
        counts = Counter(finding.verdict for finding in self.findings)
        listed = ", ".join(f"{verdict.value} {counts[verdict]}" for verdict in Verdict if counts[verdict]) or "no step"
        return f"vLLM {self.version}: {listed}" + (f". New pins: {', '.join(written)}" if written else "")


def packages_read(packs: Sequence[Pack]) -> list[str]:
    """Those whose files the steps may need."""
    names = {"vllm"}
    for pack in packs:
        names.update(path.split("/")[0] for path in pack["pins"])
        names.update(top for step in pack["steps"] for top in _needs(step))
    return sorted(names)


def review(bundle: Bundle, candidate: Candidate, home: Path) -> Review:
    with tempfile.TemporaryDirectory(dir=home) as work:
        store = Store(f"{work}/store")
        with store.blobs() as blobs:
            for sha in {sha for pack in bundle.packs for sha in pack["blobs"]}:
                source = bundle.sources[sha]
                blobs.add_bytes(source) if isinstance(source, bytes) else blobs.add_file(str(source), sha)
            survey = InterpreterSurvey(store, store.load(), STANDALONE, candidate.installs, every_root=False)
            tree = Tree(survey, blobs, 0, ["vllm", *(top for pack in bundle.packs for top in packages_of(pack))])
            version = str(tree.version("vllm"))
            return Review(version, _Reviewer(tree, Scripts(tree, Sharing(blobs)), candidate.locked).run(bundle.packs))


def _targets(step: Step) -> list[str]:
    if step["kind"] == "copy":
        return [file["path"] for file in step["files"]]
    return [step["path"]] if step["kind"] in ("edit", "append", "delete") else []


def _needs(step: Step) -> list[str]:
    """The packages without which the step fails."""
    if step["kind"] == "script":
        return step["packages"]
    return [] if step["kind"] == "copy" else [path.split("/")[0] for path in _targets(step)]


class _Reviewer:
    def __init__(self, tree: Tree, scripts: Scripts, locked: dict[str, str]) -> None:
        self.tree, self.scripts, self.locked = tree, scripts, locked
        self.imports: list[tuple[Finding, str, list[imports.Import]]] = []
        self.unapplied: dict[str, str] = {}  # by target: the first step on it that conflicts
        self.unseen: str | None = None  # a script that did not run, and that may change any file

    def run(self, packs: Sequence[Pack]) -> list[Finding]:
        findings: list[Finding] = []
        for pack in packs:
            findings += self._requirements(pack)
            for step in pack["steps"]:
                finding = Finding(pack["name"], step["label"], Verdict.APPLIES)
                finding.verdict = self._passed_over(step, pack, finding.details) or self._try(step, pack, finding)
                if step["why"] and finding.verdict in (Verdict.UPSTREAM, Verdict.CONFLICTS):
                    finding.details.append(f"Why this step exists: {step['why']}")
                if finding.verdict in (Verdict.UNCHECKED, Verdict.CONFLICTS) and step["kind"] in ("script", "shell"):
                    self.unseen = self.unseen or f"{pack['name']}, {step['label']}"
                findings.append(finding)
            for kernel in pack["kernels"]:
                advice = [f"It is built on a node. {_ON_A_NODE}"]
                findings.append(Finding(pack["name"], f"kernel {kernel['name']}", Verdict.UNCHECKED, advice))
        self._check_imports(packs)
        return findings

    def _version(self, top: str) -> str | None:
        return self.tree.version(top) if self.tree.has_package(top) else self.locked.get(canonicalize_name(top))

    def _requirements(self, pack: Pack) -> Iterator[Finding]:
        for top, specifier in pack["packages"].items():
            version, subject = self._version(top), f"requires {top}{specifier}"
            if version is None and not self.tree.has_package(top):
                yield Finding(pack["name"], subject, Verdict.UNCHECKED, [_lacks(top)])
            elif specifier and not (version and versions.satisfies(version, specifier)):
                advice = [f"This is {top} {version}. Widen the range once the steps are right, or drop the pack."]
                yield Finding(pack["name"], subject, Verdict.CONFLICTS, advice)

    def _passed_over(self, step: Step, pack: Pack, details: list[str]) -> Verdict | None:
        limits = {top: (specifier, self._version(top)) for top, specifier in step.get("when", {}).items()}
        for top, (specifier, version) in limits.items():
            if version and not versions.satisfies(version, specifier):
                details.append(f"It is for {top}{specifier}.")
                return Verdict.SKIPPED
        pinned = {path.split("/")[0] for path in pack["pins"]}
        named = self._tops_named(step)
        needed = {*_needs(step), *named.intersection({*pinned, *pack["packages"]})}
        absent = {top for top in needed if not self.tree.has_package(top)}
        absent.update(top for top, (__, version) in limits.items() if version is None)
        if any(top.startswith(paths.MODEL) for top in named):
            details.append("It changes the model, whatever the vLLM is.")
        elif step["kind"] in _ONLY_ON_NODES:
            details.append(f"It needs a node's paths and compilers. {_ON_A_NODE}")
        else:
            details += map(_lacks, sorted(absent))
        return Verdict.UNCHECKED if details else None

    def _tops_named(self, step: Step) -> set[str]:
        if step["kind"] != "diff":
            return {path.split("/")[0] for path in _targets(step)}
        commits = json.loads(self.tree.blobs.read(step["sha"]))["commits"]
        names = [change["new"].split("/") for commit in commits for change in commit]
        return {part for parts in names if "vllm" not in parts for part in parts[:3]}

    def _try(self, step: Step, pack: Pack, finding: Finding) -> Verdict:
        tree, staged = self.tree, dict(self.tree.staged)
        tree.on_touch = check = PinCheck(tree, pack)
        try:
            if self._is_upstream(step, finding):
                return Verdict.UPSTREAM
            self._apply(step, pack)
        except FleetError as error:
            tree.staged.clear()
            tree.staged.update(staged)
            return self._failed(step, error, finding)
        finding.pins = {failure.path: failure.found for failure in check.failed()}
        if step["kind"] == "copy":
            finding.details += (f"It replaces all of {path}, and so undoes what is new in it." for path in finding.pins)
        after = dict(tree.staged)
        changed = [path for path in after if path.endswith(".py") and after[path] != staged.get(path)]
        for path in [] if step["kind"] == "wheel" else changed:
            tree.staged = staged
            before = tree.read(path)
            tree.staged = after
            self.imports.append((finding, path, imports.added(path, before, tree.read(path))))
        return Verdict.NEW_PINS if finding.pins else Verdict.APPLIES

    def _is_upstream(self, step: Step, finding: Finding) -> bool:
        if step["kind"] != "wheel":
            return upstream.has_result(step, self.tree, fails=False)
        name, brought = step["filename"].split("-")[:2]
        version = self._version(name)
        finding.details += [f"It puts {name} {brought} in place of {version}."] if version else []
        return bool(version and versions.satisfies(version, f">={brought.partition('+')[0]}") and "+" not in brought)

    def _apply(self, step: Step, pack: Pack) -> None:
        if step["kind"] != "copy":
            steps.apply(step, pack, self.tree, self.scripts)
            return
        # A deploy would accept that, and nothing would import the file.
        gone = [path for path in _targets(step) if path in pack["pins"] and not self.tree.exists(path)]
        if gone:
            raise FleetError(f"It replaces {', '.join(gone)}, which this version does not have.")
        for file in step["files"]:  # without the check of binaries, which would be for the controller's processor
            self.tree.put(file["path"], file["sha"], file["mode"])

    def _failed(self, step: Step, error: FleetError, finding: Finding) -> Verdict:
        if step["kind"] == "diff" and upstream.has_result(step, self.tree, fails=True):
            finding.details.append("The lines around its changes differ.")
            return Verdict.UPSTREAM
        place = f" (looked in {self.tree.base('vllm').path})"  # a temporary folder
        finding.details += (problem.replace(place, "") for problem in error.problems)
        module = re.search(r"No module named '(\w+)", str(error))
        if module and not self.tree.has_package(module[1]):
            finding.details[:] = [f"It imports {module[1]}, which only a node has. {_ON_A_NODE}"]
            return Verdict.UNCHECKED
        this = f"{finding.pack}, {finding.step}"
        earlier = {self.unapplied.setdefault(path, this) for path in _targets(step)} - {this}
        finding.details += (f"It may only lack the result of {each}." for each in filter(None, (*earlier, self.unseen)))
        return Verdict.CONFLICTS

    def _check_imports(self, packs: Sequence[Pack]) -> None:
        outputs = [output for pack in packs for kernel in pack["kernels"] for output in kernel["outputs"]]
        built = [
            dest + output["src"].rpartition("/")[2] * dest.endswith("/")
            for output in outputs
            for dest in output["dests"]
        ]
        modules = imports.Modules(self.tree, built)
        for finding, path, added in self.imports:
            lacking = list(dict.fromkeys(modules.lacking(path, added)))
            finding.details += lacking
            if lacking:
                finding.verdict, finding.pins = Verdict.CONFLICTS, {}


def _lacks(top: str) -> str:
    return f"It needs {top}. Add {top}==VERSION to vllm_upgrade_to, as a list."
