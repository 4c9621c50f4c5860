"""Run stages of the test suite, all of them even after a failure, and end with one line for each.

A stage that this machine cannot run is skipped, with the reason. With CI=true that is a failure.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import time
from typing import Callable, Mapping, NamedTuple, Sequence

from . import python38
from .commands import ToolError, controller_environment, run_tool, say
from .layout import CHECKOUT
from .stages import EVERYTHING, NEED_PYTHON38, ON_REQUEST, Commands, Skipped


class Outcome(NamedTuple):
    stage: str
    verdict: str  # passed, FAILED or SKIPPED
    seconds: float
    reason: str = ""


def run_stage(name: str, stage: Callable[[], Commands], environment: Mapping[str, str]) -> Outcome:
    say(f"\n==== {name} ====")
    started, failures = time.monotonic(), []
    try:
        for command in stage():
            if status := subprocess.run(command, cwd=CHECKOUT, env=environment, check=False).returncode:
                shown = shlex.join(str(word).replace(f"{CHECKOUT}/", "") for word in command)
                failures.append(f"`{shown}` exited with {status}")
    except Skipped as reason:
        return Outcome(name, "SKIPPED", time.monotonic() - started, str(reason))
    except ToolError as error:
        failures.append(str(error))
    return Outcome(name, "FAILED" if failures else "passed", time.monotonic() - started, "; ".join(failures))


def summarize(outcomes: Sequence[Outcome], ci: bool) -> int:
    """Print the table, and return the exit status."""
    say("\n==== summary ====")
    for outcome in outcomes:
        say(f"{outcome.stage:20} {outcome.verdict:8} {outcome.seconds:5.0f} s  {outcome.reason}".rstrip())
    say(f"{'total':29} {sum(outcome.seconds for outcome in outcomes):5.0f} s")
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

    outcomes = []
    environment = {**controller_environment(), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    needs_38 = not NEED_PYTHON38.isdisjoint(chosen)
    if oldest := python38.find(install=needs_38):
        environment[python38.VARIABLE] = oldest
    elif needs_38:
        outcomes.append(Outcome("tests on Python 3.8", "SKIPPED", 0, python38.HOW_TO_GET))
    outcomes += [run_stage(name, stages[name], environment) for name in chosen]
    return summarize(outcomes, ci=os.environ.get("CI", "").lower() in ("true", "1"))


if __name__ == "__main__":
    run_tool(main)
