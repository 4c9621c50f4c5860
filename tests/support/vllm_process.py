"""Runs test code against a chosen vLLM tree. One interpreter can import only one, so each gets a child process."""

import asyncio
import concurrent.futures
import functools
import multiprocessing
import os
import socket
import sys
import threading

from tools.layout import VENDOR_SITE

ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ATTENTION_BACKEND": "XFORMERS",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


class VllmProcess:
    """`run(function, *args)` calls a module-level function in the child, and returns or raises what it does."""

    def __init__(self, site):
        context = multiprocessing.get_context("spawn")
        self._pool = concurrent.futures.ProcessPoolExecutor(1, context, _enter, (str(site),))

    def run(self, function, *args, **kwargs):
        return self._pool.submit(function, *args, **kwargs).result(timeout=300)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()


@functools.lru_cache(maxsize=None)
def untouched_process():
    """vLLM 0.6.3 with no pack. One for the whole run, since importing it is most of the cost."""
    return VllmProcess(VENDOR_SITE)


def _enter(site):
    sys.path.insert(0, site)
    sys.dont_write_bytecode = True
    os.environ.update(ENV)


def parse_server_args(argv):
    """In the child: the server's own parser and validation."""
    from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(argv)
    validate_parsed_serve_args(args)
    return args


def serve(engine, args):
    """In the child: serves vLLM's own application over `engine` on loopback until the child ends. Returns its URL."""
    import uvicorn
    from vllm.entrypoints.openai import api_server

    app = api_server.build_app(args)
    api_server.init_app_state(engine, asyncio.run(engine.get_model_config()), app.state, args)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
