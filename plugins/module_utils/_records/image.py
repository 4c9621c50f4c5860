"""A container image as a release's runtime."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import List

from .._base import paths


@dataclass(frozen=True)
class Image:
    engine: str  # docker or podman
    id: str  # the engine's name for its content
    ref: str = field(compare=False)  # what the user has called it
    options: List[str] = field(default_factory=list)  # for `run`, each as --flag=value or a switch
    folder: str = ""  # on the node, with a copy of the packages that packs have read

    @property
    def copy(self) -> str:
        """The folder that stands for its /."""
        return os.path.join(self.folder, "root")

    def inside(self, path: str) -> str:
        """What a container calls a path of the copy. Any other has the same name there."""
        return path[len(self.copy) :] if paths.is_within(path, self.copy) else path

    def outside(self, path: str) -> str:
        return os.path.normpath(self.copy + path)
