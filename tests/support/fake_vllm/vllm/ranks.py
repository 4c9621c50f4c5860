"""The stand-in over several nodes. Like vLLM, it starts only with every rank, and then notices no loss.

Each rank's faults of arithmetic become the head's.
"""

import json
import socket
import threading
import time
from contextlib import suppress

from vllm import FAULTS


def gather(args):
    """Returns the socket that the ranks met on, which stays open."""
    door = socket.create_server((args.master_addr, args.master_port))
    for _ in range(args.nnodes - 1):
        with door.accept()[0] as line:
            theirs = json.loads(line.makefile().readline())
        FAULTS.update({name: theirs[name] for name in ("nonsense", "drift") if name in theirs})
    return door


def work(args):
    while True:
        with suppress(ConnectionError), socket.create_connection((args.master_addr, args.master_port)) as line:
            line.sendall(json.dumps(FAULTS).encode() + b"\n")
            break
        time.sleep(0.05)
    threading.Event().wait(1800)
