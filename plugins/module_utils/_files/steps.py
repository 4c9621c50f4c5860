"""What each kind of step does to a tree."""

from __future__ import annotations

import json

from .._base.errors import FleetError, refuse
from . import diffs, edits, elf, versions, wheels
from .scripts import Scripts
from .spec import CopyStep, Pack, Step
from .tree import Tree


def is_due(step: Step, tree: Tree) -> bool:
    """Whether the packages, as the earlier steps leave them, have the versions that the step is limited to."""
    for top, specifier in step.get("when", {}).items():
        if not tree.has_package(top):
            return False
        version = tree.version(top)
        if specifier and version is None:
            raise FleetError(
                f"it is for {top}{specifier}, and {tree.base(top).path} is of no known version. "
                "Install the package with its metadata, or remove `when`."
            )
        if version and not versions.satisfies(version, specifier):
            return False
    return True


def apply(step: Step, pack: Pack, tree: Tree, scripts: Scripts) -> None:
    if step["kind"] == "copy":
        _copy(step, tree)
    elif step["kind"] == "edit":
        tree.write(step["path"], edits.apply(_existing(step["path"], tree), step["alternatives"], step["path"]))
    elif step["kind"] == "append":
        content = _existing(step["path"], tree)
        if content and not content.endswith(b"\n"):
            content += b"\r\n" if b"\r\n" in content else b"\n"
        tree.write(step["path"], content + tree.blobs.read(step["sha"]))
    elif step["kind"] == "delete":
        _delete(step["path"], tree)
    elif step["kind"] == "diff":
        diffs.apply(json.loads(tree.blobs.read(step["sha"])), tree)
    elif step["kind"] == "wheel":
        wheels.apply(step, tree)
    else:
        scripts.apply(step, pack)


def _existing(path: str, tree: Tree) -> bytes:
    tree.source(path)  # says where it looked, if there is no such file
    tree.on_touch(path, True)  # a failed pin explains a missing anchor, so it is reported too
    return tree.read(path) or b""


def _copy(step: CopyStep, tree: Tree) -> None:
    problems = []
    for file in step["files"]:
        try:
            if elf.is_library(file["path"]):
                elf.check(file["path"], tree.blobs.path(file["sha"]), tree.survey.installs.native_program())
            tree.put(file["path"], file["sha"], file["mode"])
        except FleetError as error:
            problems.append(str(error))
    refuse("Cannot copy:", problems)


def _delete(path: str, tree: Tree) -> None:
    files = [path] if tree.exists(path) else tree.files(path)
    if not files:
        raise FleetError(f"{path} does not exist, so it cannot be deleted. Check the path, or drop the step.")
    for file in files:
        tree.delete(file)
