import hashlib
import os
import re
import subprocess
import sys

import pytest

from tools import install
from tools.layout import CHECKOUT, LOCKS


def test_absent_and_damaged_model_files_are_found(tmp_path):
    digest = hashlib.sha256(b"weights").hexdigest()
    (tmp_path / "sums").write_text("".join(f"{digest}  {name}\n" for name in ("whole", "cut", "absent")))
    (tmp_path / "whole").write_bytes(b"weights")
    (tmp_path / "cut").write_bytes(b"wei")
    assert install.wrong_files(tmp_path, tmp_path / "sums") == ["cut", "absent"]


def names(path):
    found = re.findall(r"^[\w.-]+", path.read_text(), re.MULTILINE)
    return {re.sub(r"[_.]", "-", name.lower()) for name in found}


@pytest.mark.parametrize(
    ("source", "lock"),
    [
        ("locks/controller.in", "controller.txt"),
        ("requirements.txt", "controller.txt"),
        ("locks/vendor.in", "vendor.txt"),
    ],
)
def test_every_requirement_is_locked(source, lock):
    assert names(CHECKOUT / source) - names(LOCKS / lock) == set()


@pytest.mark.parametrize(
    ("environment", "message"), [({"PATH": "/nonexistent"}, "a C++ compiler"), ({"DEMO_PORT": "http"}, "DEMO_PORT")]
)
def test_the_demo_refuses_before_it_makes_anything(tmp_path, environment, message):
    done = subprocess.run(
        [sys.executable, "-m", "tools.demo", "start"],
        cwd=CHECKOUT,
        env={**os.environ, "DEMO_DIR": str(tmp_path / "demo"), **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "demo").exists()
