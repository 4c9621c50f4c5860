import os
import sys

import pytest

from tools import python38, stages, suite
from tools.commands import ToolError


@pytest.fixture
def runner(tmp_path):
    return suite.Runner({**os.environ, "PYTEST_ADDOPTS": ""}, tmp_path / "logs")


def exits(status):
    return [sys.executable, "-c", f"raise SystemExit({status})"]


def test_a_failed_command_fails_its_stage_and_the_next_still_runs(runner, tmp_path):
    def stage():
        yield exits(3)
        yield ["touch", tmp_path / "ran"]

    outcome = runner.stage("example", stage)
    assert (outcome.verdict, "exited with 3" in outcome.reason) == ("FAILED", True)
    assert (tmp_path / "ran").exists()
    assert suite.summarize([outcome], ci=False) == 1


def test_the_labs_stages_take_turns_in_one_lab_beside_the_others(runner, tmp_path, capfd, monkeypatch):
    os.mkfifo(tmp_path / "pipe")  # neither end opens without the other
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(suite.control, "down", lambda: print("the lab is removed"))

    def shell(line):
        return lambda: iter([["timeout", "60", "sh", "-c", line, tmp_path / "pipe"]])

    chosen = {
        "molecule-default": shell('cat "$0" && echo waited'),
        "molecule-systemd": shell("echo second"),
        "mypy": shell('echo busy >&2; : > "$0"; exit 3'),
        "sanity": shell("echo priority $(nice)"),
    }
    outcomes = runner.run(chosen, lanes=2)
    assert [each.verdict for each in outcomes] == ["passed", "passed", "FAILED", "passed"]
    assert outcomes[0].ended <= outcomes[1].began
    printed = capfd.readouterr().out
    assert "mypy: FAILED ====\nbusy\n" in printed and "priority 19" in printed
    assert printed.index("waited") < printed.index("second") < printed.index("the lab is removed")


def test_the_summary_names_the_slowest_tests_first(runner, tmp_path, capfd):
    (tmp_path / "test_it.py").write_text("import time\ndef test_quick(): pass\ndef test_sleepy(): time.sleep(0.2)\n")
    outcome = runner.stage(
        "example",
        lambda: iter([[sys.executable, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", tmp_path]]),
    )
    assert suite.summarize([outcome], ci=True) == 0
    table = capfd.readouterr().out.partition("slowest tests")[2]
    assert table.index("test_sleepy") < table.index("test_quick")


def test_a_failed_install_is_a_failure_and_not_a_skip(runner):
    def stage():
        raise ToolError("pip failed")

    assert runner.stage("example", stage).verdict == "FAILED"


@pytest.mark.parametrize(("ci", "status"), [(False, 0), (True, 1)])
def test_without_root_the_lab_is_skipped_with_the_reason(runner, monkeypatch, capsys, ci, status):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    outcome = runner.stage("molecule-default", stages.EVERYTHING["molecule-default"])
    assert suite.summarize([outcome], ci) == status
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("molecule-default"))
    assert "SKIPPED" in line
    assert "needs root" in line


def test_the_long_runs_are_no_part_of_make_test():
    assert "long" in stages.ON_REQUEST.keys() - stages.EVERYTHING.keys()


def test_another_version_is_not_taken_for_python38(monkeypatch):
    monkeypatch.setenv(python38.VARIABLE, sys.executable)
    with pytest.raises(ToolError, match=r"not a working Python 3\.8"):
        python38.find(install=False)
