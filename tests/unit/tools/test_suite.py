import os
import sys

import pytest

from tools import python38, stages, suite
from tools.commands import ToolError


def exits(status):
    return [sys.executable, "-c", f"raise SystemExit({status})"]


def test_a_failed_command_fails_its_stage_and_the_next_still_runs(tmp_path):
    def stage():
        yield exits(3)
        yield ["touch", tmp_path / "ran"]

    outcome = suite.run_stage("example", stage, os.environ)
    assert (outcome.verdict, "exited with 3" in outcome.reason) == ("FAILED", True)
    assert (tmp_path / "ran").exists()
    assert suite.summarize([outcome], ci=False, seconds=1) == 1


def test_a_busy_stage_runs_beside_a_waiting_one_and_its_failure_and_output_are_kept(tmp_path, capfd):
    os.mkfifo(tmp_path / "pipe")  # neither end opens without the other

    def shell(line):
        return lambda: iter([["timeout", "60", "sh", "-c", line, tmp_path / "pipe"]])

    chosen = {
        "unit": shell("echo last"),
        "mypy": shell('echo busy >&2; : > "$0"; exit 3'),
        "molecule-systemd": shell('cat "$0" && echo waited'),
    }
    outcomes = suite.run_stages(chosen, os.environ)
    assert [outcome[:2] for outcome in outcomes] == [
        ("molecule-systemd", "passed"),
        ("mypy", "FAILED"),
        ("unit", "passed"),
    ]
    printed = capfd.readouterr().out.replace("====", "").split()
    assert printed == ["molecule-systemd", "waited", "mypy", "busy", "unit", "last"]


def test_a_failed_install_is_a_failure_and_not_a_skip():
    def stage():
        raise ToolError("pip failed")

    assert suite.run_stage("example", stage, os.environ).verdict == "FAILED"


@pytest.mark.parametrize(("ci", "status"), [(False, 0), (True, 1)])
def test_without_root_the_lab_is_skipped_with_the_reason(monkeypatch, capsys, ci, status):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    outcome = suite.run_stage("molecule-default", stages.EVERYTHING["molecule-default"], os.environ)
    assert suite.summarize([outcome], ci, 1) == status
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("molecule-default"))
    assert "SKIPPED" in line
    assert "needs root" in line


def test_the_long_runs_are_no_part_of_make_test():
    assert "long" in stages.ON_REQUEST.keys() - stages.EVERYTHING.keys()


def test_another_version_is_not_taken_for_python38(monkeypatch):
    monkeypatch.setenv(python38.VARIABLE, sys.executable)
    with pytest.raises(ToolError, match=r"not a working Python 3\.8"):
        python38.find(install=False)
