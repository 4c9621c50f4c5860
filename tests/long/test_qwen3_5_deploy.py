"""deploy.yml serves a seeded Qwen3.5 on two CPU ranks, from the shipped inventory. It answers like transformers 5."""

import subprocess

import pytest

from tools.layout import CHECKOUT, VENDOR_PYTHON

pytestmark = pytest.mark.slow


def test_two_deployed_ranks_match_transformers(tmp_path):
    command = [VENDOR_PYTHON, "-m", "tests.support.qwen3_5_deploy", tmp_path, "2"]
    run = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert float(run.stdout.splitlines()[-1]) < 1e-3
