import hashlib
import os
import subprocess
import sys
import sysconfig

import pytest

from tools import demo, install, prerequisites
from tools.commands import ToolError
from tools.layout import CHECKOUT


def test_absent_and_damaged_model_files_are_found(tmp_path):
    digest = hashlib.sha256(b"weights").hexdigest()
    (tmp_path / "sums").write_text("".join(f"{digest}  {name}\n" for name in ("whole", "cut", "absent")))
    (tmp_path / "whole").write_bytes(b"weights")
    (tmp_path / "cut").write_bytes(b"wei")
    assert install.wrong_files(tmp_path, tmp_path / "sums") == ["cut", "absent"]


def test_the_demo_installs_only_its_own_locks(monkeypatch, tmp_path):
    installed = []
    monkeypatch.setattr(install, "environment", lambda folder, lock, title: installed.append(lock.name))
    for step in ("vllm_sources", "_model"):
        monkeypatch.setattr(install, step, lambda *python: None)
    monkeypatch.setattr(demo, "relay", lambda argv, environment: 1)
    monkeypatch.setenv("DEMO_DIR", str(tmp_path))
    (tmp_path / "site").mkdir()
    with pytest.raises(ToolError, match="The deploy failed"):
        demo.start()
    assert installed == ["ansible.txt", "vendor.txt"]


def test_all_that_a_fresh_debian_lacks_is_one_apt_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    python = f"python{sysconfig.get_python_version()}"
    with pytest.raises(ToolError) as for_the_demo:
        demo.start()
    assert str(for_the_demo.value).endswith(f"sudo apt install {python}-venv g++")
    with pytest.raises(ToolError, match=f"apt install {python}-venv {python}-dev$"):
        prerequisites.require(headers=True)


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
