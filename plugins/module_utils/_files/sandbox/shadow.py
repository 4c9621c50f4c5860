"""What overlayfs does, in a plain folder: a file is copied there when it is first to be changed.

The folder stands for /. Each folder in it lists all that the node's has. A **stub** is an empty entry that only keeps
the place of one of the node's.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
from functools import lru_cache
from typing import Iterator

from ..._base import paths

LOOK, WRITE, MAKE, MOVE = "look", "write", "make", "move"
_KERNELS = ("/proc", "/sys")
_MAX_LINKS = 40


def _link(file: str) -> str:
    try:
        return os.readlink(file)
    except OSError:  # it is no link. If it is nothing, the script's call will say so.
        return ""


class Shadow:
    def __init__(self, root: str) -> None:
        self.root = root
        self._stubs: set[str] = set()
        self._copied: set[str] = set()
        self._nodes_link = lru_cache(maxsize=None)(_link)
        os.mkdir(root)
        self._list("/")

    def named(self, file: str) -> str:
        """What the script calls one of our files."""
        return (file[len(self.root) :] or "/") if paths.is_within(file, self.root) else file

    def seen(self, path: str) -> str:
        """Where `path` is now. It leads through no link."""
        above = path
        while above and above not in self._stubs:
            above = above.rpartition("/")[0]
        return path if above else self.root + path.rstrip("/")

    def own(self, path: str, whole: bool = False) -> str:
        """Copies `path`, and the folders above it. With `whole`, also all that is below it."""
        step = ""
        for name in filter(None, path.split("/")):
            step += "/" + name
            if step in self._stubs:
                self._copy(step)
        if whole and os.path.isdir(self.root + step) and not os.path.islink(self.root + step):
            for name in os.listdir(self.root + step):
                self.own(f"{step}/{name}", whole)
        return self.root + step

    def hide(self, path: str) -> str:
        """Returns the place for what the script is to find instead."""
        os.makedirs(self.own(os.path.dirname(path)), exist_ok=True)
        if path in self._stubs:
            self._stubs.remove(path)
            os.rmdir(self.root + path)
        return self.root + path

    def show(self, folder: str) -> None:
        """One of the node's, below a hidden one."""
        if self.seen(folder) != folder:
            if os.path.isdir(self.root + folder):
                shutil.rmtree(self.root + folder)
            os.makedirs(self.root + folder)
            self._stubs.add(folder)

    def touched(self) -> Iterator[str]:
        """The files that are ours, the empty folders, and what is gone."""
        yield from (path for path in self._copied if not os.path.lexists(self.root + path))
        for folder, folders, files in os.walk(self.root):
            links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
            found = [f"{folder}/{name}" for name in files + links] if folders or files else [folder]
            yield from (path for path in map(self.named, found) if path not in self._stubs)

    def place(self, act: str, text: str, follows: bool, pid: int) -> str:
        """Where the process is to act, when it names the absolute path `text`."""
        path = self._resolve(text, follows, pid)
        file = self.seen(path)
        if act == LOOK or (act == MAKE and os.path.lexists(file)):
            return file
        if any(paths.is_within(path, folder) for folder in _KERNELS):
            if re.match(r"/proc/\d", path):
                return path
            raise OSError(errno.EROFS, "the kernel's")
        if follows and os.path.exists(file) and stat.S_ISCHR(os.stat(file).st_mode):
            return file  # a build may end with a test on the GPU
        return self.own(path, whole=act == MOVE)

    def _resolve(self, text: str, follows: bool, pid: int) -> str:
        """realpath as the script sees it."""
        real, parts, links = "", [part for part in self.named(text).split("/") if part not in ("", ".")], 0
        while parts:
            name = parts.pop(0)
            step = real.rpartition("/")[0] if name == ".." else f"{real}/{name}"
            leads = self._leads(step, pid) if step and (parts or follows) else ""
            if leads:
                links += 1
                if links > _MAX_LINKS:
                    raise OSError(errno.ELOOP, "too many links")
                parts[:0] = [part for part in self.named(leads).split("/") if part not in ("", ".")]
                real = "" if leads.startswith("/") else real
            else:
                real = "" if step == self.root else step
        return real or "/"

    def _leads(self, path: str, pid: int) -> str:
        if path in ("/proc/self", "/proc/thread-self"):
            return str(pid)
        if path.startswith("/proc/"):  # only the kernel can follow one to a pipe, or to a deleted file
            leads = _link(path)
            return leads if leads.startswith("/") and os.path.lexists(leads) else ""
        file = self.seen(path)
        return self._nodes_link(file) if file == path else _link(file)

    def _copy(self, path: str) -> None:
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode):
            self._list(path)
            os.chmod(self.root + path, stat.S_IMODE(mode) | 0o700)
        elif stat.S_ISREG(mode):
            shutil.copy2(path, self.root + path)
            os.chmod(self.root + path, stat.S_IMODE(mode) | 0o600)
        self._stubs.remove(path)
        self._copied.add(path)

    def _list(self, folder: str) -> None:
        """A stub is of its entry's type, which `find` and `rm` take from the listing."""
        for entry in list(os.scandir(folder)):
            if entry.path not in self._stubs:
                if entry.is_symlink():
                    os.symlink(_link(entry.path) or ".", self.root + entry.path)
                elif entry.is_dir():
                    os.mkdir(self.root + entry.path)
                else:
                    open(self.root + entry.path, "xb").close()
                self._stubs.add(entry.path)
