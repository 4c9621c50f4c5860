"""The collection as others receive it: a clone, a tarball, or installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.pack_files import commit_all, git

ROOT = Path(__file__).resolve().parents[2]
CONTROLLER = Path(sys.executable).parent


def repository(folder):
    """A new repository whose one commit has this checkout's tracked files, with their uncommitted edits."""
    listing = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, check=True).stdout
    for name in map(os.fsdecode, filter(None, listing.split(b"\0"))):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name, follow_symlinks=False)
    commit_all(folder)
    return folder


def clone(folder):
    origin = repository(folder / "origin")
    git(folder, "clone", "--quiet", origin, "clone")
    return folder / "clone"


def head(checkout):
    return git(checkout, "rev-parse", "HEAD").decode().strip()


def environment(home, programs=CONTROLLER):
    """That of a user who has Ansible on PATH, and no settings or collections."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ANSIBLE_", "PYTHON"))}
    return {
        **kept,
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "ANSIBLE_HOME": str(home),
        "ANSIBLE_REMOTE_TMP": str(home / "remote"),
    }


def run(*argv, cwd, env, status=0, stdin=subprocess.DEVNULL):
    """What the command printed."""
    streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(argv, cwd=cwd, env=env, text=True, check=False, **streams)
    assert done.returncode == status, done.stdout
    return done.stdout


def build(checkout, folder):
    command = ["ansible-galaxy", "collection", "build", "--output-path", folder]
    run(*command, cwd=checkout, env=environment(folder / "home"))
    (tarball,) = folder.glob("*.tar.gz")
    return tarball


def install(source, home, programs=CONTROLLER):
    """Returns the installed collection's folder."""
    home.mkdir(parents=True, exist_ok=True)
    run("ansible-galaxy", "collection", "install", source, cwd=home, env=environment(home, programs))
    return home / "collections" / "ansible_collections" / "fleetops" / "vllm"
