"""The controller's copies of pip. Each is plain Python, so it also runs on a node whose Python it supports."""

from __future__ import annotations

import shutil
import sys
import sysconfig
import zipfile
from email import message_from_string
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Iterator, NamedTuple

from packaging.specifiers import SpecifierSet

from ...module_utils._base.errors import FleetError
from .lock import Package

# For a node that none of the controller's suits: the last pip for Python 3.8, and a recent one.
RELEASES = [
    Package("pip", version, None, marker, [sha])
    for version, marker, sha in (
        ("25.0.1", "python_version < '3.10'", "c46efd13b6aa8279f33f2864459c8ce587ea6a1a59ee20de055868d8f7688f7f"),
        ("26.3.1", "python_version >= '3.10'", "5a08f47025d7d2502ca1434017098ba9ad26ab253cbfde8065aa4accc0d22afb"),
    )
]


class Pip(NamedTuple):
    home: Path  # the folder or the wheel that holds the package
    about: str  # its metadata

    def admits(self, python: str) -> bool:
        """`python` is a version such as 3.8."""
        return python in SpecifierSet(message_from_string(self.about).get("Requires-Python", ""))

    def knows(self, python: str) -> bool:
        """A pip also admits the Pythons that came after it, and fails on some."""
        classifiers = message_from_string(self.about).get_all("Classifier", [])
        return f"Programming Language :: Python :: {python}" in classifiers

    def archive(self, path: str) -> None:
        """Without times, so that its hash stays."""
        if self.home.is_file():
            shutil.copyfile(self.home, path)
            return
        with zipfile.ZipFile(path, "w") as zipped:
            for file in sorted((self.home / "pip").rglob("*")):
                if file.is_file() and file.suffix != ".pyc":
                    zipped.writestr(zipfile.ZipInfo(str(file.relative_to(self.home))), file.read_bytes())


def at_hand() -> Iterator[Pip]:
    """The installed one, then that of ensurepip, which the environments of uv and pipx have too."""
    installed, ensurepip = find_spec("pip"), find_spec("ensurepip")
    if installed and installed.origin:
        site = Path(installed.origin).parents[1]
        for found in metadata.distributions(name="pip", path=[str(site)]):
            yield Pip(site, found.read_text("METADATA") or "")
    bundled = Path(ensurepip.origin).with_name("_bundled") if ensurepip and ensurepip.origin else None
    for folder in filter(None, (sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled)):
        for wheel in sorted(Path(folder).glob("pip-*.whl")):
            for found in metadata.distributions(name="pip", path=[str(wheel)]):
                yield Pip(wheel, found.read_text("METADATA") or "")


def command() -> list[str]:
    """Runs a pip on the controller."""
    for pip in at_hand():
        return [sys.executable, str(pip.home / "pip")]
    program = shutil.which("pip3") or shutil.which("pip")
    if program is None:
        raise FleetError(
            f"The controller needs pip to download wheels. {sys.executable} has neither pip nor ensurepip, and none "
            "is on PATH. Install your system's python3-pip, or Ansible with `uv tool install --with pip`."
        )
    return [program]
