"""One run of a user's script: what it is given, how it is started, and what it leaves."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterator, Mapping, NoReturn

from ..._base import children, paths
from ..._probe import machine
from ..spec import ScriptStep
from ..tree import Staged, Tree

PRIVATE = "/" + paths.RESERVED_PREFIX  # the same in every run, since compilers write paths into binaries
MAX_OUTPUT = 64 << 20
LARGE = 16 << 20  # Such a file is a weight or a library. It is neither copied for a script, nor hashed.
_DEADLINES = {"script": 600, "shell": 7200}
# Only these reach a shell script from the service, so that tuning the server does not run it again.
_INHERITED = ("PATH", "LANG", "PYTHONPATH", "PYTHONNOUSERSITE", "LD_LIBRARY_PATH", "CUDA_HOME", "COREX_HOME")
_PIP = {
    "PIP_RETRIES": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "PIP_NO_WARN_SCRIPT_LOCATION": "0",  # pip stores this under the positive name
}


@dataclass
class Outcome:
    finished: children.Finished
    written: dict[str, Staged | None] = field(default_factory=dict)  # by target path, also if the content is the same
    elsewhere: list[str] = field(default_factory=list)  # what it wrote that is no target
    further: set[str] = field(default_factory=set)  # packages that it must be shown, in another run
    carried: dict[str, Staged] = field(default_factory=dict)  # its own folder, if what it wrote names that


@dataclass
class Job:
    step: ScriptStep
    tree: Tree
    tops: set[str]  # what it sees as the tree has it
    work: str
    keep: Callable[[str, str], None]  # takes a file that it wrote, and its hash

    @property
    def python(self) -> str:
        return self.tree.survey.installs.python

    @property
    def deadline(self) -> int:
        return _DEADLINES[self.step["kind"]]

    @property
    def at(self) -> str:
        return os.path.realpath(self.step["at"]) if self.step["at"] else ""

    @property
    def source(self) -> str:
        """Where it finds its own files."""
        return self.at or PRIVATE + "/source"

    @property
    def model(self) -> str:
        return self.tree.base(paths.MODEL).path if paths.MODEL in self.tops else ""

    def lay_out(self, private: str, source: str) -> None:
        """Write the script's files to `source`, and its home and first programs to `private`."""
        executables = self.step["executables"]
        for name, sha in self.step["files"].items():
            file = os.path.join(source, paths.relative(name))
            os.makedirs(os.path.dirname(file), exist_ok=True)
            with open(file, "wb") as stream:
                self.tree.blobs.copy_into(sha, stream)
            os.chmod(file, 0o755 if name in executables else 0o644)
        for name, leads in self.step["links"].items():
            link = os.path.join(source, paths.relative(name))
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(leads, link)
        for name in ("bin", "home"):
            os.makedirs(os.path.join(private, name))
        for name, words in (("python", ""), ("python3", ""), ("pip", "-m pip "), ("pip3", "-m pip ")):
            with open(os.path.join(private, "bin", name), "w", encoding="utf-8") as program:
                program.write(f'#!/bin/sh\nexec {shlex.quote(self.python)} {words}"$@"\n')
            os.chmod(program.name, 0o755)

    def environment(self) -> dict[str, str]:
        env = dict(self.tree.survey.installs.env)
        if self.step["kind"] == "shell":
            env = {name: env[name] for name in (*_INHERITED, "CUDA_VISIBLE_DEVICES") if name in env}
        home, memory = os.path.join(PRIVATE, "home"), machine.available_mib()
        path = [os.path.join(PRIVATE, "bin"), os.path.dirname(self.python), env.get("PATH", children.SYSTEM_PATH)]
        # There is no network, so the script's own wheels stand for whichever index it names.
        wheels = sorted({os.path.dirname(name) for name in self.step["files"] if name.endswith(".whl")})
        links = " ".join(Path(self.source, folder).as_uri() for folder in wheels)
        return {
            **env,
            **_PIP,
            **({"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": links} if wheels else {}),
            **({"MODEL_DIR": self.model} if self.model else {}),
            "PATH": os.pathsep.join(filter(None, path)),
            "PYTHON": self.python,
            "PYTHONDONTWRITEBYTECODE": "1",
            "MAX_JOBS": str(machine.jobs(len(os.sched_getaffinity(0)), memory, machine.MIB_PER_HEAVY_JOB, None)),
            "HOME": home,
            "TMPDIR": home,
            **self.step.get("env", {}),
        }

    def command(self) -> tuple[list[str], str]:
        """Its words, and the folder that it starts in."""
        main = os.path.join(self.source, self.step["main"])
        interpreter = self.step["interpreter"] or [self.python]
        return [*interpreter, main, *self.step.get("args", [])], os.path.dirname(main)


def ended(code: int, output: bytes) -> children.Finished:
    if len(output) >= MAX_OUTPUT:
        code, output = code or 1, output + b"\n[It may print %d MiB at most.]" % (MAX_OUTPUT >> 20)
    if 128 < code <= 128 + signal.SIGSYS:  # as a shell reports a signal
        code = 128 - code
    return children.Finished(code, output.decode(errors="replace"))


class Process:
    """The script's first process. Use it only in a process of its own, since it takes SIGALRM."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.pid = 0
        self.is_late = False
        self._log = os.path.join(job.work, "output")
        # A pipe, since `>/dev/stderr` would empty a file.
        reader, self._output = os.pipe()
        with open(self._log, "wb") as log:
            head = shutil.which("head", path=children.SYSTEM_PATH) or "head"
            self._reader = subprocess.Popen([head, "-c", str(MAX_OUTPUT)], stdin=reader, stdout=log)
        os.close(reader)

    @contextmanager
    def running(self, argv: list[str], env: Mapping[str, str], enter: Callable[[], None]) -> Iterator[int]:
        """Yields its pid, to be waited for. `enter` confines the new process."""
        self.pid = os.fork()
        if self.pid == 0:
            self._become(argv, env, enter)
        os.close(self._output)
        signal.signal(signal.SIGALRM, lambda *__: self._end_late())
        signal.alarm(self.job.deadline)
        try:
            yield self.pid
        finally:
            signal.alarm(0)

    def finished(self, status: int) -> children.Finished:
        """Once all of its processes have ended. `status` is that of waitpid."""
        self._reader.wait()
        with open(self._log, "rb") as log:
            output = log.read()
        code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        finished = ended(code, output)
        return finished._replace(status=None) if self.is_late else finished

    def _end_late(self) -> None:
        self.is_late = True
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def _become(self, argv: list[str], env: Mapping[str, str], enter: Callable[[], None]) -> NoReturn:
        try:
            os.setsid()
            os.umask(0o022)
            for descriptor in (1, 2):
                os.dup2(self._output, descriptor)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            # If memory runs out, the kernel takes the script and not the server. An account may be denied this.
            with suppress(PermissionError), open("/proc/self/oom_score_adj", "w", encoding="ascii") as score:
                score.write("1000")
            enter()
            os.execvpe(argv[0], argv, env)
        except OSError as error:
            os.write(2, f"Cannot run {argv[0]}: {error}\n".encode())
        finally:
            os._exit(126)
