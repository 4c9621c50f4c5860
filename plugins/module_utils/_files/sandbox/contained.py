"""For an image: the script runs in a throwaway container, where each of the image's own paths is as it expects."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ..._base import children, paths
from ..._base.errors import FleetError
from ..._runtime.runtime import InImage
from ..._store import entries
from ..._supervisor import containers
from ..._supervisor.containers import Mount
from . import contained_helper, world
from .job import LARGE, MAX_OUTPUT, PRIVATE, Job, Outcome, ended
from .world import World


class _Contained(World):
    """Of the container, we see only the folders that we have mounted, and what its helper hands out."""

    def __init__(self, job: Job, runtime: InImage) -> None:
        super().__init__(job)
        self.runtime, self.out = runtime, os.path.join(job.work, "root")
        self.mounts = [Mount(job.work, job.work, is_writable=True)]
        self.changed_roots: list[str] = []

    def seen(self, path: str) -> str:
        return self.out + self.runtime.inside(path)

    def own(self, path: str, whole: bool = False) -> str:
        return self.seen(path)

    def _show_source(self) -> None:
        job = self.job
        os.makedirs(self.seen(job.source))
        job.lay_out(self.seen(PRIVATE), self.seen(job.source))
        self.mounts += [Mount(self.seen(path), path, is_writable=True) for path in filter(None, (PRIVATE, job.at))]

    def _touched(self) -> Iterator[str]:
        yield from self.changed_roots
        for folder, __, files in os.walk(self.seen(self.job.model)) if self.job.model else ():
            yield from (os.path.join(folder, name)[len(self.out) :] for name in files)

    def show(self) -> None:
        """The model's small files are copies. Its weights are only read."""
        job, tree = self.job, self.job.tree
        self._show_source()
        if not job.model:
            return
        os.makedirs(self.seen(job.model), exist_ok=True)
        self.mounts.append(Mount(self.seen(job.model), job.model, is_writable=True))
        for path in world.files_of(tree, paths.MODEL):
            file, target = world.source(tree, path), entries.join(job.model, path.partition("/")[2])
            if os.path.isfile(file):
                is_large = os.path.getsize(file) > LARGE
                self._give(target, os.devnull if is_large else file, 0o644 if is_large else tree.mode(path) or 0o644)
                self.mounts += [Mount(os.path.realpath(file), target)] * is_large
                self._given[target] = world.signature(self.seen(target))

    def earlier_results(self) -> Iterator[tuple[str, str | None]]:
        """Each path of the image that an earlier step has set, with a file that has its content. Deletions first."""
        tree = self.job.tree
        for number, (path, staged) in enumerate(sorted(tree.staged.items(), key=lambda each: each[1] is not None)):
            if not paths.is_within(path, paths.MODEL):
                base, relative = tree.locate(path)
                content = os.path.join(self.job.work, f"given-{number}")
                if staged:
                    os.chmod(shutil.copyfile(tree.source(path), content), staged.mode)
                yield self.runtime.inside(base.absolute(relative)), content if staged else None

    def take_up(self, roots: list[str], kept: list[str]) -> None:
        outside = self.runtime.image.outside
        self.changed_roots = list(map(outside, roots))
        self._given.update((outside(path), world.signature(self.seen(path))) for path in kept)


def run(job: Job, runtime: InImage) -> Outcome:
    seen = _Contained(job, runtime)
    sites = list(map(runtime.inside, seen.places.sites))
    if job.at and any(paths.is_within(path, job.at) for path in (*sites, job.python)):
        raise FleetError(f"`at` is {job.at}, which would hide the image's packages. Name the checkout's folder.")
    seen.show()
    argv, folder = job.command()
    is_given_away = os.geteuid() != 0 and not runtime.container.engine.is_rootless()
    order = {
        "given": list(seen.earlier_results()),
        "sites": sites,
        "roots": [runtime.inside(root) for top in job.tops - {paths.MODEL} for root in world.roots_of(job, top)],
        "argv": argv,
        "folder": folder,
        "max_output": MAX_OUTPUT,
        "work": job.work,
        "out": seen.out,
        "owner": [os.geteuid(), os.getegid()] if is_given_away else None,
    }
    # A volume of the user's would be written for real, so the script gets none.
    options = [each for each in runtime.image.options if not each.startswith(("--volume", "--mount", "--read-only"))]
    container = replace(runtime.container, image=replace(runtime.image, options=options), mounts=seen.mounts)

    def as_root(
        argv: Sequence[str], timeout: float, env: Mapping[str, str], folder: str, __: object
    ) -> children.Finished:
        return container.run(argv, timeout, env, folder, containers.ROOT)

    finished, answer = children.run_helper(
        contained_helper, order, job.python, job.environment(), job.deadline, None, as_root, job.work
    )
    outcome = Outcome(ended(answer["status"], finished.output.encode()) if answer else finished)
    if outcome.finished.ok:
        seen.take_up(answer["roots"], answer["kept"])
        seen.read(outcome)
        outcome.elsewhere += answer["elsewhere"]
    return outcome
