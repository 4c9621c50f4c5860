import ctypes
import os
import re
import subprocess
import venv

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files import scripts
from ansible_collections.fleetops.vllm.plugins.module_utils._probe.installs import Installs

from tests.support.pack_schema import accepted_manifests_fit_the_schema  # noqa: F401
from tests.support.patch_node import Node

VLLM = {
    "vllm/__init__.py": "",
    "vllm/a.py": "A = 1\n",
    "vllm/b.py": "B = 1\n",
    "vllm/core/__init__.py": "",
    "vllm/core/c.py": "first = 1\nsecond = 2\nthird = 3\n",
    "vllm/tool.sh": ("#!/bin/sh\n", 0o755),
}


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """An interpreter that sees no installed package."""
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


@pytest.fixture
def node(tmp_path, python):
    return Node(tmp_path, python, VLLM)


@pytest.fixture
def unprivileged():
    """Takes CAP_SYS_ADMIN from this thread, and so from what it forks, as a container engine does."""
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~(1 << 21)
    assert libc.capset(header, sets) == 0
    yield
    sets[0] = effective
    assert libc.capset(header, sets) == 0


@pytest.fixture(scope="session")
def privileged():
    if subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount")


@pytest.fixture(params=["privileged", "unprivileged"])
def either_way(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def nothing_is_scratch(monkeypatch):
    """A test's folder is in /tmp, where a script may write what it likes."""
    monkeypatch.setattr(scripts, "_SCRATCH", re.compile(r"(?!)"))


@pytest.fixture
def quick(monkeypatch):
    """For tests that patch hundreds of times: no waiting for the disk, and each question to an interpreter once."""
    answers, ask = {}, Installs._ask

    def remembered(self, names):
        key = (self.python, self.env.get("PYTHONPATH"), *names)
        if key not in answers:
            answers[key] = ask(self, names)
        return answers[key]

    monkeypatch.setattr(Installs, "_ask", remembered)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
