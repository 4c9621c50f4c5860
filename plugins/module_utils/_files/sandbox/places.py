"""Which package, if any, a path on the node belongs to."""

from __future__ import annotations

import os

from ..._base import paths
from ..._store import bytecode
from .job import Job


def roots_of(job: Job, top: str) -> list[str]:
    """Every folder in which a script may meet a package. The one that it imports comes last."""
    found = [base.path for base in job.tree.survey.named(top)]
    return list(dict.fromkeys([*found, job.tree.base(top).path]))[::-1]


def is_bytecode(path: str) -> bool:
    return bytecode.CACHE in path.split("/")


class Places:
    def __init__(self, job: Job) -> None:
        self.sites = [site for site in job.tree.survey.sites if os.path.isdir(site)]
        self._roots: dict[str, str] = {}
        for site in filter(lambda site: os.access(site, os.R_OK), self.sites):
            with os.scandir(site) as children:
                self._roots.update((os.path.realpath(each), each.name) for each in children if each.is_symlink())
        self._roots.update((root, top) for top in job.tops for root in roots_of(job, top))

    def of(self, path: str) -> tuple[str, str] | None:
        """The top-level name, and the root that holds `path`."""
        while path != "/":
            if path in self._roots:
                return self._roots[path], path
            folder, name = os.path.split(path)
            if folder in self.sites and path not in self.sites and not name.startswith(paths.RESERVED_PREFIX):
                return name, path
            path = folder
        return None
