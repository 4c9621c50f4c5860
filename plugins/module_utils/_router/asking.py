"""Asks a server what it offers, and a router what its clients would. http.client knows no proxy."""

from __future__ import annotations

import http.client
import json
import secrets
import socket
import ssl
from contextlib import closing
from dataclasses import replace
from typing import Any, Iterable
from urllib.parse import urlsplit

from .._base.errors import FleetError, given, refuse, tail
from .roster import Member, Roster

LOOK_SECONDS = 10
ANSWER_SECONDS = 120
_VOLATILE = ("created", "permission")  # vLLM makes these anew for each answer


class Silent(FleetError):
    """The message says why there is no answer."""


def ask(url: str, certificate: str, path: str, key: str = "", body: object = None) -> tuple[int, str]:
    """With a body it is a POST. Over TLS, nothing is sent unless the other side shows the first of `certificate`."""
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    data = None if body is None else json.dumps(body)
    place, timeout = urlsplit(url).netloc, LOOK_SECONDS if body is None else ANSWER_SECONDS
    connection = http.client.HTTPConnection(place, timeout=timeout)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(place, timeout=timeout, context=context)
    try:
        with closing(connection):
            connection.connect()
            shown = connection.sock.getpeercert(True) if isinstance(connection.sock, ssl.SSLSocket) else None
            if certificate and not certificate.startswith(ssl.DER_cert_to_PEM_cert(shown or b"")):
                raise Silent("it shows another certificate than its file has")
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise Silent(getattr(error, "strerror", None) or str(error) or repr(error)) from error


def learn(member: Member, keys: Iterable[str]) -> Member:
    """With the models that it serves now, and those of these keys and its earlier ones that it accepts."""
    url, certificate = given(member.url), member.trust.certificate if member.trust else ""
    if member.is_secured and not certificate:
        raise Silent("its node has shown no certificate")
    answers = {"": ask(url, certificate, "/v1/models")}
    if answers[""][0] in (401, 403):
        answers = {key: ask(url, certificate, "/v1/models", key) for key in sorted({*keys, *(member.keys or [])})}
    accepted = {key: answer for key, answer in answers.items() if answer[0] not in (401, 403)}
    if not accepted:
        raise Silent("it refuses every key that this run and the router have")
    cards = [_cards(*answer) for answer in accepted.values()][-1]
    is_same = list(map(_lasting, cards)) == list(map(_lasting, member.cards))
    taken = None if "" in accepted else list(accepted)
    return replace(member, address=_address(url), cards=member.cards if is_same else cards, keys=taken)


def _address(url: str) -> str:
    """Of a name that has several, the one on which the server listens."""
    place = urlsplit(url)
    try:
        with socket.create_connection((place.hostname, given(place.port)), LOOK_SECONDS) as connection:
            return str(connection.getpeername()[0])
    except OSError as error:
        raise Silent(error.strerror or str(error)) from error


def _cards(status: int, text: str) -> list[dict[str, Any]]:
    try:
        first, *others = ({**card, "id": str(card["id"])} for card in json.loads(text)["data"])
    except (ValueError, LookupError, TypeError):
        raise Silent(f"/v1/models names no model. It answers {status}: {tail(text, 1)}") from None
    return [first, *others]


def _lasting(card: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in card.items() if name not in _VOLATILE}


def prove(roster: Roster, serving: Iterable[Member]) -> list[str]:
    """Returns what requests through the router have shown."""
    listen = roster.settings.listen
    url = f"http://{'127.0.0.1' if listen == '0.0.0.0' else listen}:{roster.settings.port}"

    def through(path: str, key: str, body: object = None) -> tuple[int, str]:
        try:
            return ask(url, roster.certificate, path, key, body)
        except Silent as error:
            raise FleetError(f"The router runs, but {path} through it got no answer: {error}. See its log.") from error

    strangers = {"without a key": "", "with a wrong key": secrets.token_hex(16)} if roster.keys else {}
    refuse(
        "The router does not refuse a client that lacks the key. Stop it, and see its log:",
        (f"A request {how} got no 401." for how, key in strangers.items() if through("/v1/completions", key)[0] != 401),
    )
    proved = ["a request without the key is refused"] * bool(strangers)
    keys = {member.models[0]: key for member in serving for key in roster.keys or [""] if member.accepts(key)}
    for model, key in keys.items():
        status, text = through("/v1/completions", key, {"model": model, "prompt": "Hello", "max_tokens": 1})
        lacks_route = status in (400, 404, 405, 501) and "RouterError" not in text  # as a model that embeds does
        if status != 200 and not lacks_route:
            raise FleetError(
                f"The router runs, but a request for {model} through it got {status}: {tail(text, 3)}\n"
                "Run verify.yml, to see whether its servers answer by themselves."
            )
        proved.append(f"{model} is reached" if lacks_route else f"{model} answers")
    return proved
