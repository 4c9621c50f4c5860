"""The `copy` and `template` steps: which bytes go to which target."""

from __future__ import annotations

import glob
import os
import posixpath
from pathlib import Path
from typing import Iterator, Sequence

from ...module_utils._base import paths
from ...module_utils._base.errors import FleetError
from ...module_utils._files.spec import CopiedFile
from .._inputs import limits, text
from .._inputs.fields import Fields
from . import checksums
from .keys import Body, Flag, Mode, Render, StepKind, Text, Texts, Verbatim
from .sources import OWN_PREFIX, Sources

_MODE = Mode('Octal permissions, such as "0755". Default: an existing file\'s own, and 0644 for a new one.')


class Copy(StepKind):
    src = Text("A file, a folder or a glob.", exclusive=True)
    content = Verbatim("The file's text.", exclusive=True)
    checksums = Text("A SHA256SUMS file. The files that it lists are verified and copied.", exclusive=True)
    dest = Texts("One target or several, each starting with its package's name. A folder ends with /.", required=True)
    mode = _MODE
    optional = Flag("A source that does not exist gives a warning instead of an error.")

    def body(self, sources: Sources, render: Render) -> Body:
        fields, optional, origin, dests, mode = self.fields, self.optional, self.chosen(), self.dest, self.mode
        folders = [dest for dest in dests if dest.endswith("/")]
        files: dict[str, str] = {}  # by path below a dest that is a folder
        is_one_file = origin == "content"
        if origin == "content":
            content = self.content
            for dest in folders:
                fields.problem(f"dest {dest!r} is a folder, and content has no name of its own. Give the file's path.")
            if content is not None:
                files = {"": sources.blobs.add_bytes(content.encode())}
        elif origin and (src := getattr(self, origin)):
            if optional and not sources.exists(src):
                warning = f"{fields.where}: {src} does not exist. The step is optional, and copies nothing."
                sources.warnings.append(warning)
            elif origin == "checksums":
                files = _listed(fields, src, sources)
            else:
                kind, found = sources.select(src)
                for dest in dests:
                    if kind == "glob" and dest not in folders:
                        fields.problem(f"{src!r} is a glob, so dest must be a folder. Write {dest + '/'!r}.")
                files, is_one_file = {file.tail: file.sha for file in found}, kind == "file"
                sources.copied.update(file.path for file in found)
        limits.check_count(fields.where, len(files) * len(dests))
        return {
            "files": [
                _copied(dest, "" if is_one_file and dest not in folders else tail, sha, mode)
                for dest in dict.fromkeys(dests)
                for tail, sha in files.items()
            ]
        }


class Template(StepKind):
    src = Text("The Jinja template.", required=True)
    dest = Text("The rendered file, starting with its package's name.", required=True)
    mode = _MODE

    def body(self, sources: Sources, render: Render) -> Body:
        src, dest, mode = self.src, self.dest, self.mode
        if dest.endswith("/"):
            self.fields.problem(f"dest {dest!r} is a folder. Give the path of the rendered file.")
        if not (src and dest):
            return {"kind": "copy", "files": []}
        file = sources.locate(src)
        source = text.read_bytes(file, limits.TEMPLATE_BYTES, limits.USE_COPY)
        tags = source.count(b"{{") + source.count(b"{%")
        limits.check_number(str(file), tags, "Jinja tags", limits.TEMPLATE_TAGS, "Split it, or use a loop.")
        rendered = render(str(file)).encode(errors="surrogateescape")
        return {"kind": "copy", "files": [_copied(dest, "", sources.blobs.add_bytes(rendered), mode)]}


def _copied(dest: str, tail: str, sha: str, mode: int | None) -> CopiedFile:
    return {"path": paths.target(posixpath.join(dest, tail) if tail else dest), "sha": sha, "mode": mode}


def _listed(fields: Fields, src: str, sources: Sources) -> dict[str, str]:
    """The files that a SHA256SUMS lists, each verified."""
    if glob.escape(src) != src:
        raise FleetError(f"checksums {src!r} is a glob. Give the file's path.")
    file = sources.locate(src)
    listed = checksums.read(file, paths.relative)
    if not listed:
        raise FleetError(f"{file} lists no file. Write it with sha256sum.")
    prefix = OWN_PREFIX if src.startswith(OWN_PREFIX) else ""
    folder = posixpath.dirname(src[len(prefix) :])
    files = {}
    for name, hashes in listed.items():
        with fields.guard():
            found = sources.file(prefix + posixpath.join(folder, name))
            for expected in hashes:
                if expected != found.sha:
                    fields.problem(
                        f"{found.path} has SHA-256 {found.sha}, and {file.name} expects {expected}. "
                        f"{_advice(found.path)}"
                    )
            files[name] = found.sha
            sources.copied.add(found.path)
    strays = (entry for entry in file.parent.iterdir() if entry.suffix == ".so" or ".so." in entry.name)
    sources.unlisted[f"{fields.where}: {file}"] = sorted(entry for entry in strays if entry.name not in listed)
    return files


def left_behind(of_packs: Sequence[Sources]) -> Iterator[str]:
    """A warning for the binaries beside each SHA256SUMS that it does not list, and that no other step copies."""
    copied = {path for sources in of_packs for path in sources.copied}
    for sources in of_packs:
        for where, strays in sources.unlisted.items():
            if names := [stray.name for stray in strays if Path(os.path.realpath(stray)) not in copied]:
                yield f"{where} does not list {', '.join(names)} beside it, which this step leaves out."


def _advice(path: Path) -> str:
    with path.open("rb") as stream:
        if stream.read(23) == b"version https://git-lfs":
            return "It is a Git LFS pointer: run `git lfs pull`."
    return "Fetch the file again, or correct the list if the file was rebuilt."
