"""Like the checkout's server, it ignores --host and imports from /workspace. The stand-in vLLM answers."""

import argparse
import importlib
import os
import socket
import sys
from http.server import ThreadingHTTPServer

from vllm import stand_in

VALUES = """--model --host --served-model-name --tensor-parallel-size --gpu-memory-utilization
    --max-num-seqs --max-num-batched-tokens --max-seq-len-to-capture --dtype"""
SWITCHES = """--trust-remote-code --disable-log-requests --disable-frontend-multiprocessing --enable-chunked-prefill
    --enable-prefix-caching --enable-auto-tool-choice --enforce-eager"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--port", "--max-model-len"):
        parser.add_argument(flag, type=int)
    for flag in VALUES.split():
        parser.add_argument(flag)
    parser.add_argument("--tool-call-parser", choices=["qwen3_coder"])
    parser.add_argument("--reasoning-parser", choices=["qwen3"])
    for flag in SWITCHES.split():
        parser.add_argument(flag, action="store_true")
    args = stand_in.args = parser.parse_args()
    sys.path.append("/workspace/qwen3_6_scripts")
    os.environ["HOOK"] = importlib.import_module("launch_server").__file__
    sock = socket.socket()
    sock.bind(("", args.port))
    sock.listen()
    stand_in.worker = stand_in.start_worker()
    server = ThreadingHTTPServer(sock.getsockname(), stand_in.Handler, bind_and_activate=False)
    server.socket = sock
    # Closed connections skip TIME_WAIT, which would cost the tests a minute at each restart.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_LINGER2, -1)
    server.shutdown_request = server.close_request
    server.serve_forever()
