"""Whether a pack was written against the originals that it meets."""

from __future__ import annotations

from typing import NamedTuple

from .spec import Pack
from .tree import Tree

_ADOPT = (
    "To adopt this node, set vllm_originals (`originals` of the patch module) to a folder or archive of the "
    "package from the vendor's image, and, if a server runs here, vllm_legacy_stop and vllm_legacy_start to the "
    "commands that stop and start it."
)


class Failure(NamedTuple):
    step: str
    path: str
    found: str  # the original's hash
    pins: list[str]


class PinCheck:
    """Notes the original of each file that one pack touches in one tree."""

    def __init__(self, tree: Tree, pack: Pack) -> None:
        self.tree = tree
        self.pack = pack
        self.step = ""
        self.met: dict[str, tuple[str, str]] = {}  # target path to its original's hash, and the first step on it

    def __call__(self, path: str, changes: bool) -> None:
        # A pinned file that already has the step's result was patched by someone else, so it counts too.
        if path not in self.tree.from_wheel and (changes or path in self.pack["pins"]):
            original = self.tree.original(path)
            if original:
                self.met.setdefault(path, (original.sha, self.step))

    def failed(self) -> list[Failure]:
        found = (Failure(step, path, sha, self.pack["pins"].get(path, [])) for path, (sha, step) in self.met.items())
        return [failure for failure in found if failure.found not in failure.pins]


def was_patched(tree: Tree, failure: Failure) -> bool:
    base, relative = tree.locate(failure.path)
    return base.was_modified(relative)


def problems(tree: Tree, failures: list[Failure]) -> list[str]:
    """One for each root: its files, then the advice once."""
    by_top: dict[str, list[Failure]] = {}
    for failure in failures:
        by_top.setdefault(failure.path.split("/")[0], []).append(failure)
    return [_of_root(tree, top, found) for top, found in by_top.items()]


def _of_root(tree: Tree, top: str, failures: list[Failure]) -> str:
    base = tree.base(top)
    lines = [f"In {base.path}, these files match no pin:"]
    for step, path, found, pins in failures:
        expected = f"the pack expects {' or '.join(pins)}" if pins else "the pack has no pin for it"
        lines.append(f"  {step}: {path} has SHA-256 {found}, and {expected}.")
    patched = {failure.path for failure in failures if was_patched(tree, failure)}
    if patched:
        cause = f"Not as the installer left them: {len(patched)} of these. So a patch script has run here"
        return "\n".join([*lines, f"{cause}, and the originals are gone. {_ADOPT}"])
    lines.append(f"Review the pack against {top} {base.base_version or 'as installed'}, then run the pin playbook.")
    if any(failure.pins for failure in failures):
        lines.append(f"Or a patch script has run here already. {_ADOPT}")
    return "\n".join(lines)
