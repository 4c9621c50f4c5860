"""Whether a pack was written against the originals that it meets."""

from __future__ import annotations

from .spec import Pack
from .tree import Tree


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

    def problems(self) -> list[str]:
        found = ((path, sha, step, self.pack["pins"].get(path, [])) for path, (sha, step) in self.met.items())
        return [f"{step}: {mismatch(self.tree, path, sha, pins)}" for path, sha, step, pins in found if sha not in pins]


def mismatch(tree: Tree, path: str, found: str, pins: list[str]) -> str:
    base, relative = tree.locate(path)
    facts = f"{path} ({base.absolute(relative)}) has SHA-256 {found}, and "
    facts += f"the pack expects {' or '.join(pins)}." if pins else "the pack has no pin for it."
    adopt = (
        "To adopt this node, set vllm_originals (`originals` of the patch module) to a folder or archive of the "
        "package from the vendor's image, and, if a server runs here, vllm_legacy_stop and vllm_legacy_start to the "
        "commands that stop and start it."
    )
    if base.was_modified(relative):
        cause = "It is not as the installer left it: a patch script has run here, and the original is gone."
        return f"{facts}\n{cause} {adopt}"
    review = f"Review the pack against {base.top} {base.base_version or 'as installed'}, then run the pin playbook."
    return f"{facts}\n{review}" + (f" Or a patch script has run here already. {adopt}" if pins else "")
