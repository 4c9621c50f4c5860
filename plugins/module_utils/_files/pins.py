"""Whether a pack was written against the originals that it meets."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from .._base import paths
from .spec import Pack
from .tree import Tree

_ADOPT = (
    "To adopt this node, set vllm_originals (`originals` of the patch module) to a folder or archive of the "
    "package from the vendor's image.\nIf a server runs here, also set vllm_legacy_stop and vllm_legacy_start to "
    "the commands that stop and start it."
)
_NAMED = 3  # files, where all have the same cause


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
        # One fix of a template suits many fine-tunes, so a file of the model needs no pin.
        needed = (failure for failure in found if failure.pins or not paths.is_within(failure.path, paths.MODEL))
        return [failure for failure in needed if failure.found not in failure.pins]


def was_patched(tree: Tree, failure: Failure) -> bool:
    base, relative = tree.locate(failure.path)
    return base.was_modified(relative)


def _may_be_patched(tree: Tree, failure: Failure) -> bool:
    """Without an installer's record, a patched file looks like one of another version."""
    base, __ = tree.locate(failure.path)
    return bool(failure.pins) and base.top != paths.MODEL and not any(base.installed.values())


def explain(tree: Tree, packs: Sequence[Pack], failures: list[Failure], of_steps: list[str]) -> list[str]:
    """A tree's problems. On files that a script has patched, sound steps fail, and would only bury that cause."""
    suspects = failures + _unreached(tree, packs) if of_steps else failures
    return _of_patched(tree, suspects) or _of_unknown(tree, suspects) or problems(tree, failures) + of_steps


def _unreached(tree: Tree, packs: Sequence[Pack]) -> list[Failure]:
    """A step that fails may never touch its files. At first contact, their pins still tell why it failed."""
    found = []
    for pack in packs:
        for path, accepted in pack["pins"].items():
            if path not in tree.from_wheel and path.split("/")[0] in tree.bases and not tree.is_link(path):
                original = tree.original(path)
                is_new = tree.locate(path)[0].path not in tree.survey.state["roots"]
                if is_new and original and original.sha not in accepted:
                    found.append(Failure(f"Pack {pack['name']}", path, original.sha, accepted))
    return found


def _counted(tree: Tree, failures: list[Failure], what: str) -> list[str]:
    by_root: dict[str, list[str]] = {}
    for path in sorted({failure.path for failure in failures}):
        by_root.setdefault(tree.locate(path)[0].path, []).append(path)
    return [
        f"In {tree.survey.installs.inside(root)}, {what}: {', '.join(files[:_NAMED])}"
        + (f" and {len(files) - _NAMED} more." if len(files) > _NAMED else ".")
        for root, files in by_root.items()
    ]


def _of_patched(tree: Tree, failures: list[Failure]) -> list[str]:
    patched = [failure for failure in failures if was_patched(tree, failure)]
    roots = _counted(tree, patched, "these files match no pin, and are not as the installer left them")
    return [f"It seems that a patch script has run here. {_ADOPT}", *roots] if patched else []


def _of_unknown(tree: Tree, failures: list[Failure]) -> list[str]:
    """A few such files are listed in full, like any other that matches no pin."""
    if len({failure.path for failure in failures if _may_be_patched(tree, failure)}) <= _NAMED:
        return []
    return [
        f"Either a patch script has run here, or the packs are for other files. {_ADOPT}\n"
        "If the files are the vendor's, review the packs against them, then run the pin playbook.",
        *_counted(tree, failures, "which has no installer's record, these files match no pin"),
    ]


def problems(tree: Tree, failures: list[Failure]) -> list[str]:
    """One for each root: its files, then the advice once."""
    by_top: dict[str, list[Failure]] = {}
    for failure in failures:
        by_top.setdefault(failure.path.split("/")[0], []).append(failure)
    return _of_patched(tree, failures) or [_of_root(tree, top, found) for top, found in by_top.items()]


def _of_root(tree: Tree, top: str, failures: list[Failure]) -> str:
    base = tree.base(top)
    lines = [f"In {tree.survey.installs.inside(base.path)}, these files match no pin:"]
    for step, path, found, pins in failures:
        expected = f"the pack expects {' or '.join(pins)}" if pins else "the pack has no pin for it"
        lines.append(f"  {step}: {paths.shown(path)} has SHA-256 {found}, and {expected}.")
    if top == paths.MODEL:
        return "\n".join([*lines, "Review the pack against this model, then run the pin playbook."])
    lines.append(f"Review the pack against {top} {base.base_version or 'as installed'}, then run the pin playbook.")
    if any(failure.pins for failure in failures):
        lines.append(f"Or a patch script has run here already. {_ADOPT}")
    return "\n".join(lines)
