"""Running a planned build in a private copy of its inputs."""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Callable

from ..._base import children, digests, paths
from ..._base.errors import FleetError
from ..._probe import machine
from ..._runtime.runtime import Runtime
from ..._supervisor.containers import Mount
from .cache import Cache
from .spec import BuiltFile, Planned, Result

DEADLINE = 2 * 3600.0
# Only these reach a build from the service. Its secrets have no business there, and flags would escape the cache key.
_INHERITED = ("PATH", "LANG", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_HOME", "COREX_HOME", "CUDA_VISIBLE_DEVICES")
_OUT_OF_MEMORY = re.compile(r"\bKilled\b|signal 9\b|memory exhausted|[Cc]annot allocate memory|out of memory alloc")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_DIAGNOSIS = re.compile(r"\berror\b[^\n]{0,20}:|undefined reference to|\bcannot find -l")


def _ran_out_of_memory(finished: children.Finished) -> bool:
    return finished.status in (-signal.SIGKILL, 128 + signal.SIGKILL) or bool(_OUT_OF_MEMORY.search(finished.output))


class _Job:
    def __init__(self, planned: Planned, workspace: str, runtime: Runtime) -> None:
        self.planned, self.runtime = planned, runtime.sharing(Mount(workspace, workspace, is_writable=True))
        python, env = runtime.python, runtime.env
        self.kernel = planned["kernel"]
        self.folder = os.path.join(workspace, "src")
        self.memory_mib = machine.available_mib()
        heavy = self.kernel["command"] or "torch" in self.kernel["uses"]
        per_job = machine.MIB_PER_HEAVY_JOB if heavy else machine.MIB_PER_LIGHT_JOB
        self.jobs = machine.jobs(len(os.sched_getaffinity(0)), self.memory_mib, per_job, planned["jobs"])
        path = env.get("PATH", children.SYSTEM_PATH).split(os.pathsep)
        if os.path.dirname(python) not in path:  # where pip puts ninja
            path.insert(0, os.path.dirname(python))
        self.env = {
            **{name: env[name] for name in _INHERITED if name in env},
            "PATH": os.pathsep.join(path),
            "PYTHON": python,
            "PYTHONDONTWRITEBYTECODE": "1",
            "MAX_JOBS": str(self.jobs),
            # torch's own build folder keeps a lock file that outlives a killed build, so each build gets a new one.
            "TORCH_EXTENSIONS_DIR": os.path.join(workspace, "torch_extensions"),
            "HOME": workspace,
            "TMPDIR": workspace,
            **planned["env"],
        }

    def copy_inputs(self, source: Callable[[str], str]) -> None:
        os.mkdir(self.folder)
        for name, sha in self.kernel["files"].items():
            path = os.path.join(self.folder, paths.relative(name))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copyfile(source(sha), path)
            os.chmod(path, 0o755 if name in self.kernel["executables"] else 0o644)

    def _explain(self, argv: list[str], finished: children.Finished) -> str:
        """A report shows only the first line, so that has the compiler's first error, or else its last words."""
        printed = [line.strip()[:500] for line in _COLOURS.sub("", finished.output).splitlines() if line.strip()]
        ending = finished.explain()
        was_killed = finished.status is None or finished.status < 0
        gist = next(filter(_DIAGNOSIS.search, printed), printed[-1] if printed and not was_killed else None)
        lines = [f"It said: {gist}" if gist else f"It {ending.splitlines()[0].rstrip(':.')}."]
        lines.append(f"`{shlex.join(argv)}` {ending}")
        if _ran_out_of_memory(finished):
            lines.append(
                f"It most likely ran out of memory: {self.memory_mib} MiB were available for {self.jobs} job(s). "
                "Free some memory, or lower vllm_build_jobs."
            )
        elif "ninja" in finished.output.lower() and not self.runtime.has_program("ninja", self.env):
            lines.append(f"There is no ninja in {self.env['PATH']}. Install ninja-build, or ninja with pip.")
        return "\n".join(lines)

    def run(self) -> str:
        """Run every stage. Returns what to say about the last command, should its outputs be missing."""
        failures: list[str] = []
        reports: list[str] = []

        def one(argv: list[str]) -> None:
            if failures:
                return
            finished = self.runtime.run(argv, DEADLINE, self.env, self.folder)
            report = self._explain(argv, finished)
            reports.append(report)
            ended_by_itself = 0 < (finished.status or 0) < 128 and not _ran_out_of_memory(finished)
            if not (finished.ok or (self.planned["any_status"] and ended_by_itself)):
                failures.append(report)

        with ThreadPoolExecutor(self.jobs) as pool:
            for stage in self.planned["stages"]:
                list(pool.map(one, stage))
        if failures:
            raise FleetError(failures[0])
        return reports[-1]

    def gather(self, entry: str, report: str) -> list[BuiltFile]:
        """Copy the outputs to `entry`, each under its hash."""
        files = []
        for index, output in enumerate(self.kernel["outputs"]):
            made = sorted(filter(os.path.isfile, glob.glob(os.path.join(glob.escape(self.folder), output["src"]))))
            if not made:
                raise FleetError(f"It left no {output['src']}. {report}")
            if len(made) > 1 and not all(dest.endswith("/") for dest in output["dests"]):
                names = ", ".join(map(os.path.basename, made))
                raise FleetError(f"{output['src']} matches {names}. Narrow it, or end each dest with a slash.")
            for path in made:
                sha = digests.of_file(path)
                shutil.copyfile(path, os.path.join(entry, sha))
                for place, dest in enumerate(output["dests"]):
                    target = paths.target(dest + os.path.basename(path) if dest.endswith("/") else dest)
                    files.append(BuiltFile(path=target, sha=sha, mode=0o755, loads_as=None if place else index))
        return files


def build(planned: Planned, cache: Cache, source: Callable[[str], str], runtime: Runtime) -> Result:
    """The kernel from the cache, after building it or waiting for whoever does. `source` finds an input by its hash.

    A required kernel that fails raises and stores nothing. An optional one's failure is its result, so that a deploy
    with nothing new compiles nothing.
    """
    key = planned["key"]
    with cache.locked(key), cache.workspace(key) as workspace:
        result = cache.result(key)
        if result:
            return result
        entry = os.path.join(workspace, "entry")
        os.mkdir(entry)
        job = _Job(planned, workspace, runtime)
        job.copy_inputs(source)
        try:
            if planned["obstacle"]:
                raise FleetError(planned["obstacle"])
            result = Result(files=job.gather(entry, job.run()), error=None)
        except FleetError as error:
            message = f"Kernel {planned['name']} was not built with the {planned['toolchain']} toolchain. {error}"
            if not planned["optional"]:
                raise FleetError(message) from error
            result = Result(files=[], error=message)
        cache.publish(key, entry, result)
        return result
