"""On a module's PYTHONPATH, this halts a commit for good just before it puts part_5.py in place."""

import os
import signal
import sys


def halt(event, arguments):
    if event == "os.rename" and arguments[1] == "/opt/stand-in/vllm/part_5.py":
        open("/run/commit-halted", "w").close()
        os.kill(os.getpid(), signal.SIGSTOP)


sys.addaudithook(halt)
