"""Without privileges: stops a script at each system call that names a file, and has that name another.

This needs Linux 4.8 and no capability. It guards against mistakes, not against malice.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from . import linux
from .shadow import LOOK, MAKE, MOVE, WRITE, Shadow

_TRACE_ME, _POKE, _CONTINUE, _UNTIL_RETURN = 0, 5, 7, 24
_SET_OPTIONS, _GET_REGISTERS, _SET_REGISTERS = 0x4200, 0x4204, 0x4205
_OPTIONS = 0x10009F  # mark returns, follow forks, clones and execs, stop for seccomp, and kill all if we die
_SECCOMP_STOP, _RETURN_STOP, _ALL_CHILDREN, _ARM_SYSTEM_CALL = 7, signal.SIGTRAP | 0x80, 0x40000000, 0x404
_ALLOW, _TRACE, _ERROR = 0x7FFF0000, 0x7FF00000, 0x50000
_CURRENT_FOLDER, _NO_FOLLOW, _FOLLOW = -100, 0x100, 0x400
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RED_ZONE = 128  # bytes below the stack pointer, which a program may be using
_OPEN = "open"  # its flags tell the act


class _Path(NamedTuple):
    """The positions of a call's arguments."""

    act: str
    name: int | None  # None: the descriptor in `folder` is the file
    folder: int | None = None
    flags: int | None = None
    follows: bool = True  # a link at the path's end


class _Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    paths: tuple[_Path, ...] = ()


def _first(act: str, *numbers: tuple[int, int | None], follows: bool = True) -> list[_Call]:
    """Calls whose first argument is the path."""
    return [_Call(*each, (_Path(act, 0, follows=follows),)) for each in numbers]


def _entry(act: str, name: int, folder: int | None = None) -> _Path:
    return _Path(act, name, folder, follows=False)


_RENAME_AT = (_entry(MOVE, 1, 0), _entry(WRITE, 3, 2))
_NAMING = [
    _Call(2, None, (_Path(_OPEN, 0, None, 1),)),
    _Call(257, 56, (_Path(_OPEN, 1, 0, 2),)),  # openat
    *_first(WRITE, (85, None), (90, None), (92, None), (132, None), (235, None)),  # creat, chmod, chown, utime(s)
    *_first(WRITE, (76, 45), (188, 5), (197, 14)),  # truncate, setxattr, removexattr
    *_first(WRITE, (84, None), (87, None), (94, None), follows=False),  # rmdir, unlink, lchown
    *_first(WRITE, (189, 6), (198, 15), follows=False),  # lsetxattr, lremovexattr
    *_first(MAKE, (83, None), (133, None), follows=False),  # mkdir, mknod
    # fchmod, fchown, fsetxattr, fremovexattr
    *(_Call(*numbers, (_Path(WRITE, None, 0),)) for numbers in ((91, 52), (93, 55), (190, 7), (199, 16))),
    _Call(82, None, (_entry(MOVE, 0), _entry(WRITE, 1))),  # rename
    _Call(86, None, (_entry(WRITE, 0), _entry(MAKE, 1))),  # link, through which the original could be written
    _Call(88, None, (_entry(MAKE, 1),)),  # symlink
    _Call(258, 34, (_entry(MAKE, 1, 0),)),  # mkdirat
    _Call(259, 33, (_entry(MAKE, 1, 0),)),  # mknodat
    _Call(260, 54, (_Path(WRITE, 1, 0, 4),)),  # fchownat
    _Call(261, None, (_Path(WRITE, 1, 0),)),  # futimesat
    _Call(263, 35, (_entry(WRITE, 1, 0),)),  # unlinkat
    _Call(264, 38, _RENAME_AT),
    _Call(316, 276, _RENAME_AT),
    _Call(265, 37, (_Path(WRITE, 1, 0, 4, follows=False), _entry(MAKE, 3, 2))),  # linkat
    _Call(266, 36, (_entry(MAKE, 2, 1),)),  # symlinkat
    _Call(268, 53, (_Path(WRITE, 1, 0),)),  # fchmodat
    _Call(280, 88, (_Path(WRITE, 1, 0, 3),)),  # utimensat
    *_first(LOOK, (4, None), (21, None), (59, 221), (80, 49)),  # stat, access, execve, chdir
    *_first(LOOK, (137, 43), (191, 8), (194, 11)),  # statfs, getxattr, listxattr
    *_first(LOOK, (6, None), (89, None), (192, 9), (195, 12), follows=False),  # lstat, readlink, lget-, llistxattr
    _Call(262, 79, (_Path(LOOK, 1, 0, 3),)),  # newfstatat
    _Call(267, 78, (_entry(LOOK, 1, 0),)),  # readlinkat
    _Call(269, 48, (_Path(LOOK, 1, 0),)),  # faccessat
    _Call(322, 281, (_Path(LOOK, 1, 0, 4),)),  # execveat
    _Call(332, 291, (_Path(LOOK, 1, 0, 2),)),  # statx
    _Call(439, 439, (_Path(LOOK, 1, 0, 3),)),  # faccessat2
]
_KILL, _GETCWD, _SOCKET, _CONNECT = _Call(62, 129), _Call(79, 17), _Call(41, 198), _Call(42, 203)
# io_uring_setup, openat2, fchmodat2 and the *xattrat calls. Programs fall back to those above.
_NEWER_WAYS = (425, 437, 452, 463, 464, 465, 466)


class _Machine(NamedTuple):
    """Positions among the registers."""

    number: int
    result: int
    stack: int
    arguments: tuple[int, ...]


_MACHINES = {
    "x86_64": _Machine(15, 10, 19, (14, 13, 12, 7, 9, 8)),
    "aarch64": _Machine(8, 0, 31, (0, 1, 2, 3, 4, 5)),
}


class Unavailable(Exception):
    """The kernel, or the container, forbids tracing."""


class Tracer:
    """Use it only in a process of its own, since it waits for any child."""

    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow
        self.name = os.uname().machine
        if self.name not in _MACHINES:
            raise Unavailable(f"this is {self.name}")
        self.machine = _MACHINES[self.name]
        calls = (*_NAMING, _KILL, _GETCWD)
        self.calls = {self._number(call): call for call in calls if self._number(call) >= 0}
        self._alive: set[int] = set()
        self._in_call: dict[int, tuple[_Call, list[int]]] = {}  # by process, with the arguments that it gave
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
                if not is_over:
                    with suppress(ProcessLookupError):  # it was killed meanwhile
                        self._resume(pid, status)
            else:
                self._alive.discard(pid)
                if pid == first:
                    ending, is_over = status, True
            for each in self._alive & {pid} if was_over else self._alive if is_over else ():
                with suppress(ProcessLookupError):
                    os.kill(each, signal.SIGKILL)

    def _resume(self, pid: int, status: int) -> None:
        event, number = status >> 16, os.WSTOPSIG(status)
        under_way = self._in_call.pop(pid, None)  # an execve that works does not return
        if event == _SECCOMP_STOP:
            self._transfer(_GET_REGISTERS, pid, 1, self._registers)
            try:
                self._begin(pid)
            except OSError as error:
                self._refuse(pid, error.errno or errno.EIO)
        elif number == _RETURN_STOP and under_way:
            self._transfer(_GET_REGISTERS, pid, 1, self._registers)
            self._end(pid, *under_way)
        passed = 0 if event or number in (signal.SIGSTOP, _RETURN_STOP) else number
        linux.call("ptrace", _UNTIL_RETURN if pid in self._in_call else _CONTINUE, pid, 0, passed)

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

    def _begin(self, pid: int) -> None:
        """Raises the error with which the call is to fail."""
        call = self.calls[self._registers[self.machine.number]]
        arguments = [self._registers[position] for position in self.machine.arguments]
        if call is _KILL:  # `pkill vllm` must not reach the server
            other = _int(arguments[0])
            if not (other == 0 or abs(other) in self._alive or _is_traced(other)):
                raise OSError(errno.ESRCH, "not the script's")
        places = [(path.name, self._place(pid, path, arguments)) for path in call.paths]
        others = {name: os.fsencode(place) for name, place in places if place and name is not None}
        address = self._registers[self.machine.stack] - _RED_ZONE
        for name, text in others.items():
            address = (address - len(text) - 8) // 8 * 8
            _put(pid, address, text)
            self._registers[self.machine.arguments[name]] = address
        if others or call is _GETCWD:
            self._transfer(_SET_REGISTERS, pid, 1, self._registers)
            self._in_call[pid] = call, arguments

    def _end(self, pid: int, call: _Call, arguments: list[int]) -> None:
        """A program relies on finding its arguments in the registers again."""
        result = self._registers[self.machine.result]
        if call is _GETCWD and result > 0:
            folder = os.fsencode(self.shadow.named(_text(pid, arguments[0])))
            if len(folder) + 8 < result:
                _put(pid, arguments[0], folder)
                result = len(folder) + 1
        for position, argument in zip(self.machine.arguments, arguments):
            self._registers[position] = argument
        self._registers[self.machine.result] = result
        self._transfer(_SET_REGISTERS, pid, 1, self._registers)

    def _place(self, pid: int, path: _Path, arguments: list[int]) -> str | None:
        """The path to give the kernel, or None if the script's own will do."""
        act, name, folder, flags, follows = path
        bits = 0 if flags is None else arguments[flags]
        if act == _OPEN:
            is_new = bits & os.O_CREAT and bits & os.O_EXCL
            act = MAKE if is_new else WRITE if bits & _WRITING else LOOK
            follows = not (is_new or bits & os.O_NOFOLLOW)
        else:
            follows = not bits & _NO_FOLLOW if follows else bool(bits & _FOLLOW)
        text = _text(pid, arguments[name]) if name is not None and arguments[name] else ""
        descriptor = _CURRENT_FOLDER if folder is None else _int(arguments[folder])
        if not text and (act == LOOK or descriptor == _CURRENT_FOLDER):
            return None
        if not text.startswith("/"):
            start = os.readlink(f"/proc/{pid}/" + ("cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"))
            if not text:  # an open file cannot be swapped for a copy
                if self.shadow.named(start) == start and start.startswith("/") and os.path.lexists(start):
                    raise OSError(errno.EROFS, "the node's")
                return None
            text = os.path.join(start, text)
        ending = "/" * text.endswith(("/", "/."))
        place = self.shadow.place(act, text, follows or bool(ending and act == LOOK), pid)
        # A program that is started through a link must keep that name.
        is_same = place == text or (act == LOOK and follows and place == os.path.realpath(text))
        return None if is_same else place + ending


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


def _put(pid: int, address: int, text: bytes) -> None:
    """Writes up to 8 NULs after it."""
    for index, (word,) in enumerate(struct.iter_unpack("q", text + bytes(8 - len(text) % 8))):
        linux.call("ptrace", _POKE, pid, address + 8 * index, word)
