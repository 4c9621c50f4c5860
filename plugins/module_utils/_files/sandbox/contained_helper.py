"""Runs in a script's container, under the image's Python. It imports nothing of ours.

It puts the earlier steps' results in place, runs the script, and hands out each package that has changed: a file that
was written as it is, and any other as an empty one.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any, Iterator


def give(order: dict[str, Any]) -> None:
    for path, content in order["given"]:
        with suppress(FileNotFoundError):
            os.unlink(path)
        if content:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.chmod(shutil.copyfile(content, path), os.stat(content).st_mode)
            os.utime(path, (1, 1))
        folder = os.path.dirname(path)
        while folder not in order["sites"] and os.path.isdir(folder) and set(os.listdir(folder)) <= {"__pycache__"}:
            shutil.rmtree(folder)  # it would still be importable
            folder = os.path.dirname(folder)


def run(order: dict[str, Any]) -> int:
    with suppress(PermissionError), open("/proc/self/oom_score_adj", "w", encoding="ascii") as score:
        score.write("1000")
    try:
        script = subprocess.Popen(
            order["argv"], cwd=order["folder"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        os.write(2, f"Cannot run {order['argv'][0]}: {error}\n".encode())
        return 126
    copier = threading.Thread(target=pass_on, args=(script.stdout, order["max_output"]), daemon=True)
    copier.start()
    status = script.wait()
    with suppress(ProcessLookupError):
        os.killpg(script.pid, signal.SIGKILL)
    copier.join(5)  # a daemon of the script's may hold the pipe
    return status


def pass_on(output: IO[bytes], room: int) -> None:
    """Through a pipe, since `>/dev/stderr` would empty a file."""
    with output:
        while room and (piece := os.read(output.fileno(), min(room, 1 << 16))):
            room -= len(piece)
            sys.stdout.buffer.write(piece)
            sys.stdout.flush()


def below(folder: str, mounts: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as children:
        for child in children:
            if child.path not in mounts and child.name != "__pycache__":
                yield child.path, child.stat(follow_symlinks=False)
                yield from below(child.path, mounts) if child.is_dir(follow_symlinks=False) else ()


def root_of(path: str, order: dict[str, Any]) -> str | None:
    while path != "/":
        if path in order["roots"] or (os.path.dirname(path) in order["sites"] and path not in order["sites"]):
            return path
        path = os.path.dirname(path)
    return None


def hand_out(path: str, target: str, since: int, kept: list[str], above: tuple[str, ...] = ()) -> None:
    """A new link stands for what it leads to, which the node cannot follow."""
    is_new, real = os.lstat(path).st_ctime_ns >= since, os.path.realpath(path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.islink(path) and is_new:
        if not os.path.exists(real) or any((each + "/").startswith(real + "/") for each in (*above, path)):
            os.symlink(os.readlink(path), target)
        else:
            hand_out(real, target, 0, kept, (*above, path))
    elif os.path.isdir(path) and not os.path.islink(path):
        os.makedirs(target, exist_ok=True)
        for name in set(os.listdir(path)) - {"__pycache__"}:
            hand_out(os.path.join(path, name), os.path.join(target, name), since, kept, above)
    elif not is_new:
        open(target, "x").close()
        kept.append(path)
    elif os.path.isfile(path):
        os.chmod(shutil.copyfile(path, target), os.stat(path).st_mode & 0o755 | 0o600)
    else:
        os.mkfifo(target)


def main(order: dict[str, Any]) -> dict[str, Any]:
    os.umask(0o022)
    give(order)
    listings = {site: set(os.listdir(site)) for site in order["sites"]}
    time.sleep(0.05)  # a tick of the file system's clock
    began = order["out"] + ".began"
    open(began, "x").close()
    since, status = os.stat(began).st_ctime_ns, run(order)
    answer: dict[str, Any] = {"status": status, "roots": [], "kept": [], "elsewhere": []}
    if status == 0:
        with open("/proc/self/mountinfo", encoding="utf-8", errors="surrogateescape") as stream:
            mounts = {line.split()[4].replace("\\040", " ") for line in stream}
        changed = [path for path, found in below("/", mounts) if found.st_ctime_ns >= since]
        changed += [f"{site}/{name}" for site, names in listings.items() for name in names - set(os.listdir(site))]
        roots = {path: root_of(path, order) for path in changed}
        answer["elsewhere"] = sorted(path for path, root in roots.items() if not (root or os.path.isdir(path)))
        answer["roots"] = sorted(set(filter(None, roots.values())))
        for root in filter(os.path.lexists, answer["roots"]):
            hand_out(root, order["out"] + root, since, answer["kept"])
    if order["owner"]:  # who must read and delete all this
        for path, __ in below(order["work"], set()):
            os.lchown(path, *order["owner"])
    return answer


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as question, open(sys.argv[2], "w", encoding="utf-8") as reply:
        json.dump(main(json.load(question)), reply)
