"""Actions that send packs: read them here, and transfer only what the node lacks."""

from __future__ import annotations

import base64
import io
import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO, Any, Mapping

from ansible.errors import AnsibleError
from ansible.utils.display import Display

from ...module_utils._base import digests, locks
from ...module_utils._base.errors import FleetError
from .._packs import loader, originals, templates
from .action import ModuleFailed, NodeAction

SCRIPT_TIMEOUT = 24 * 3600.0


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
        has_shell = any(step["kind"] == "shell" for pack in self.bundle.packs for step in pack["steps"])
        if has_shell and len(self.task_vars.get("ansible_play_batch", ())) > 1:
            args["sharing"] = {"ask": True}
        try:
            return self._call_with(args, module, {**supplied.sources, **self.bundle.sources})
        except ModuleFailed as error:
            if "script_due" not in error.details:
                raise
            folder = loader.run_folder() / f"script-{digests.of_value(error.details['script_due'])}"
        return self.call({**args, "sharing": self._script_results(args, module, folder)}, module)

    def _call_with(self, args: dict[str, Any], module: str | None, sources: dict[str, Path | bytes]) -> dict[str, Any]:
        """Sends what the node lacks, and notes that in `args`."""
        try:
            return self.call(args, module)
        except ModuleFailed as error:
            if "missing" not in error.details:
                raise
            missing = error.details["missing"]
        with tempfile.NamedTemporaryFile(dir=loader.run_folder()) as archive:
            write_archive(archive, {sha: sources[sha] for sha in missing})
            args["archive"] = self.upload(archive.name)
        return self.call(args, module)

    def _script_results(self, args: dict[str, Any], module: str | None, folder: Path) -> dict[str, str] | None:
        """The first node to come runs the scripts. If it fails, each of the others tries for itself."""
        index, archive, tried = folder / "index", folder / "archive", folder / "tried"
        folder.mkdir(exist_ok=True)
        with locks.locked(str(folder), SCRIPT_TIMEOUT):
            if not tried.exists():
                tried.touch()
                self.say("runs the packs' shell scripts, for all nodes of its kind")
                try:
                    self.call({**args, "sharing": {"make": True}}, module)
                except ModuleFailed as error:
                    if "script_results" not in error.details:
                        raise
                    archive.write_bytes(base64.b64decode(error.details["script_results"]["archive"]))
                    index.write_text(error.details["script_results"]["index"])
        return {"archive": self.upload(str(archive), "results"), "index": index.read_text()} if index.exists() else None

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
