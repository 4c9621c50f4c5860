"""Without privileges: stops a script at each system call that names a file, and lets a judge decide.

This needs Linux 4.8 and no capability. It guards against a fixed path in a script, not against malice.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
import struct
from contextlib import suppress
from functools import lru_cache
from typing import Callable, NamedTuple

from . import linux

READ, WRITE, LOOK, ENTER, MAKE, REMOVE, LINK = "read", "write", "look", "enter", "make", "remove", "link"
END = -1  # a verdict, beside 0 and an errno: kill the script
Judge = Callable[[str, str], int]  # from an act and an absolute path

_TRACE_ME, _CONTINUE, _SET_OPTIONS, _GET_REGISTERS, _SET_REGISTERS = 0, 7, 0x4200, 0x4204, 0x4205
_OPTIONS = 0x10009E  # follow forks, clones and execs, stop for seccomp, and kill all if we die
_SECCOMP_STOP, _ALL_CHILDREN, _ARM_SYSTEM_CALL = 7, 0x40000000, 0x404
_ALLOW, _TRACE, _ERROR = 0x7FFF0000, 0x7FF00000, 0x50000
_CURRENT_FOLDER, _NO_FOLLOW = -100, 0x100
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Path(NamedTuple):
    """The positions of a call's arguments."""

    act: str
    name: int | None  # None: the descriptor in `folder` is the file
    folder: int | None = None
    flags: int | None = None


class _Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    paths: tuple[_Path, ...] = ()


def _plain(act: str, *numbers: int) -> list[_Call]:
    """Calls that only x86-64 has, and whose first argument is the path."""
    return [_Call(number, None, (_Path(act, 0),)) for number in numbers]


_RENAME_AT = (_Path(REMOVE, 1, 0), _Path(LINK, 3, 2))
_CHANGING = [
    _Call(2, None, (_Path(READ, 0, None, 1),)),  # open
    _Call(257, 56, (_Path(READ, 1, 0, 2),)),  # openat
    *_plain(WRITE, 85, 90, 92, 132, 235),  # creat, chmod, chown, utime, utimes
    *_plain(MAKE, 83, 133),  # mkdir, mknod
    *_plain(REMOVE, 84, 87, 94),  # rmdir, unlink, lchown
    _Call(76, 45, (_Path(WRITE, 0),)),  # truncate
    _Call(188, 5, (_Path(WRITE, 0),)),  # setxattr
    _Call(197, 14, (_Path(WRITE, 0),)),  # removexattr
    _Call(91, 52, (_Path(WRITE, None, 0),)),  # fchmod
    _Call(93, 55, (_Path(WRITE, None, 0),)),  # fchown
    _Call(82, None, (_Path(REMOVE, 0), _Path(LINK, 1))),  # rename
    _Call(86, None, (_Path(REMOVE, 0), _Path(MAKE, 1))),  # link, through which the original could be written
    _Call(88, None, (_Path(MAKE, 1),)),  # symlink
    _Call(258, 34, (_Path(MAKE, 1, 0),)),  # mkdirat
    _Call(259, 33, (_Path(MAKE, 1, 0),)),  # mknodat
    _Call(260, 54, (_Path(WRITE, 1, 0, 4),)),  # fchownat
    _Call(261, None, (_Path(WRITE, 1, 0),)),  # futimesat
    _Call(263, 35, (_Path(REMOVE, 1, 0),)),  # unlinkat
    _Call(264, 38, _RENAME_AT),
    _Call(316, 276, _RENAME_AT),
    _Call(265, 37, (_Path(REMOVE, 1, 0), _Path(MAKE, 3, 2))),  # linkat
    _Call(266, 36, (_Path(MAKE, 2, 1),)),  # symlinkat
    _Call(268, 53, (_Path(WRITE, 1, 0),)),  # fchmodat
    _Call(280, 88, (_Path(WRITE, 1, 0, 3),)),  # utimensat
]
_LOOKING = [
    *_plain(LOOK, 4, 6, 21),  # stat, lstat, access
    _Call(59, 221, (_Path(LOOK, 0),)),  # execve
    _Call(80, 49, (_Path(ENTER, 0),)),  # chdir
    # newfstatat, faccessat, statx, faccessat2
    *(_Call(*numbers, (_Path(LOOK, 1, 0),)) for numbers in ((262, 79), (269, 48), (332, 291), (439, 439))),
]
_KILL, _SOCKET, _CONNECT = _Call(62, 129), _Call(41, 198), _Call(42, 203)
_NEWER_WAYS = (425, 437, 452)  # io_uring_setup, openat2 and fchmodat2. Programs fall back to the calls above.


class _Machine(NamedTuple):
    """Positions among the registers."""

    number: int
    result: int
    arguments: tuple[int, ...]


_MACHINES = {"x86_64": _Machine(15, 10, (14, 13, 12, 7, 9, 8)), "aarch64": _Machine(8, 0, (0, 1, 2, 3, 4, 5))}


class Unavailable(Exception):
    """The kernel, or the container, forbids tracing."""


class Tracer:
    """Use it only in a process of its own, since it waits for any child."""

    def __init__(self, judge: Judge, with_looks: bool) -> None:
        self.judge = judge
        self.name = os.uname().machine
        if self.name not in _MACHINES:
            raise Unavailable(f"this is {self.name}")
        self.machine = _MACHINES[self.name]
        calls = (*_CHANGING, _KILL, *(_LOOKING if with_looks else ()))
        self.calls = {self._number(call): call for call in calls if self._number(call) >= 0}
        self._alive: set[int] = set()
        self._registers = (linux.ctypes().c_long * 34)()

    def _number(self, call: _Call) -> int:
        number: int | None = getattr(call, self.name)
        return -1 if number is None else number

    def enter(self) -> None:
        """In the new process, just before it becomes the script."""
        linux.call("ptrace", _TRACE_ME, 0, 0, 0)
        os.kill(os.getpid(), signal.SIGSTOP)
        verdicts = {
            **dict.fromkeys(self.calls, _TRACE),
            **dict.fromkeys(_NEWER_WAYS, _ERROR | errno.ENOSYS),
            self._number(_CONNECT): _ERROR | errno.ENETUNREACH,
        }
        load, equals, answer = 0x20, 0x15, 0x06  # of the packet filter's machine
        rules = [(load, 0, 0, 0)]
        for number, verdict in verdicts.items():
            rules += [(equals, 0, 1, number), (answer, 0, 0, verdict)]
        rules += [(equals, 0, 3, self._number(_SOCKET)), (load, 0, 0, 16), (equals, 1, 0, socket.AF_UNIX)]
        rules += [(answer, 0, 0, _ERROR | errno.ENETUNREACH), (answer, 0, 0, _ALLOW)]
        ctypes = linux.ctypes()
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        linux.call("prctl", 38, 1, 0, 0, 0)  # no new privileges
        linux.call("prctl", 22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0)

    def follow(self, first: int) -> int:
        """Until `first` has ended, and the rest are killed. Returns its status."""
        ending = os.waitpid(first, 0)[1]
        if not os.WIFSTOPPED(ending):
            raise Unavailable("ptrace is forbidden")
        linux.call("ptrace", _SET_OPTIONS, first, 0, _OPTIONS)
        linux.call("ptrace", _CONTINUE, first, 0, 0)
        self._alive, is_over = {first}, False
        while True:
            try:
                pid, status = os.waitpid(-1, _ALL_CHILDREN)
            except ChildProcessError:
                return ending
            was_over = is_over
            if os.WIFSTOPPED(status):
                self._alive.add(pid)
                with suppress(ProcessLookupError, FileNotFoundError):  # it was killed meanwhile
                    is_over = is_over or self._resume(pid, status)
            else:
                self._alive.discard(pid)
                if pid == first:
                    ending, is_over = status, True
            for each in self._alive & {pid} if was_over else self._alive if is_over else ():
                with suppress(ProcessLookupError):
                    os.kill(each, signal.SIGKILL)

    def _resume(self, pid: int, status: int) -> bool:
        """Returns True, and leaves it stopped, if the script is to end."""
        event, number = status >> 16, os.WSTOPSIG(status)
        if event == _SECCOMP_STOP:
            self._transfer(_GET_REGISTERS, pid, 1, self._registers)
            verdict = self._verdict(pid)
            if verdict == END:
                return True
            if verdict:
                self._refuse(pid, verdict)
        linux.call("ptrace", _CONTINUE, pid, 0, 0 if event or number == signal.SIGSTOP else number)
        return False

    def _transfer(self, request: int, pid: int, kind: int, buffer: object) -> None:
        ctypes = linux.ctypes()
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), ctypes.sizeof(buffer))
        linux.call("ptrace", request, pid, kind, vector)

    def _refuse(self, pid: int, error: int) -> None:
        if self.name == "aarch64":
            self._transfer(_SET_REGISTERS, pid, _ARM_SYSTEM_CALL, linux.ctypes().c_int(-1))
        else:
            self._registers[self.machine.number] = -1
        self._registers[self.machine.result] = -error
        self._transfer(_SET_REGISTERS, pid, 1, self._registers)

    def _verdict(self, pid: int) -> int:
        call = self.calls[self._registers[self.machine.number]]
        arguments = [self._registers[position] for position in self.machine.arguments]
        if call is _KILL:  # `pkill vllm` must not reach the server
            other = _int(arguments[0])
            return 0 if other == 0 or abs(other) in self._alive or _is_traced(other) else errno.ESRCH
        for act, name, folder, flags in call.paths:
            bits = 0 if flags is None else arguments[flags]
            if act == READ and bits & os.O_TMPFILE == os.O_TMPFILE:
                continue
            text = _text(pid, arguments[name]) if name is not None and arguments[name] else ""
            if not text and act in (READ, LOOK):
                continue
            descriptor = _CURRENT_FOLDER if folder is None else _int(arguments[folder])
            if act == READ and bits & _WRITING:
                act = MAKE if bits & os.O_EXCL else WRITE
            elif act == WRITE and bits & _NO_FOLLOW:
                act = REMOVE
            verdict = self.judge(act, _absolute(pid, descriptor, text, act))
            if verdict:
                return verdict
        return 0


def _int(word: int) -> int:
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


def _is_traced(pid: int) -> bool:
    """For a child that has yet to stop for the first time."""
    with suppress(FileNotFoundError), open(f"/proc/{pid}/status", encoding="utf-8", errors="replace") as status:
        return f"TracerPid:\t{os.getpid()}\n" in status
    return False


def _text(pid: int, address: int) -> str:
    descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(descriptor, 4096, address).partition(b"\0")[0])
    except OSError:  # a bad pointer, for which the call itself will fail
        return ""
    finally:
        os.close(descriptor)


_real_folder = lru_cache(maxsize=4096)(os.path.realpath)


def _absolute(pid: int, descriptor: int, text: str, act: str) -> str:
    """With links resolved as far as the act follows them. Only reading is judged by remembered answers."""
    if not text.startswith("/"):
        start = os.readlink(f"/proc/{pid}/cwd" if descriptor == _CURRENT_FOLDER else f"/proc/{pid}/fd/{descriptor}")
        text = os.path.join(start if start.startswith("/") else f"/proc/{pid}/fd/{start}", text)
    for own, place in (("/proc/self/", ""), ("/dev/fd/", "fd/"), ("/dev/stdout", "fd/1"), ("/dev/stderr", "fd/2")):
        if text.startswith(own):
            text = f"/proc/{pid}/{place}{text[len(own) :]}"
    if act == WRITE:
        return os.path.realpath(text)
    folder, name = os.path.split(text.rstrip("/") or "/")
    resolve = _real_folder if act in (READ, LOOK, ENTER) else os.path.realpath
    return os.path.normpath(os.path.join(resolve(folder), name))
