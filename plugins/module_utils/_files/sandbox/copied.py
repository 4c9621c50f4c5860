"""Without privileges: the script's system calls are traced, and those that would write the node get private copies."""

from __future__ import annotations

import os
from typing import Iterator

from ..._base import paths
from ..._base.errors import FleetError
from .. import elf
from . import tracer
from .job import LARGE, PRIVATE, Job, Outcome, Process
from .shadow import Shadow
from .world import World


class _Copied(World):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.shadow = Shadow(os.path.join(job.work, "root"))

    def seen(self, path: str) -> str:
        return self.shadow.seen(path)

    def own(self, path: str, whole: bool = False) -> str:
        return self.shadow.own(path, whole)

    def _show_source(self) -> None:
        self.job.lay_out(self.shadow.hide(PRIVATE), self.shadow.hide(self.job.source))
        for folder in filter(os.path.isdir, self.kept):
            self.shadow.show(folder)
        for site in filter(lambda site: os.access(site, os.R_OK), self.places.sites):
            self.own(site)  # pip asks whether it may write there

    def _touched(self) -> Iterator[str]:
        for path in self.shadow.touched():
            is_own = paths.is_within(path, PRIVATE) or paths.is_within(path, self.job.source)
            if not is_own or any(paths.is_within(path, folder) for folder in self.kept):
                yield path

    def forget_the_copies(self) -> None:
        """A program that is run from a copy learns that path as its name, and may have written it down."""
        private = os.fsencode(self.shadow.root)
        for file in map(self.seen, self.shadow.touched()):
            is_plain = os.path.isfile(file) and not os.path.islink(file)
            if is_plain and os.path.getsize(file) <= LARGE and not elf.describe(file):
                with open(file, "rb") as stream:
                    content = stream.read()
                if private in content:
                    with open(file, "wb") as target:
                        target.write(content.replace(private, b""))


def run(job: Job, why: str) -> Outcome:
    """`why` says what kept the script from getting namespaces."""
    world = _Copied(job)
    world.show()
    argv, folder = job.command()
    try:
        follower, process = tracer.Tracer(world.shadow), Process(job)
        os.chdir(world.seen(folder))
        with process.running(argv, job.environment(), follower.enter) as pid:
            status = follower.follow(pid)
    except tracer.Unavailable as error:
        raise FleetError(
            f"Without the right to mount ({why}), a script must be traced, and cannot be: {error}. Deploy as root on a "
            "host, or in a container that has CAP_SYS_ADMIN. For an image, deploy there and use the export playbook."
        ) from error
    finally:
        os.chdir("/")
    finished = process.finished(status)
    # The lines that a user accepts must be the same in every run.
    outcome = Outcome(finished._replace(output=finished.output.replace(world.shadow.root, "")))
    if finished.ok:
        world.forget_the_copies()
        world.read(outcome)
    return outcome
