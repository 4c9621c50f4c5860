"""What the router costs on loopback: the product's configuration in the real HAProxy, with two models."""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import resource
import socket
import statistics
import sys
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler

from ansible_collections.fleetops.vllm.plugins.module_utils._router.roster import Member

from tests.support.endpoint import KEY, Endpoint, Recorder, endpoint

from .fleet_lab import judge, show

REQUESTS = 1000  # in each round, each way
STREAMS = 1000
EVENTS, PAUSE = 50, 0.1
EVENT = b"data: " + b"x" * 200 + b"\n\n"


def _request(is_stream: bool, size: int) -> bytes:
    body = json.dumps({"messages": [{"role": "user", "content": "x" * size}], "stream": is_stream, "model": "m"})
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    )
    return f"{head}\r\n\r\n{body}".encode()


def _serve(listener: socket.socket) -> None:
    """A server that costs as little as one can. No stream ends before all have begun."""
    streams = 0

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal streams
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                body = await reader.readexactly(int(head.partition(b"content-length:")[2].split(b"\r")[0] or 0))
                if b'"stream": true' not in body:
                    text = b'{"data": [{"id": "m"}]}'
                    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))
                    continue
                streams, left = streams + 1, EVENTS
                writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
                while left:
                    writer.write(b"%x\r\n%s\r\n" % (len(EVENT), EVENT))
                    left -= streams % STREAMS == 0
                    await asyncio.sleep(PAUSE)
                writer.write(b"0\r\n\r\n")
        writer.close()

    async def run() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=STREAMS)).serve_forever()

    asyncio.run(run())


def _medians(ports: list[int], rounds: int) -> list[float]:
    """In milliseconds. The requests take turns, each way on one open connection."""
    connections, request = [socket.create_connection(("127.0.0.1", port), 30) for port in ports], _request(False, 200)
    times: list[list[float]] = [[] for __ in ports]
    for __ in range(REQUESTS * rounds):
        for connection, taken in zip(connections, times):
            began = time.perf_counter()
            connection.sendall(request)
            answer = connection.recv(4096)
            taken.append(time.perf_counter() - began)
            if not (answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"}]}")):
                raise RuntimeError(f"A request got {answer!r}.")
    for connection in connections:
        connection.close()
    return [1000 * statistics.median(taken) for taken in times]


async def _streams(port: int) -> int:
    """How many arrive whole. Each has a prompt of 32 kB."""

    async def stream() -> bool:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
        writer.write(_request(True, 32_000))
        text = await asyncio.wait_for(reader.readuntil(b"\r\n0\r\n\r\n"), 120)
        writer.close()
        return text.count(EVENT) >= EVENTS

    return sum(await asyncio.gather(*(stream() for __ in range(STREAMS))))


def _delay(gate: Endpoint, server: Recorder) -> float:
    """The median milliseconds from the server to the client, for the pieces of a stream."""

    def stream(handler: BaseHTTPRequestHandler) -> None:
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for __ in range(EVENTS):
            handler.wfile.write(b"14\r\n%19.6f\n\r\n" % time.monotonic())
            time.sleep(0.02)
        handler.wfile.write(b"0\r\n\r\n")

    server.answer = stream
    with closing(gate.connect()) as connection:
        connection.request("POST", "/v1/completions", b'{"model": "other"}', {"Authorization": f"Bearer {KEY}"})
        return 1000 * statistics.median(time.monotonic() - float(line) for line in connection.getresponse())


def measure(rounds: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, server = listener.getsockname()[1], multiprocessing.Process(target=_serve, args=[listener], daemon=True)
        server.start()
    with endpoint() as gate:
        other = gate.server("other", ["other"])
        members = {"fast": Member(f"http://127.0.0.1:{port}"), "other": other.member}
        gate.install(members=members, request_timeout=120)
        direct, routed = _medians([port, gate.port], rounds)
        print("\nThe endpoint")
        show("a small request, direct and through it", f"{direct:.3f} ms, {routed:.3f} ms")
        judge("what it adds, at the median", routed - direct, " ms", 1)
        judge("a stream's piece on its way, at the median", _delay(gate, other), " ms", 1)
        judge("streams at once that arrive whole", asyncio.run(_streams(gate.port)), "", STREAMS, at_least=True)
        judge("the peak memory of its processes", gate.peak_mib(), " MiB", 500)
    server.kill()


if __name__ == "__main__":
    measure(int(sys.argv[1]))
