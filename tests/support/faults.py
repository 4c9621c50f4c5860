"""Runs a function in a forked child that sees, and may fail or die at, each of its file-system operations."""

import errno
import json
import os
import signal
import sys
import tempfile
import traceback
from typing import NamedTuple

from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError

# Audit events, with the positions of each path and of the folder descriptor that it is relative to.
EVENTS = {
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((0, 2), (1, 3)),
    "os.remove": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.rmdir": ((0, 1),),
    "os.chmod": ((0, 2),),
    "os.chown": ((0, 3),),
    "os.utime": ((0, 3),),
}


class Outcome(NamedTuple):
    ending: str  # "done", "failed" or "killed"
    trace: list  # [operation, path, ...] for each operation that was reached
    message: str


def kill_at(number):
    def fault(index, _operation):
        if index == number:
            os.kill(os.getpid(), signal.SIGKILL)

    return fault


def fail_at(number, stay_full=False):
    """ENOSPC once, or from then on for everything that needs space."""

    def fault(index, operation):
        if index == number or (stay_full and index > number and operation in ("create", "write", "mkdir", "link")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return fault


class _Watcher:
    def __init__(self, folders, fault, log):
        self.folders = tuple(f"{folder}/" for folder in folders)
        self.fault = fault
        self.log = log
        self.count = 0
        self.busy = False

    def reach(self, operation, *paths):
        if not f"{paths[-1]}/".startswith(self.folders):
            return False
        os.write(self.log, json.dumps([operation, *paths]).encode() + b"\n")
        self.count += 1
        self.fault(self.count - 1, operation)
        return True

    def __call__(self, event, args):
        if event in EVENTS:
            paths = [_path(args[name], args[folder]) for name, folder in EVENTS[event]]
            if event != "os.remove" or os.path.lexists(paths[0]):
                self.reach(event[3:], *paths)
        elif event == "open" and not self.busy and not isinstance(args[0], int) and args[2] & os.O_CREAT:
            self.create(_path(args[0], None))

    def create(self, path):
        """Two operations: the second leaves a partly written file if it fails."""
        if self.reach("create", path):
            existed = os.path.exists(path)
            self.busy = True
            try:
                with open(path, "wb") as stream:
                    stream.write(b"{part")
            finally:
                self.busy = False
            self.reach("write", path)
            if not existed:
                _unlink_unseen(self, path)


def _unlink_unseen(watcher, path):
    folders, watcher.folders = watcher.folders, ()
    os.unlink(path)
    watcher.folders = folders


def _path(name, folder):
    if isinstance(name, int):
        return os.readlink(f"/proc/self/fd/{name}")
    return os.path.join("" if folder in (None, -1) else os.readlink(f"/proc/self/fd/{folder}"), os.fspath(name))


def _child(action, watcher, report):
    def fsync(descriptor):  # noted and not done: a killed process loses no data, and tests of order read the trace
        watcher.reach("sync", _path(descriptor, None))

    status = 0
    try:
        os.fsync = fsync
        sys.addaudithook(watcher)
        action()
    except (FleetError, OSError) as error:
        os.write(report, str(error).encode())
        status = 1
    except BaseException:
        os.write(report, traceback.format_exc().encode())
        status = 2
    finally:
        os._exit(status)


def run(action, folders, fault=lambda index, operation: None):
    """`fault` is called before each operation below `folders`."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as report:
        pid = os.fork()
        if pid == 0:
            _child(action, _Watcher(folders, fault, log.fileno()), report.fileno())
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        log.seek(0)
        report.seek(0)
        trace, message = [json.loads(line) for line in log], report.read().decode()
    assert status != 2, message
    return Outcome({0: "done", 1: "failed", -signal.SIGKILL: "killed"}[status], trace, message)
