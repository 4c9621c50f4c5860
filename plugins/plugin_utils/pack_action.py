"""Actions that send packs: read them here, and transfer only what the node lacks."""

from __future__ import annotations

import io
import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO, Any, Mapping

from ansible.errors import AnsibleError
from ansible.utils.display import Display

from ..module_utils._base.errors import FleetError
from . import originals, templates
from ._packs import loader
from .action import ModuleFailed, NodeAction


def write_archive(target: IO[bytes], sources: Mapping[str, Path | bytes]) -> None:
    with tarfile.open(fileobj=target, mode="w:gz", compresslevel=1) as archive:
        for sha, source in sources.items():
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
                member = tarfile.TarInfo(sha)
                member.size = stream.seek(0, os.SEEK_END)
                stream.seek(0)
                archive.addfile(member, stream)
    target.flush()


class PackAction(NodeAction):
    bundle: loader.Bundle

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return self.send_packs(args)

    def send_packs(self, args: dict[str, Any], module: str | None = None) -> dict[str, Any]:
        if "packs" not in args:
            raise FleetError("`packs` is missing. List the packs to apply, or [] to restore the originals.")
        self.bundle = loader.load(args["packs"], self.find, self.render)
        for warning in self.bundle.warnings:
            Display().warning(warning)
        supplied = originals.read(args.get("originals"), self.find, loader.run_folder())
        args = {**args, "packs": self.packs(), "originals": supplied.files}
        try:
            return self.call(args, module)
        except ModuleFailed as error:
            if "missing" not in error.details:
                raise
            missing = error.details["missing"]
        sources = {**supplied.sources, **self.bundle.sources}
        with tempfile.NamedTemporaryFile(dir=loader.run_folder()) as archive:
            write_archive(archive, {sha: sources[sha] for sha in missing})
            remote = self.upload(archive.name)
        return self.call({**args, "archive": remote}, module)

    def render(self, path: str) -> str:
        return templates.render(self, path)

    def packs(self) -> list[Any]:
        return self.bundle.packs

    def find(self, path: str) -> str:
        """A relative path is looked up as `copy` does, then beside the inventory, then in the working folder."""
        try:
            return str(self._find_needle("files", path))  # type: ignore[no-untyped-call]
        except AnsibleError:
            folders = [str(folder) for folder in (self.task_vars.get("inventory_dir"), os.getcwd()) if folder]
        for folder in folders:
            if os.path.exists(os.path.join(folder, path)):
                return os.path.abspath(os.path.join(folder, path))
        raise FleetError(f"{path} is neither beside the playbook nor in {' or '.join(folders)}. Give its full path.")
