"""Run stages of the test suite, all of them even after a failure, and end with their times and the slowest tests.

A stage that this machine cannot run is skipped, with the reason. With CI=true that is a failure.
Stages run side by side, one for each core. Each one's output is printed when it ends.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Callable, Mapping, NamedTuple, Sequence
from xml.etree import ElementTree

from . import install, python38
from .commands import ToolError, controller_environment, output, run_tool, say
from .lab import control
from .layout import CHECKOUT, CONTROLLER, LOCAL, LOGS
from .stages import EVERYTHING, FILLERS, NEED_PYTHON38, ON_REQUEST, Commands, Skipped

Stages = Mapping[str, Callable[[], Commands]]
MOST_LANES = 3
SLOWEST = 20
COVERAGE = LOCAL / "coverage"
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",  # beside other work, torch's threads mostly spin while they wait for each other
    "PYTHONDONTWRITEBYTECODE": "",  # some images set it, and then each process compiles the tests and tools again
}


class Outcome(NamedTuple):
    stage: str
    verdict: str  # passed, FAILED or SKIPPED
    began: float
    ended: float
    reason: str = ""
    tests: Sequence[tuple[float, str]] = ()  # seconds and name


def _timed_tests(report: Path) -> list[tuple[float, str]]:
    """From pytest's report, which a linter has none of, and a killed pytest half of."""
    with suppress(FileNotFoundError, ElementTree.ParseError):
        cases = ElementTree.parse(report).iter("testcase")
        return [(float(case.get("time", 0)), f"{case.get('classname')}::{case.get('name')}") for case in cases]
    return []


class Runner:
    def __init__(self, environment: Mapping[str, str], logs: Path = LOGS) -> None:
        self.environment, self.logs, self.start = environment, logs, time.monotonic()
        self.interrupted = threading.Event()
        logs.mkdir(parents=True, exist_ok=True)

    def clock(self) -> float:
        return time.monotonic() - self.start

    def stage(
        self, name: str, stage: Callable[[], Commands], log: IO[str] | None = None, prefix: Sequence[str] = ()
    ) -> Outcome:
        began, failures, report = self.clock(), [], self.logs / f"stage-{name}.xml"
        report.unlink(missing_ok=True)
        options = f"{self.environment.get('PYTEST_ADDOPTS', '')} --junitxml={shlex.quote(str(report))}"
        env = {**self.environment, "PYTEST_ADDOPTS": options}
        try:
            for command in stage():
                if self.interrupted.is_set():
                    raise Skipped("interrupted")
                if status := subprocess.call([*prefix, *command], cwd=CHECKOUT, env=env, stdout=log, stderr=log):
                    shown = shlex.join(str(word).replace(f"{CHECKOUT}/", "") for word in command)
                    failures.append(f"`{shown}` exited with {status}")
        except Skipped as reason:
            return Outcome(name, "SKIPPED", began, self.clock(), str(reason))
        except ToolError as error:
            failures.append(str(error))
        verdict = "FAILED" if failures else "passed"
        return Outcome(name, verdict, began, self.clock(), "; ".join(failures), _timed_tests(report))

    def _logged(self, name: str, stage: Callable[[], Commands]) -> Outcome:
        path = self.logs / f"stage-{name}.log"
        say(f"---- {name} starts, and writes to {os.path.relpath(path, CHECKOUT)}")
        with path.open("w") as log:
            outcome = self.stage(name, stage, log, ("nice", "-n", "19") if name in FILLERS else ())
        say(f"\n==== {name}: {outcome.verdict} ====\n{path.read_text(errors='replace')}")
        return outcome

    def _shown(self, name: str, stage: Callable[[], Commands]) -> Outcome:
        say(f"\n==== {name} ====")
        return self.stage(name, stage)

    def _in_turn(self, stages: Stages, run: Callable[[str, Callable[[], Commands]], Outcome]) -> list[Outcome]:
        outcomes = []
        try:
            for name, stage in stages.items():
                if not self.interrupted.is_set():
                    outcomes.append(run(name, stage))
        finally:
            if any(map(_uses_lab, stages)) and os.geteuid() == 0:
                control.down()
        return outcomes

    def run(self, stages: Stages, lanes: int) -> list[Outcome]:
        """The lab's stages take one lane between them. Fillers have a further one, which gets what the others leave."""
        if lanes == 1 or len(stages) == 1:
            return self._in_turn(stages, self._shown)
        in_lab = {name: stage for name, stage in stages.items() if _uses_lab(name)}
        with ThreadPoolExecutor(lanes) as main, ThreadPoolExecutor(1) as filler:
            futures = [main.submit(self._in_turn, in_lab, self._logged)]
            for name in (name for name in stages if name not in in_lab):
                lane = filler if name in FILLERS else main
                futures.append(lane.submit(self._in_turn, {name: stages[name]}, self._logged))
            try:
                return [outcome for future in futures for outcome in future.result()]
            finally:  # after Ctrl-C, no further command starts
                self.interrupted.set()


def _uses_lab(stage: str) -> bool:
    return stage.startswith("molecule-")


def _minutes(seconds: float) -> str:
    return "{:3}:{:02}".format(*divmod(round(seconds), 60))


def summarize(outcomes: Sequence[Outcome], ci: bool) -> int:
    """Print the tables, and return the exit status."""
    tests = sorted((test for outcome in outcomes for test in outcome.tests), reverse=True)
    if tests:
        say("\n==== slowest tests ====")
    for seconds, name in tests[:SLOWEST]:
        say(f"{seconds:5.0f} s  {name[:150]}")
    say(f"\n==== summary ====\n{'':30} {'start':>6} {'took':>6}")
    for each in outcomes:
        times = f"{_minutes(each.began)} {_minutes(each.ended - each.began)}"
        say(f"{each.stage:22} {each.verdict:7} {times}  {each.reason}".rstrip())
    say(f"{'total':37} {_minutes(max(outcome.ended for outcome in outcomes))}")
    verdicts = {outcome.verdict for outcome in outcomes}
    if ci and "SKIPPED" in verdicts:
        say("With CI=true, a skipped stage is a failure.")
        return 1
    return int("FAILED" in verdicts)


def _ticks() -> tuple[int, int]:
    """How long the machine's cores have worked, and how long they have been idle."""
    user, nice, system, idle, waiting = map(int, Path("/proc/stat").read_text().split()[1:6])
    return user + nice + system, idle + waiting


def _begin_coverage() -> dict[str, str]:
    """The variables with which a process measures itself."""
    install.coverage()
    shutil.rmtree(COVERAGE, ignore_errors=True)
    COVERAGE.mkdir()
    os.environ.update(FLEETOPS_CHECKOUT=str(CHECKOUT), COVERAGE_RCFILE=str(CHECKOUT / "tools" / "coverage.ini"))
    return {"FLEETOPS_COVERAGE_START": str(CHECKOUT / "tools" / "coverage_start.py")}


def _report_coverage() -> None:
    coverage = CONTROLLER / "bin" / "coverage"
    output(coverage, "run", f"--source={CHECKOUT / 'plugins'}", os.devnull)  # so that files which nothing imports count
    output(coverage, "combine")
    report = output(coverage, "report")
    (COVERAGE / "report.txt").write_text(report)
    say(f"\n==== coverage, also in {os.path.relpath(COVERAGE, CHECKOUT)}/report.txt ====\n{report}")


def main() -> int:
    stages = {**EVERYTHING, **ON_REQUEST}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", nargs="*", help=f"default: {' '.join(EVERYTHING)}")
    parser.add_argument("--serial", action="store_true", help="one stage at a time, with its output as it comes")
    parser.add_argument("--coverage", action="store_true", help="list the lines of plugins/ that no test has reached")
    arguments = parser.parse_args()
    chosen = arguments.stage or list(EVERYTHING)
    if unknown := [name for name in chosen if name not in stages]:
        raise ToolError(f"There is no stage {', '.join(unknown)}. Choose from: {' '.join(stages)}.")

    measuring = _begin_coverage() if arguments.coverage else {}
    environment = {**controller_environment(), **SETTINGS, **measuring}
    outcomes, runner, before = [], Runner(environment), _ticks()
    needs_38 = not NEED_PYTHON38.isdisjoint(chosen)
    if oldest := python38.find(install=needs_38):
        environment[python38.VARIABLE] = oldest
    elif needs_38:
        outcomes.append(Outcome("tests on Python 3.8", "SKIPPED", 0, 0, python38.HOW_TO_GET))
    lanes = 1 if arguments.serial else min(len(os.sched_getaffinity(0)), MOST_LANES)
    outcomes += runner.run({name: stages[name] for name in chosen}, lanes)
    if arguments.coverage:
        _report_coverage()
    status = summarize(outcomes, os.environ.get("CI", "").lower() in ("true", "1"))
    busy, idle = (now - then for now, then in zip(_ticks(), before))
    say(f"The machine's cores were {busy / max(busy + idle, 1):.0%} busy.")
    return status


if __name__ == "__main__":
    run_tool(main)
