"""The lab itself. This runs last, since it removes it."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support import lab
from tools.lab import cgroups, names


def links():
    return {path.name for path in Path("/sys/class/net").glob(f"{names.BRIDGE}*")}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_down_cleans_up_after_a_crash_that_lost_its_records():
    assert names.LAB_ID not in Path("/proc/self/mountinfo").read_text()
    assert str(names.DISKS) not in Path("/proc/self/mountinfo").read_text()
    assert len(links()) == 1 + len(lab.NODES)
    processes = cgroups.processes(cgroups.find(f"{names.PREFIX}*"))
    ours = os.readlink("/proc/self/ns/pid")
    supervisors = [
        pid
        for pid in cgroups.processes(cgroups.find(names.Node(1).machine))
        if Path(f"/proc/{pid}/ns/pid").exists() and os.readlink(f"/proc/{pid}/ns/pid") == ours
    ]
    assert supervisors
    for pid in supervisors:
        os.kill(pid, signal.SIGKILL)
    shutil.rmtree(names.ACCESS)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=names.FOLDER) as bystander:
        lab.control("down")
        assert bystander.poll() is None

    assert list(filter(is_running, processes)) == []
    assert cgroups.find(f"{names.PREFIX}*") == []
    assert links() == set()
    assert not names.NODES.exists()
