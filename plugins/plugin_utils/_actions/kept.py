"""What Ansible makes of the collection's code in every run, kept in Ansible's home for the next.

It compiles each file that the controller imports, and parses each file that a module imports in order to pack it.
"""

# The constants come from Ansible's configuration.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import atexit
import sys
from contextlib import suppress
from importlib.util import source_hash
from pathlib import Path

from ansible import constants, release

from ...module_utils._base import compiled

PLUGINS = Path(__file__).resolve().parents[2]
_OURS = "ansible_collections.fleetops.vllm."


def between_runs() -> None:
    home = Path(constants.ANSIBLE_HOME)
    code = compiled.Cache(str(home / f"fleetops-vllm-{compiled.NAME}.{sys.implementation.cache_tag}"))
    sys.meta_path.insert(0, code)
    modules = PackedModules(home / "fleetops-vllm-packed", Path(constants.DEFAULT_LOCAL_TMP, "ansiballz_cache"))
    atexit.register(code.save)
    atexit.register(modules.save)


class PackedModules:
    """Puts ours into the folder where Ansible keeps them for one run. Were it to look elsewhere, it would pack anew."""

    def __init__(self, file: Path, folder: Path) -> None:
        self.file, self.folder, self.origin = str(file), folder, _origin()
        self.known: dict[str, bytes] = compiled.read(self.file).get(self.origin, {})
        with suppress(OSError):
            for name, packed in self.known.items():
                folder.mkdir(exist_ok=True)
                (folder / f"{name}-part").write_bytes(packed)
                (folder / f"{name}-part").rename(folder / name)

    def save(self) -> None:
        with suppress(OSError):
            made = [file for file in self.folder.glob(f"{_OURS}*") if not file.name.endswith((".lock", "-part"))]
            news = {file.name: file.read_bytes() for file in made if file.name not in self.known}
            if news and _origin() == self.origin:  # nobody has edited a source meanwhile
                compiled.write(self.file, {self.origin: {**self.known, **news}})


def _origin() -> bytes:
    """A hash of all that goes into a packed module."""
    files = sorted(file for folder in ("modules", "module_utils") for file in (PLUGINS / folder).rglob("*.py"))
    sources = (bytes(file) + file.read_bytes() for file in files)
    return source_hash(b"\0".join([f"{release.__version__} {release.__file__}".encode(), *sources]))
