"""A lock: a requirements file that gives every package of an environment, with its version and its wheels' hashes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._store.releases import ID_LENGTH
from .._inputs import limits, text

HOW = "Write one with `uv pip compile --generate-hashes`, or with pip-compile."
_SHOWN = 10  # problems
_SOURCE = re.compile(r"(-[if]|--(?:index-url|extra-index-url|find-links|trusted-host))[\s=]*(.+)|--no-index")
_IMPLIED = re.compile(r"--(?:require-hashes|pre|prefer-binary|only-binary\b.*)")
_HASH = re.compile(r"\s--hash[\s=]+(\S+)")


class Package(NamedTuple):
    name: str
    version: str
    url: str | None
    marker: str | None
    hashes: list[str]

    @property
    def line(self) -> str:
        """For pip, and without the marker, which pip would judge by the machine that it runs on."""
        wanted = f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"
        return wanted + "".join(f" --hash=sha256:{sha}" for sha in self.hashes)

    def applies_to(self, markers: Mapping[str, str]) -> bool:
        return self.marker is None or Marker(self.marker).evaluate(dict(markers))


class Lock(NamedTuple):
    path: Path
    packages: list[Package]
    sources: list[str]  # lines that tell pip where to look

    @property
    def digest(self) -> str:
        """Of what is installed. Comments, order and where the wheels come from do not count."""
        parts = sorted([each.name, each.version, each.marker or "", *each.hashes] for each in self.packages)
        return digests.of_value(parts)[:ID_LENGTH]

    def selected(self, markers: Mapping[str, str]) -> list[Package]:
        """The packages for a node that has these values of the environment markers."""
        chosen: dict[str, Package] = {}
        for package in self.packages:
            if package.applies_to(markers) and chosen.setdefault(package.name, package) != package:
                raise FleetError(f"{self.path} has {package.name} twice for this node. Keep one.")
        if "vllm" not in chosen:
            raise FleetError(f"{self.path} has no vllm for this node. A lock must hold the whole environment.")
        return list(chosen.values())


def read(path: Path, needs_hashes: bool = True) -> Lock:
    if path.suffix == ".toml" or path.name == "uv.lock":
        raise FleetError(f"{path} is no requirements file. {HOW} `uv export` makes one of a uv.lock.")
    lock, problems = Lock(path, [], []), []
    for number, line in _lines(text.read(path, limits.CHECKSUMS_BYTES)):
        try:
            if line.startswith("-"):
                lock.sources.extend(_sources(line, path.parent))
            else:
                lock.packages.append(_package(line, path.parent, needs_hashes))
        except FleetError as error:
            problems.append(f"line {number}: {error}")
        if len(problems) == _SHOWN:
            break
    refuse(f"{path} cannot be used as a lock, and nothing was changed. {HOW}", problems)
    return lock


def _lines(content: str) -> Iterator[tuple[int, str]]:
    """Without comments, and with continuation lines joined. Each has the number of its first line."""
    parts: list[str] = []
    for number, line in enumerate([*content.splitlines(), ""], 1):
        parts.append(re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip())
        if not parts[-1].endswith("\\"):
            if joined := " ".join(part.rstrip("\\") for part in parts).strip():
                yield number - len(parts) + 1, joined
            parts = []


def _sources(line: str, folder: Path) -> list[str]:
    source = _SOURCE.fullmatch(line)
    if source and source[1] in ("-f", "--find-links"):
        return ["--find-links " + _url(source[2].strip("\"'"), folder)]
    if not (source or _IMPLIED.fullmatch(line)):
        raise FleetError(f"{line.split()[0][:60]} has no place in a lock, which lists wheels and where they are.")
    return [line] if source else []


def _url(place: str, folder: Path) -> str:
    """A relative path starts at the lock's folder."""
    return place if "://" in place else (folder / Path(place).expanduser()).absolute().as_uri()


def _package(line: str, folder: Path, needs_hashes: bool) -> Package:
    wanted = _HASH.sub("", line).strip()
    place, semicolon, marker = (part.strip() for part in wanted.partition(";"))
    if place.endswith(".whl") and not re.match(r"[\w.\[\], -]+@", place):  # a wheel's path or URL alone
        url = _url(place, folder)
        wanted = f"{_wheel(url)[0]} @ {url} {semicolon} {marker}"
    try:
        requirement = Requirement(wanted.strip())
    except InvalidRequirement:
        raise FleetError(f"{wanted[:60]!r} is not NAME==VERSION.") from None
    name, hashes = canonicalize_name(requirement.name), sorted({each.lower() for each in _HASH.findall(line)})
    version = _version(requirement)
    if (needs_hashes and not hashes) or not all(re.fullmatch(r"sha256:[0-9a-f]{64}", each) for each in hashes):
        raise FleetError(f"{name} needs the hash of each of its wheels, as --hash=sha256: and 64 hex digits.")
    source = requirement.url and _url(requirement.url, folder)
    condition = str(requirement.marker) if requirement.marker else None
    return Package(name, version, source, condition, [each.partition(":")[2] for each in hashes])


def _version(requirement: Requirement) -> str:
    if requirement.url:
        return _wheel(requirement.url)[1]
    try:
        return str(Version(re.sub(r"^===?", "", str(requirement.specifier))))
    except InvalidVersion:
        raise FleetError(f"{requirement.name} needs one exact version, as {requirement.name}==VERSION.") from None


def _wheel(url: str) -> tuple[str, str]:
    filename = unquote(urlsplit(url).path.rpartition("/")[2])
    try:
        name, version, *__ = parse_wheel_filename(filename)
    except (InvalidWheelFilename, InvalidVersion):
        raise FleetError(f"{filename[:60]!r} is no wheel. Nothing is built from source: make a wheel of it.") from None
    return name, str(version)
