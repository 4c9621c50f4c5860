"""Runs on a lab node, and prints the seconds from the moment that the server's port closes until /health is 200 again.

watch        waits for someone else to restart the server
own RELEASE  runs that release's command line with no launcher and no systemd, and restarts it
"""

from __future__ import annotations

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Callable

PORT = 8000
PATIENCE_SECONDS = 600
LOG = "/var/log/vllm-own.log"


def is_closed() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) != 0


def is_ready() -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=10)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def when(condition: Callable[[], bool]) -> float:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"{condition.__name__} was not true within {PATIENCE_SECONDS} s. See the journal, or {LOG}.")
        time.sleep(0.05)
    return time.monotonic()


def outage() -> float:
    closed = when(is_closed)
    return when(is_ready) - closed


def stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    server.wait()
    with suppress(ProcessLookupError):  # no worker is left
        os.killpg(server.pid, signal.SIGKILL)


def own(release_id: str) -> float:
    with open(f"/var/lib/vllm-fleet/releases/{release_id}.json") as file:
        release = json.load(file)
    # As root it could write bytecode, which the service's account cannot.
    env = {**release["env"], "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONDONTWRITEBYTECODE": "1"}

    def start() -> subprocess.Popen[bytes]:
        with open(LOG, "ab") as log:
            argv = release["server"]["argv"]
            return subprocess.Popen(argv, env=env, cwd="/", stdout=log, stderr=log, start_new_session=True)

    server = start()
    try:
        when(is_ready)
        with ThreadPoolExecutor() as pool:
            watching = pool.submit(outage)
            stop(server)
            server = start()
            return watching.result()
    finally:
        stop(server)


if __name__ == "__main__":
    print(own(sys.argv[2]) if sys.argv[1] == "own" else outage())
