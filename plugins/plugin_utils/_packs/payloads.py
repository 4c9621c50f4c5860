"""Payloads that are git checkouts: fetching one, and naming its commit."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from ...module_utils._base import digests, locks, paths
from ...module_utils._base.errors import FleetError, tail
from .sources import Sources

FETCH_SECONDS = 1800
# Set when the playbook itself runs from a git hook; they would point git at that repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


def hidden(text: str) -> str:
    """`text` without the credentials of its URLs."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def _git(folder: Path, *arguments: str, timeout: float = 120) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env.update(GIT_TERMINAL_PROMPT="0", GIT_OPTIONAL_LOCKS="0", GIT_LITERAL_PATHSPECS="1")
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env,
            timeout=timeout,
            check=False,
        )
    except OSError as error:
        raise FleetError(f"Cannot run git on the controller: {error.strerror}. Install it.") from error
    except subprocess.TimeoutExpired:
        raise FleetError(f"`git {arguments[0]}` did not end within {timeout:g} s.") from None
    if done.returncode:
        raise FleetError(f"`git {arguments[0]}` failed: {hidden(tail(os.fsdecode(done.stderr), 5))}")
    return os.fsdecode(done.stdout)


def fetch(url: str, ref: str, workspace: Path) -> Path:
    """A checkout of `ref` in `workspace`. The first caller fetches; all others get its checkout, or its error.

    So every host of a run gets the same commit, even if a branch moves meanwhile.
    """
    folder = workspace / f"payload-{digests.of_value([url, ref])[:16]}"
    failure = folder.with_suffix(".failed")
    with locks.locked(f"{folder}.lock", 2 * FETCH_SECONDS):
        if not folder.exists() and not failure.exists():
            partial = folder.with_suffix(".partial")
            if partial.exists():
                shutil.rmtree(partial)
            partial.mkdir()
            try:
                _check_out(url, ref, partial)
                partial.rename(folder)
            except FleetError as error:
                message = f"Cannot fetch {ref!r} from {hidden(url)}. Check both, and the controller's access. {error}"
                failure.write_bytes(os.fsencode(message))
        if failure.exists():
            raise FleetError(os.fsdecode(failure.read_bytes()))
    return folder


def _check_out(url: str, ref: str, folder: Path) -> None:
    if ref.startswith(("-", "+")) or ":" in ref:
        raise FleetError("A ref is a branch, a tag or a commit.")
    _git(folder, "init", "--quiet")
    # The committed bytes, whatever the controller's git settings and the checkout's attributes say about line endings.
    (folder / ".git/info").mkdir(exist_ok=True)
    (folder / ".git/info/attributes").write_text("* -text -ident -working-tree-encoding\n")
    try:
        _git(folder, "fetch", "--quiet", "--depth=1", "--", url, f"{ref}:", timeout=FETCH_SECONDS)
        ref = "FETCH_HEAD"
    except FleetError:
        if not re.fullmatch(r"[0-9a-fA-F]{7,64}", ref):
            raise
        # No server hands out a commit by its short name, and some not by its full name.
        _git(folder, "fetch", "--quiet", "--tags", "--", url, "+refs/heads/*:refs/remotes/all/*", timeout=FETCH_SECONDS)
    _git(folder, "checkout", "--quiet", "--detach", f"{ref}^{{commit}}", "--", timeout=FETCH_SECONDS)


def commit(sources: Sources) -> str | None:
    """The payload's commit, ending in "-dirty" if what the pack took from it differs. None if it is no checkout."""
    payload = sources.payload
    top = (
        next((folder for folder in (payload, *payload.parents) if (folder / ".git").exists()), None)
        if payload
        else None
    )
    if not payload or not top:
        return None
    named = sorted(os.path.relpath(path, top) for path in sources.named if paths.is_within(str(path), str(payload)))
    try:
        head = _git(top, "rev-parse", "--verify", "HEAD").strip()
        for start in range(0, len(named), 500):
            options = ("--porcelain", "-z", "--no-renames", "--ignored", "--untracked-files=all")
            for entry in filter(None, _git(top, "status", *options, "--", *named[start : start + 500]).split("\0")):
                if "D" in entry[:2] or top / entry[3:] in sources.used:
                    return f"{head}-dirty"
    except FleetError as error:
        sources.warnings.append(f"The git commit of the payload {payload} will not be recorded. {error}")
        return None
    return head
