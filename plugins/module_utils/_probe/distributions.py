"""What installers record about a distribution, read without importing anything."""

from __future__ import annotations

import base64
import csv
import os
import re
from contextlib import suppress

SUFFIXES = (".dist-info", ".egg-info")


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _lines(path: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError), open(path, encoding="utf-8", errors="replace") as stream:
        return stream.read().splitlines()
    return []


def _folders(site: str) -> list[str]:
    """Metadata folders in `site`, newest first, in case an upgrade left an old one behind."""
    names = [name for name in os.listdir(site) if name.endswith(SUFFIXES)] if os.path.isdir(site) else []
    folders = [path for path in (os.path.join(site, name) for name in names) if os.path.isdir(path)]
    return sorted(folders, key=os.path.getmtime, reverse=True)


def distribution_of(folder_name: str) -> str:
    return normalise(os.path.splitext(folder_name)[0].split("-")[0])


def named(site: str, distribution: str) -> list[str]:
    wanted = normalise(distribution)
    return [folder for folder in _folders(site) if distribution_of(os.path.basename(folder)) == wanted]


def providing(site: str, top: str) -> str | None:
    """The metadata folder of the distribution that installed `top` into `site`."""
    module = top.split(".")[0]
    for folder in named(site, module):
        return folder
    for folder in _folders(site):
        listed = _lines(os.path.join(folder, "top_level.txt"))
        if module in listed or (
            not listed and any(line.startswith((top + "/", top + ",")) for line in _lines(folder + "/RECORD"))
        ):
            return folder
    return None


def editable(sites: list[str], top: str) -> str | None:
    """The metadata of an editable install, which lies in a site folder and not beside the sources."""
    for folder in (folder for site in sites for folder in named(site, top.split(".")[0])):
        if re.search(r'"editable":\s*true', "".join(_lines(os.path.join(folder, "direct_url.json")))):
            return folder
    return None


def version_in(lines: list[str]) -> str | None:
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith("Version:")), None)


def version(folder: str) -> str | None:
    return version_in(_lines(os.path.join(folder, "METADATA")) or _lines(os.path.join(folder, "PKG-INFO")))


def parse_record(lines: list[str]) -> dict[str, str | None]:
    """Each installed path, relative to the site folder, with its SHA-256 where the installer noted one."""
    record: dict[str, str | None] = {}
    for row in filter(None, csv.reader(lines)):
        match = re.fullmatch(r"sha256=([\w-]{43})=?", row[1] if len(row) > 1 else "", re.ASCII)
        record[row[0]] = base64.urlsafe_b64decode(match[1] + "=").hex() if match else None
    return record


def record(folder: str) -> dict[str, str | None]:
    return parse_record(_lines(os.path.join(folder, "RECORD")))
