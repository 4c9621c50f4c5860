"""The certificates and other secret files that flags name. Like the secret environment, they are in no release."""

from __future__ import annotations

import os
import ssl
from typing import Iterator

from .._base import digests
from .._model import named
from .._records.release import Server


def paths(server: Server | None) -> list[str]:
    return [each.path for each in named.by(server.args if server else {}) if each.role is named.Role.CREDENTIAL]


def digest(server: Server | None) -> str:
    """Of what they hold now. Empty if there are none."""
    hashes = [digests.of_file(path) for path in paths(server) if os.path.isfile(path) and os.access(path, os.R_OK)]
    return digests.of_value(hashes) if hashes else ""


def problems(server: Server) -> Iterator[str]:
    """A revert would meet the same files, so nothing could save a server that was stopped for these."""
    certificate, key, authorities = (server.args.get(f"ssl-{name}") for name in ("certfile", "keyfile", "ca-certs"))
    if not certificate or any(each and each not in paths(server) for each in (certificate, key, authorities)):
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        yield (
            f"{certificate} and {key or 'the key in it'} cannot be loaded ({error.strerror}). "
            "Give a PEM certificate and its own key, without a passphrase."
        )
    try:
        if authorities:
            context.load_verify_locations(authorities)
    except OSError as error:
        yield f"{authorities} cannot be loaded ({error.strerror}). Give PEM certificates as ssl-ca-certs."
