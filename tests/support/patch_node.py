"""A site folder and a state folder, patched by the node-side code in this process."""

import base64
import hashlib
import io
import itertools
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path

from ansible_collections.fleetops.vllm.plugins.module_utils._files import standalone
from hypothesis import HealthCheck, settings

from tests.support.pack_files import as_bytes, load, write_files, write_pack

MARKER = ".fleetops-vllm"


def snapshot(folder, markers=True):
    """Everything below `folder`: each path with its bytes (None for a folder), mode and owner."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = os.path.join(parent, name)
            if markers or not (name.startswith(MARKER) and name.endswith(".json")):
                status = os.lstat(path)
                content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
                if stat.S_ISREG(status.st_mode):
                    content = Path(path).read_bytes()
                found[path[len(str(folder)) + 1 :]] = (content, status.st_mode, status.st_uid, status.st_gid)
    return found


def contents(folder):
    return {path: data for path, (data, *_) in snapshot(folder, markers=False).items()}


def distribution(name, version, files):
    """`files` with the metadata that an installer would add."""

    def row(path, value):
        digest = hashlib.sha256(as_bytes(value[0] if isinstance(value, tuple) else value)).digest()
        quoted = path.replace('"', '""')
        return f'"{quoted}",sha256={base64.urlsafe_b64encode(digest).decode().rstrip("=")},\n'

    info = f"{name}-{version}.dist-info"
    files = {**files, f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
    return {**files, f"{info}/RECORD": "".join(itertools.starmap(row, files.items())) + f"{info}/RECORD,,\n"}


def write_wheel(folder, name, version, files, tag="py3-none-any"):
    path = write_files(folder, {}) / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, content in distribution(name, version, files).items():
            wheel.writestr(member, content)
    return path


def install(site, name, version, files):
    """As pip does it: the previous version's recorded files go, and others stay."""
    for info in site.glob(f"{name}-*.dist-info"):
        for row in (info / "RECORD").read_text().splitlines():
            (site / row.rsplit(",", 2)[0].strip('"')).unlink(missing_ok=True)
        shutil.rmtree(info)
    write_files(site, distribution(name, version, files))


class Node:
    def __init__(self, folder, python, files=None):
        self.folder = folder
        self.python = str(python)
        self.site = write_files(folder / "site", {})
        self.state = folder / "state"
        self.path = [self.site]
        self.files = dict(files or {})
        self._numbers = itertools.count()
        if files:
            install(self.site, "vllm", "1.0", files)

    def pack(self, *steps, files=None, pins=None, **keys):
        """A new pack that pins, unless told otherwise, every file that this node began with."""
        if pins is None:
            pins = {path: value[0] if isinstance(value, tuple) else value for path, value in self.files.items()}
        return write_pack(self.folder / "packs" / f"p{next(self._numbers)}", steps, files, pins, **keys)

    def options(self, *packs, **overrides):
        """The module's options, and the sources that it may ask for."""
        bundle = load(*packs)
        options = {
            "packs": bundle.packs,
            "python": self.python,
            "env": {"PYTHONPATH": os.pathsep.join(map(str, self.path))},
            "state_dir": str(self.state),
            "roots": "all",
            "overwrite_edits": False,
            "keep_releases": 5,
        }
        return {**options, **overrides}, bundle.sources

    def patch(self, *packs, check=False, diff=False, originals=None, **overrides):
        options, sources = self.options(*packs, **overrides)
        if originals:
            originals = {path: value[0] if isinstance(value, tuple) else value for path, value in originals.items()}
            hashes = {path: hashlib.sha256(as_bytes(data)).hexdigest() for path, data in originals.items()}
            options["originals"] = {path: [sha, 0o644] for path, sha in hashes.items()}
            sources.update({sha: as_bytes(originals[path]) for path, sha in hashes.items()})
        with tempfile.NamedTemporaryFile(dir=self.folder) as archive:
            write_archive(archive.name, sources)
            return standalone.patch({**options, "archive": archive.name}, check, diff)

    def pins(self, *packs, trust_modified=False):
        options, sources = self.options(*packs, trust_modified=trust_modified)
        with tempfile.NamedTemporaryFile(dir=self.folder) as archive:
            write_archive(archive.name, sources)
            return standalone.pins({**options, "archive": archive.name})

    def read(self, path):
        return (self.site / path).read_bytes().decode()

    def snapshot(self, markers=True):
        return snapshot(self.site, markers)


def write_archive(path, sources):
    with tarfile.open(path, "w") as archive:
        for sha, source in sources.items():
            member = tarfile.TarInfo(sha)
            member.size = len(source) if isinstance(source, bytes) else source.stat().st_size
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
                archive.addfile(member, stream)


def edit(path, find, replace):
    return {"edit": {"path": path, "find": find, "replace": replace}}


def put(path, content, **options):
    return {"copy": {"content": content, "dest": path, **options}}


def delete(path):
    return {"delete": {"path": path}}


def seeded(examples):
    """Hypothesis settings. FLEETOPS_EXAMPLES multiplies the number of examples, for a longer search."""
    examples *= int(os.environ.get("FLEETOPS_EXAMPLES", "1"))
    return settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def emptied(folder):
    """Hypothesis's examples share their test's folder."""
    shutil.rmtree(folder)
    folder.mkdir()
    return folder
