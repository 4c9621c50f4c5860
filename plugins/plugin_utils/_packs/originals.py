"""The vendor's files, as the user supplies them for a node that was patched before: folders or archives."""

from __future__ import annotations

import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Callable, Iterator, NamedTuple

from ...module_utils._base import digests, paths
from ...module_utils._base.errors import FleetError
from ...module_utils._files.base import walk
from ...module_utils._files.tree import portable_mode
from .._base.board import Board


class Originals(NamedTuple):
    files: dict[str, tuple[str, int]]  # target path to SHA-256 and mode
    sources: dict[str, Path]


def read(given: object, find: Callable[[str], str]) -> Originals:
    """`given` is a path or a list of them. Archives are unpacked once for all hosts."""
    supplied = Originals({}, {})
    for entry in filter(None, given if isinstance(given, list) else [given]):
        expanded = os.path.expanduser(str(entry))
        path = Path(expanded if os.path.isabs(expanded) else find(expanded))
        if not path.exists():
            raise FleetError(f"The originals {path} do not exist. Give a folder or an archive on the controller.")
        packages = _packages(path if path.is_dir() else _unpacked(path))
        if not packages:
            raise FleetError(f"{path} holds no Python package. Supply the whole package from the vendor's image.")
        for package in packages:
            for relative in walk(str(package)):
                file = package / relative
                if not file.is_symlink():
                    sha = digests.of_file(str(file))
                    supplied.files[f"{package.name}/{relative}"] = sha, portable_mode(file.stat().st_mode)
                    supplied.sources[sha] = file
    return supplied


def _packages(folder: Path) -> list[Path]:
    """The packages nearest to the top, however deep an archive has put them."""
    level = [folder]
    while level:
        found = [each for each in level if (each / "__init__.py").is_file()]
        if found:
            return found
        level = sorted(child for each in level for child in each.iterdir() if child.is_dir() and not child.is_symlink())
    return []


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for member in tar:
                stream = tar.extractfile(member) if member.isfile() or member.islnk() else None
                if stream:
                    yield member.name, member.mode, stream
    else:
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    yield info.filename, info.external_attr >> 16, zipped.open(info)


def _unpacked(archive: Path) -> Path:
    board = Board("originals")

    def unpack() -> str:
        # An archive of a package's content is named after the package.
        folder = Path(tempfile.mkdtemp(dir=board.folder), re.split(r"[-.]", archive.name)[0])
        folder.mkdir(exist_ok=True)
        try:
            for name, mode, stream in _members(archive):
                file = folder / paths.relative(name)
                file.parent.mkdir(parents=True, exist_ok=True)
                with stream, file.open("wb") as target:
                    shutil.copyfileobj(stream, target)
                file.chmod(portable_mode(mode))
        except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            raise FleetError(f"{archive} is not a whole tar or zip archive ({error}). Make it again.") from error
        return str(folder)

    return Path(board.once(str(archive), unpack))
