"""The collection as it was released. What users wrote against it, and what it left on nodes, must keep working."""

import io
import subprocess
import tarfile

from tests.support.clones import ROOT

COMMIT, SECOND = "bbceb81", "47e367c"


def checkout(folder, commit=COMMIT):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=False)
    assert archive.returncode == 0, f"This clone lacks commit {commit}. Run `git fetch --unshallow`. {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as members:
        members.extractall(folder)
    return folder
