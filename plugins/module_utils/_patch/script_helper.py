"""Runs a user's patch script under the service's interpreter, and stops it from writing to a live install.

This guards against a fixed path in a script, not against malice: packs are trusted code.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from typing import Any

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events that change a path: the positions of each path, and of the folder descriptor that it is relative to.
CHANGES = {
    "os.remove": ((0, 1),),
    "os.rename": ((0, 2), (1, 3)),
    "os.mkdir": ((0, 2),),
    "os.rmdir": ((0, 1),),
    "os.chmod": ((0, 2),),
    "os.chown": ((0, 3),),
    "os.link": ((0, 2), (1, 3)),
    "os.symlink": ((1, 2),),
    "os.truncate": ((0, None),),
    "shutil.rmtree": ((0, None),),
}
STARTS_A_CHILD = ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.spawn")


class Guard:
    def __init__(self, copy: str, work: str, live: list[str]) -> None:
        self.copy = copy + os.sep
        self.work = work + os.sep
        self.live = tuple(folder + os.sep for folder in live)
        self.read: set[str] = set()
        self.denied: list[str] = []
        self.had_children = False

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        self.had_children |= event in STARTS_A_CHILD
        if event == "open":
            self.check(args[0], None, bool(args[2] & WRITING))
        for position, folder in CHANGES.get(event, ()):
            self.check(args[position], args[folder] if folder else None, writes=True)

    def check(self, name: Any, folder: int | None, writes: bool) -> None:
        if isinstance(name, int):
            return
        base = f"/proc/self/fd/{folder}" if folder is not None and folder >= 0 else ""
        path = os.path.realpath(os.path.join(base, os.fsdecode(name)))
        if path.startswith(self.copy):
            self.read.add(path[len(self.copy) :])
        elif writes and (path + os.sep).startswith(self.live) and not path.startswith(self.work):
            self.denied.append(path)
            raise PermissionError(f"{path} is in a live install")


def main() -> None:
    question, answer = sys.argv[1:]
    with open(question, encoding="utf-8") as stream:
        request = json.load(stream)
    guard = Guard(request["copy"], request["work"], request["live"])
    folder = os.path.dirname(request["script"])
    os.chdir(folder)
    sys.argv = [request["script"]]
    sys.path[0] = folder
    sys.path.insert(0, request["copy"])
    with open(answer, "w", encoding="utf-8") as stream:
        sys.addaudithook(guard)
        try:
            runpy.run_path(request["script"], run_name="__main__")
        finally:
            json.dump({"read": None if guard.had_children else sorted(guard.read), "denied": guard.denied}, stream)


if __name__ == "__main__":
    main()
