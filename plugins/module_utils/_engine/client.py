"""HTTP to the node's own server. http.client knows no proxy, so none ever sees a request or a key."""

from __future__ import annotations

import http.client
import json
import socket
import ssl
import time
from contextlib import closing
from typing import Any, Iterator, List, Mapping, TypedDict

from .._base import ports
from .._base.errors import FleetError
from .._base.json_text import parsed
from .._records.release import Server

MAX_BYTES = 16 << 20
_BOUNDARY = "fleetops-vllm-7d1c0a52e96b"


class NoAnswer(FleetError):
    """The connection failed, or the deadline passed."""


class Refused(FleetError):
    """The server does not take the key."""


class NoModel(FleetError):
    """The message holds all that the server said."""


class Answer(TypedDict):
    """As checks see it."""

    status: int
    seconds: float
    body: Any  # None for a stream
    text: str  # the first choice's
    events: List[Any]
    times: List[float]  # of each event
    done: bool


class Client:
    def __init__(self, server: Server, key: str | None = None, query: str = "") -> None:
        """`query` is added to every path."""
        self.host, self.port, self.key = ports.reachable(server.host), server.port, key
        self.tls = bool(server.args.get("ssl-certfile"))
        self.query = query
        self.model: str | None = None

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http{'s' * self.tls}://{host}:{self.port}"

    def send(self, request: Mapping[str, Any], timeout: float) -> Answer:
        began = time.monotonic()
        payload = self._form(request) if "sound" in request else self._payload(request)
        kind = f"multipart/form-data; boundary={_BOUNDARY}" if "sound" in request else "application/json"
        headers = {"Content-Type": kind} if payload is not None else {}
        if self.key and request.get("auth", True):
            headers["Authorization"] = f"Bearer {self.key}"
        method = request.get("method") or ("GET" if payload is None else "POST")
        try:
            with closing(self._connect(timeout)) as connection:
                connection.request(method, request["path"] + self.query, payload, headers)
                sock = connection.sock
                response = connection.getresponse()
                pieces = [(time.monotonic() - began, piece) for piece in _read(response, sock, began + timeout)]
        except socket.timeout as error:
            raise NoAnswer(f"{method} {request['path']} got no complete answer within {timeout:g} s") from error
        except (OSError, http.client.HTTPException) as error:
            raise NoAnswer(f"{method} {request['path']} failed: {error!r}") from error
        is_stream = "text/event-stream" in response.headers.get("Content-Type", "")
        return _decode(response.status, time.monotonic() - began, pieces, is_stream)

    def model_card(self, timeout: float) -> dict[str, Any]:
        """What /v1/models says of the first model, with the names of its `adapters`."""
        answer = self.send({"path": "/v1/models"}, timeout)
        if answer["status"] in (401, 403):
            raise Refused(
                f"Authentication failed: the server refuses the key ({answer['status']}). Check vllm_api_key."
            )
        try:
            first, *others = answer["body"]["data"]
            return {**first, "id": str(first["id"]), "adapters": [each["id"] for each in others if each.get("parent")]}
        except (TypeError, LookupError, ValueError, AttributeError):
            raise NoModel(f"/v1/models names no model. It answered {answer['status']}: {answer['body']}") from None

    def is_healthy(self, timeout: float) -> bool:
        try:
            return self.send({"path": "/health"}, timeout)["status"] == 200
        except NoAnswer:
            return False

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        if not self.tls:
            return http.client.HTTPConnection(self.host, self.port, timeout=timeout)
        # The certificate is for the server's public name. The socket's owner is what proves who answers here.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(self.host, self.port, timeout=timeout, context=context)

    def _form(self, request: Mapping[str, Any]) -> bytes:
        """The body's fields, and the bytes of a WAV file."""
        parts = {f'"{name}"': str(value).encode() for name, value in {"model": self.model, **request["body"]}.items()}
        parts['"file"; filename="sound.wav"\r\nContent-Type: audio/wav'] = request["sound"]
        heads = (f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name={name}\r\n\r\n".encode() for name in parts)
        return (
            b"".join(head + data + b"\r\n" for head, data in zip(heads, parts.values()))
            + f"--{_BOUNDARY}--\r\n".encode()
        )

    def _payload(self, request: Mapping[str, Any]) -> bytes | None:
        if "body" in request:
            return json.dumps({"model": self.model, **_expand(request["body"])}).encode()
        return str(request["raw"]).encode() if "raw" in request else None


def _expand(value: Any) -> Any:
    if isinstance(value, dict):
        if "$repeat" in value:
            text, times = value["$repeat"]
            return str(text) * int(times)
        return {name: _expand(item) for name, item in value.items()}
    return list(map(_expand, value)) if isinstance(value, list) else value


def _read(response: http.client.HTTPResponse, sock: socket.socket, deadline: float) -> Iterator[bytes]:
    """The deadline covers the whole answer, so a stream that trickles for ever ends too."""
    size = 0
    while not response.isclosed():
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise socket.timeout
        sock.settimeout(remaining)
        piece = response.read1(1 << 16)
        size += len(piece)
        if size > MAX_BYTES:
            raise http.client.HTTPException(f"the answer exceeds {MAX_BYTES >> 20} MiB")
        if not piece:
            return
        yield piece


def _generated(value: Any) -> str:
    """The first choice's text, from a completion, a chat answer or a chunk of either."""
    choices = value.get("choices") if isinstance(value, dict) else None
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    if choice.get("index", 0) != 0:
        return ""
    return str(choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or "")


def _decode(status: int, seconds: float, pieces: list[tuple[float, bytes]], is_stream: bool) -> Answer:
    if not is_stream:
        body = parsed(b"".join(piece for __, piece in pieces).decode(errors="replace"))
        return Answer(status=status, seconds=seconds, body=body, text=_generated(body), events=[], times=[], done=False)
    timed, rest = [], b""
    for when, piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        timed += [
            (when, parsed(line[5:].decode(errors="replace").strip())) for line in lines if line.startswith(b"data:")
        ]
    done = bool(timed) and timed[-1][1] == "[DONE]"
    times, events = ([pair[side] for pair in timed[: len(timed) - done]] for side in (0, 1))
    text = "".join(map(_generated, events))
    return Answer(status=status, seconds=seconds, body=None, text=text, events=events, times=times, done=done)
