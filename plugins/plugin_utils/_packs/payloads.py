"""Payloads that are git checkouts: fetching one, and naming its commit."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Mapping, Sequence
from urllib.parse import unquote

from ...module_utils._base import digests, paths
from ...module_utils._base.errors import FleetError, tail
from .._base.board import Board
from .sources import Sources

FETCH_SECONDS = 1800
# Set when the playbook itself runs from a git hook; they would point git at that repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
# A password may have a slash that nobody has encoded. Digits before one are a port.
_LOGIN = re.compile(r"(?<=://)([^/\s]+|[^/\s:\[]*:(?!\d*/)\S*)@")
# printf is the shell's own, so the login is on no command line.
_HELPER = r"""!f() { printf 'username=%s\npassword=%s\n' "$FLEETOPS_GIT_USER" "$FLEETOPS_GIT_PASSWORD"; }; f"""


def hidden(text: str) -> str:
    """`text` without the credentials of its URLs."""
    return _LOGIN.sub("", text)


def _git(
    folder: Path,
    *arguments: str,
    timeout: float = 120,
    options: Sequence[str] = (),
    login: Mapping[str, str] | None = None,
) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env.update(login or {}, GIT_TERMINAL_PROMPT="0", GIT_OPTIONAL_LOCKS="0", GIT_LITERAL_PATHSPECS="1")
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *options, *arguments],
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


def fetch(url: str, ref: str) -> Path:
    """A checkout of `ref` that lasts for the run. Every host gets the same commit, even if a branch moves meanwhile."""
    board = Board("payloads")

    def check_out() -> str:
        folder = tempfile.mkdtemp(dir=board.folder)
        try:
            _check_out(url, ref, Path(folder))
        except FleetError as error:
            raise FleetError(
                f"Cannot fetch {ref!r} from {hidden(url)}. Check both, and the controller's access. {error}"
            ) from error
        return folder

    return Path(board.once(digests.of_value([url, ref]), check_out, attempts=1))  # no URL's login goes on the board


def _check_out(url: str, ref: str, folder: Path) -> None:
    if ref.startswith(("-", "+")) or ":" in ref:
        raise FleetError("A ref is a branch, a tag or a commit.")
    _git(folder, "init", "--quiet")
    # The committed bytes, whatever the controller's git settings and the checkout's attributes say about line endings.
    (folder / ".git/info").mkdir(exist_ok=True)
    (folder / ".git/info/attributes").write_text("* -text -ident -working-tree-encoding\n")
    try:
        _fetch(folder, url, "--depth=1", f"{ref}:")
        ref = "FETCH_HEAD"
    except FleetError:
        if not re.fullmatch(r"[0-9a-fA-F]{7,64}", ref):
            raise
        # No server hands out a commit by its short name, and some not by its full name.
        _fetch(folder, url, "--tags", "+refs/heads/*:refs/remotes/all/*")
    _git(folder, "checkout", "--quiet", "--detach", f"{ref}^{{commit}}", "--", timeout=FETCH_SECONDS)


def _fetch(folder: Path, url: str, option: str, refs: str) -> None:
    """git gets the URL's login in its environment, for that server alone. No helper of the user's may store it."""
    found = _LOGIN.search(url)
    user, has_password, password = found[1].partition(":") if found else ("", "", "")
    has_login = bool(found) and url.lower().startswith(("http", "ftp"))
    # SSH needs the user's name, which is no secret there.
    address = hidden(url) if has_login else _LOGIN.sub(lambda __: f"{user}@", url)
    fetch = partial(_git, folder, "fetch", "--quiet", option, "--", address, refs, timeout=FETCH_SECONDS)
    if not has_login:
        fetch()
        return
    login = {"FLEETOPS_GIT_USER": unquote(user), "FLEETOPS_GIT_PASSWORD": unquote(password)}
    if not "".join(login.values()).isprintable():
        raise FleetError("The URL's user or password has a line break or another control character. Remove it.")
    setting = "credential." + "/".join(address.split("/")[:3])
    try:
        fetch(options=["-c", "credential.helper=", "-c", f"{setting}.helper={_HELPER}"], login=login)
    except FleetError:
        if has_password:
            raise
        # It was no token, but a name for which the controller may know the password.
        names = {"GIT_CONFIG_KEY_": f"{setting}.username", "GIT_CONFIG_VALUE_": unquote(user)}
        count = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        fetch(login={"GIT_CONFIG_COUNT": str(count + 1), **{f"{name}{count}": value for name, value in names.items()}})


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
