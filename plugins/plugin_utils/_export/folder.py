"""Writes an export's folder. The same release gives the same bytes, and nothing that is there is replaced."""

from __future__ import annotations

import filecmp
import gzip
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Mapping

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._operations.export import Export

ARCHIVE = "overlay.tar.gz"


def write(path: Path, export: Export, texts: Mapping[str, str], fetched: Path, check_mode: bool) -> bool:
    """Returns whether the folder lacked anything."""
    with tempfile.TemporaryDirectory(dir=fetched) as work:
        _archive(Path(work, ARCHIVE), export, fetched)
        for name, text in texts.items():
            Path(work, name).write_bytes(text.encode(errors="surrogateescape"))
        try:
            return _publish(sorted(Path(work).iterdir()), path, check_mode)
        except OSError as error:
            raise FleetError(f"Cannot write {path}: {error.strerror}. Name another vllm_export_dir.") from error


def _publish(files: list[Path], path: Path, check_mode: bool) -> bool:
    lacking = [file for file in files if not (path / file.name).exists()]
    refuse(
        f"{path} has other content already, and was left as it is. Delete it, or name another vllm_export_dir:",
        (file.name for file in files if file not in lacking and not filecmp.cmp(file, path / file.name, shallow=False)),
    )
    for file in [] if check_mode else lacking:
        path.mkdir(parents=True, exist_ok=True)
        Path(shutil.copyfile(file, path / ".partial")).rename(path / file.name)
    return bool(lacking)


def _archive(target: Path, export: Export, fetched: Path) -> None:
    """It lists no folder, so unpacking leaves those of the image as they are, links included."""
    with gzip.GzipFile(target, "wb", compresslevel=6, mtime=0) as zipped, tarfile.open(fileobj=zipped, mode="w") as tar:
        for file in export.files:
            member = tarfile.TarInfo(file.path.lstrip("/"))
            # Python tells stale bytecode by its source's time and size.
            member.size, member.mode, member.mtime = file.size, file.mode, int(export.time)
            with (fetched / file.sha).open("rb") as stream:
                tar.addfile(member, stream)
        for path, to in export.links.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.type, member.linkname, member.mtime = tarfile.SYMTYPE, to, int(export.time)
            tar.addfile(member)
