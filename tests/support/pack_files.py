"""Packs and git repositories written for one test."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import loader

GIT_ENV = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.invalid" for role in ("AUTHOR", "COMMITTER")},
}


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def sha(content):
    return hashlib.sha256(as_bytes(content)).hexdigest()


def write_files(folder, files):
    """`files` maps a path to its content, or to its content and mode."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        content, mode = value if isinstance(value, tuple) else (value, 0o644)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
        (folder / name).chmod(mode)
    return folder


def write_pack(folder, steps=(), files=None, pins=None, **keys):
    """`pins` maps a target path to its original content."""
    manifest = {"format": 1, "name": folder.name, "steps": list(steps), **keys}
    write_files(folder, {"pack.yml": yaml.safe_dump(manifest), **(files or {})})
    if pins:
        (folder / "pins.sha256").write_text("".join(f"{sha(data)}  {path}\n" for path, data in pins.items()))
    return folder


def load(*entries):
    entries = [str(entry) if isinstance(entry, Path) else entry for entry in entries]
    return loader.load(entries, os.path.abspath, lambda path: Path(path).read_text())


def refusal(action, *arguments, **options):
    """The message of the FleetError that the call must raise."""
    with pytest.raises(FleetError) as raised:
        action(*arguments, **options)
    return str(raised.value)


def git(folder, *arguments, check=True, stdin=None):
    done = subprocess.run(["git", *arguments], cwd=folder, env=GIT_ENV, input=stdin, capture_output=True, check=False)
    assert not (check and done.returncode), done.stderr
    return done.stdout if check else done


def commit_all(folder, message="change"):
    if not (folder / ".git").exists():
        git(folder, "init", "-q", "--template=", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "--cleanup=verbatim", "-m", message)
