import os
import shutil
import subprocess
import sys

import pytest

SEE = """
import os, socket, sys
from ansible_collections.fleetops.vllm.plugins.module_utils._base.children import Account
from ansible_collections.fleetops.vllm.plugins.module_utils._base import processes
import subprocess
with socket.socket() as held, subprocess.Popen(
    ["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"MARK": "1"}, pass_fds=[held.fileno()],
    preexec_fn=Account(65534, 65534, []).assume,
) as child:
    child.stdin.write(b"\\n"); child.stdin.flush(); child.stdout.readline()
    assert str(os.fstat(held.fileno()).st_ino) in processes.sockets(child.pid)
    assert processes.read(child.pid, "environ") == b"MARK=1\\0"
    assert os.geteuid() == 0
"""


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_root_without_ptrace_as_in_a_container_sees_into_the_services_processes():
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(["setpriv", "--bounding-set=-sys_ptrace", sys.executable, "-c", SEE], env=env, check=True)
