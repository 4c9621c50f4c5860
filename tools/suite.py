"""Run stages of the test suite, all of them even after a failure, and end with one line for each.

A stage that this machine cannot run is skipped, with the reason. With CI=true that is a failure.
The stages that keep one core busy run beside those that mostly wait, and their output is printed afterwards.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Callable, Mapping, NamedTuple, Sequence

from . import python38
from .commands import ToolError, controller_environment, run_tool, say
from .layout import CHECKOUT
from .stages import EVERYTHING, MOSTLY_WAIT, NEED_PYTHON38, ON_REQUEST, ONE_CORE, Commands, Skipped


class Outcome(NamedTuple):
    stage: str
    verdict: str  # passed, FAILED or SKIPPED
    seconds: float
    reason: str = ""


def run_stage(
    name: str, stage: Callable[[], Commands], environment: Mapping[str, str], log: IO[str] | None = None
) -> Outcome:
    print(f"\n==== {name} ====", file=log, flush=True)
    started, failures = time.monotonic(), []
    try:
        for command in stage():
            done = subprocess.run(command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log, check=False)
            if status := done.returncode:
                shown = shlex.join(str(word).replace(f"{CHECKOUT}/", "") for word in command)
                failures.append(f"`{shown}` exited with {status}")
    except Skipped as reason:
        return Outcome(name, "SKIPPED", time.monotonic() - started, str(reason))
    except ToolError as error:
        failures.append(str(error))
    return Outcome(name, "FAILED" if failures else "passed", time.monotonic() - started, "; ".join(failures))


def run_stages(stages: Mapping[str, Callable[[], Commands]], environment: Mapping[str, str]) -> list[Outcome]:
    waiting = [name for name in stages if name in MOSTLY_WAIT]
    beside = [name for name in stages if name in ONE_CORE and waiting]
    with tempfile.TemporaryFile("a+", errors="replace") as log, ThreadPoolExecutor(1) as lane:
        futures = [lane.submit(run_stage, name, stages[name], environment, log) for name in beside]
        try:
            outcomes = [run_stage(name, stages[name], environment) for name in waiting]
            outcomes += [future.result() for future in futures]
        finally:  # after Ctrl-C, no further stage starts
            lane.shutdown(cancel_futures=True)
        log.seek(0)
        print(log.read(), end="", flush=True)
    return outcomes + [run_stage(name, stages[name], environment) for name in stages if name not in waiting + beside]


def summarize(outcomes: Sequence[Outcome], ci: bool, seconds: float) -> int:
    """Print the table, and return the exit status."""
    say("\n==== summary ====")
    for outcome in outcomes:
        say(f"{outcome.stage:20} {outcome.verdict:8} {outcome.seconds:5.0f} s  {outcome.reason}".rstrip())
    say(f"{'total':29} {seconds:5.0f} s")
    verdicts = {outcome.verdict for outcome in outcomes}
    if ci and "SKIPPED" in verdicts:
        say("With CI=true, a skipped stage is a failure.")
        return 1
    return int("FAILED" in verdicts)


def main() -> int:
    stages = {**EVERYTHING, **ON_REQUEST}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", nargs="*", help=f"default: {' '.join(EVERYTHING)}")
    chosen = parser.parse_args().stage or list(EVERYTHING)
    if unknown := [name for name in chosen if name not in stages]:
        raise ToolError(f"There is no stage {', '.join(unknown)}. Choose from: {' '.join(stages)}.")

    outcomes, started = [], time.monotonic()
    environment = {**controller_environment(), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    needs_38 = not NEED_PYTHON38.isdisjoint(chosen)
    if oldest := python38.find(install=needs_38):
        environment[python38.VARIABLE] = oldest
    elif needs_38:
        outcomes.append(Outcome("tests on Python 3.8", "SKIPPED", 0, python38.HOW_TO_GET))
    outcomes += run_stages({name: stages[name] for name in chosen}, environment)
    return summarize(outcomes, os.environ.get("CI", "").lower() in ("true", "1"), time.monotonic() - started)


if __name__ == "__main__":
    run_tool(main)
