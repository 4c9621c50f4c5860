"""The wheel step: one distribution's files in place of another version's."""

from __future__ import annotations

import os
import stat
import zipfile
import zlib
from typing import Any

from .._base import digests, paths
from .._base.errors import FleetError, refuse
from .._probe import distributions
from .._store.blobs import Blobs
from .spec import WheelStep
from .tree import Tree, portable_mode

MAX_MEMBERS = 100_000
MAX_BYTES = 16 << 30
MAX_PARSED_BYTES = 16 << 20  # of METADATA and RECORD, which are read whole


def apply(step: WheelStep, tree: Tree) -> None:
    _check_tags(step["filename"], tree.survey.installs.interpreter)
    install(step["filename"], _members(step, tree), tree)


def install(filename: str, members: dict[str, tuple[str, int]], tree: Tree) -> None:
    """`members` maps each target path of a distribution to its hash and mode."""
    tops = sorted({path.split("/")[0] for path in members})
    metadata = [top for top in tops if top.endswith(".dist-info") and f"{top}/METADATA" in members]
    if len(metadata) != 1:
        raise FleetError(f"{filename} has {len(metadata)} .dist-info folders, and a wheel has one.")
    name = distributions.distribution_of(metadata[0])
    version = distributions.version_in(_text(tree.blobs.read(members[f"{metadata[0]}/METADATA"][0])))
    if version is None:
        raise FleetError(f"{filename} names no version in its METADATA. Download it again.")

    packages = [top for top in tops if top not in metadata]
    installed = [tree.base(top).record for top in packages if tree.survey.named(top)]
    site = installed[0]["site"] if installed else tree.survey.site_for_new(name, tree.beside)
    for top in tops:
        _claim(tree, site, top)
    obsolete = _previous_files(tree, site, name)
    unlisted = {path for top in packages for path in tree.files(top)} - obsolete
    foreign = _files_of_others(site, name, packages) if unlisted else set()
    shared = {path.split("/")[0] for path in foreign}
    # What else lies in a package of its own would stay importable. A namespace is not its own.
    own = {top for top in packages if f"{top}/__init__.py" in members} - shared
    obsolete = obsolete.union(path for path in unlisted if path.split("/")[0] in own) - foreign
    tree.from_wheel.update(obsolete.union(members) - foreign)
    earlier = (top for top, (distribution, __) in tree.versions.items() if distribution == name)
    for top in {path.split("/")[0] for path in obsolete}.union(tops, earlier):
        if top not in shared or tree.base(top).record["distribution"] in (None, name):
            tree.versions[top] = name, version
    for path in sorted(obsolete - set(members)):
        tree.delete(path)
    for path, (sha, mode) in members.items():
        tree.put(path, sha, mode)


def _text(data: bytes | None) -> list[str]:
    return (data or b"").decode(errors="replace").splitlines()


def _claim(tree: Tree, site: str, top: str) -> None:
    """All of a distribution lies in one site folder, wherever else its names may be found."""
    if tree.survey.installs.is_standard(top):
        raise FleetError(f"{top} is part of Python's standard library, which packs do not change.")
    tree.bases[top] = tree.survey.at(site, top)


def _previous_files(tree: Tree, site: str, name: str) -> set[str]:
    """The files that the distribution's metadata lists so far, and that metadata."""
    candidates = {os.path.basename(folder) for folder in distributions.named(site, name)} | set(tree.bases)
    candidates.update(base.top for base in tree.survey.held() if base.record["site"] == site)
    files: set[str] = set()
    for top in sorted(candidates):
        if top.endswith(distributions.SUFFIXES) and distributions.distribution_of(top) == name:
            _claim(tree, site, top)
            files.update(tree.files(top))
            for path in distributions.parse_record(_text(tree.read(f"{top}/RECORD"))):
                # Console scripts lie outside every root, and keep working.
                if not path.startswith(("/", "../")) and "__pycache__" not in path.split("/"):
                    if path.split("/")[0] not in tree.bases:
                        _claim(tree, site, path.split("/")[0])
                    files.add(paths.target(path))
    return {path for path in files if tree.exists(path)}


def _files_of_others(site: str, name: str, packages: list[str]) -> set[str]:
    """What other distributions have installed under these top-level names."""
    folders = (folder for folder in os.listdir(site) if folder.endswith(".dist-info"))
    others = (os.path.join(site, folder) for folder in folders if distributions.distribution_of(folder) != name)
    return {path for folder in others for path in distributions.record(folder) if path.split("/")[0] in packages}


def _check_tags(filename: str, interpreter: dict[str, Any]) -> None:
    parts = filename[: -len(".whl")].split("-")
    if len(parts) < 5:
        raise FleetError(f"{filename} is not named like a wheel. Keep the name under which it was published.")
    pythons, abis, platforms = (set(part.split(".")) for part in parts[-3:])
    minor, machine = int(interpreter["version"].split(".")[1]), os.uname().machine
    older = range(minor + 1)
    usable = {"py3", f"cp3{minor}", *(f"py3{n}" for n in older), *(f"cp3{n}" for n in older if "abi3" in abis)}
    if not pythons & usable or not any(tag == "any" or ("linux" in tag and tag.endswith(machine)) for tag in platforms):
        raise FleetError(f"{filename} does not suit Python 3.{minor} on Linux {machine}. Supply a wheel that does.")


def _members(step: WheelStep, tree: Tree) -> dict[str, tuple[str, int]]:
    """Target path to hash and mode. The wheel is unpacked once, however many runs and roots need it."""
    key = digests.of_value(["wheel", step["sha"]])
    members = tree.blobs.recall(key)
    if members is None or tree.blobs.missing(sha for sha, __ in members.values()):
        try:
            members = _unpack(tree.blobs.path(step["sha"]), step["filename"], tree.blobs)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise FleetError(f"{step['filename']} is not a sound wheel ({error}). Download it again.") from error
        tree.blobs.remember(key, members)
    tree.keep_memo(key, (sha for sha, __ in members.values()))
    return dict(members)


def check_size(listed: list[zipfile.ZipInfo], filename: str) -> None:
    if len(listed) > MAX_MEMBERS or sum(info.file_size for info in listed) > MAX_BYTES:
        raise FleetError(f"{filename} unpacks to more than {MAX_MEMBERS} files or {MAX_BYTES >> 30} GiB.")


def _unpack(file: str, filename: str, blobs: Blobs) -> dict[str, tuple[str, int]]:
    members, problems = {}, []
    with zipfile.ZipFile(file) as wheel:
        listed = [info for info in wheel.infolist() if not info.is_dir() and "/__pycache__/" not in info.filename]
        check_size(listed, filename)
        for info in listed:
            try:
                path = _target(info)
            except FleetError as error:
                problems.append(str(error))
                continue
            with wheel.open(info) as stream:
                members[path] = (blobs.add(stream), portable_mode(info.external_attr >> 16))
    refuse(f"{filename} cannot be installed exactly:", problems)
    return members


def _target(info: zipfile.ZipInfo) -> str:
    path = paths.target(info.filename)
    if path.endswith((".dist-info/METADATA", ".dist-info/RECORD")) and info.file_size > MAX_PARSED_BYTES:
        raise FleetError(
            f"{path} has {info.file_size:,} bytes, and the limit is {MAX_PARSED_BYTES >> 20} MiB. Rebuild the wheel."
        )
    if stat.S_ISLNK(info.external_attr >> 16):
        raise FleetError(f"{path} is a symbolic link.")
    top, *rest = path.split("/")
    if not top.endswith(".data"):
        return path
    if len(rest) < 2 or rest[0] not in ("purelib", "platlib"):
        raise FleetError(f"{path} belongs outside the site folder. Install this wheel with pip.")
    return "/".join(rest[1:])
