"""Records the answers of a server that is no node, at an address that the user has named."""

from __future__ import annotations

import http.client
from typing import Any, Mapping
from urllib.parse import urlsplit

from ...module_utils._base.errors import FleetError
from ...module_utils._engine.client import Answer, Client, Refused
from ...module_utils._verify import reference
from ...module_utils._verify.asking import Asker
from ...module_utils._verify.numerics import Numerics
from ...module_utils._verify.reference import Fingerprint, Reference

_FORM = "Give vllm_record_from an address such as https://llm.example.com/v1, or a mapping with url, model and key."


class _Remote(Client):
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url)
            self.tls = parts.scheme == "https"
            self.host, self.port = parts.hostname or "", parts.port or (443 if self.tls else 80)
        except ValueError as error:
            raise FleetError(f"The address cannot be read. {_FORM}") from error
        is_plain = url.isascii() and url.split() == [url] and not (parts.query or "@" in parts.netloc)
        if not (parts.scheme in ("http", "https") and self.host and is_plain):
            raise FleetError(f"The address needs http or https and a host, and can have no login or query. {_FORM}")
        if key and not (key.isascii() and key.isprintable()):
            raise FleetError("The key in vllm_record_from has a character that no request can carry. Correct it.")
        self.prefix, self.key, self.query, self.model = parts.path.rstrip("/").removesuffix("/v1"), key, "", None

    def send(self, request: Mapping[str, Any], timeout: float) -> Answer:
        return super().send({**request, "path": self.prefix + request["path"]}, timeout)

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        """Unlike a node's own server, this one must prove who it is."""
        kind = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        return kind(self.host, self.port, timeout=timeout)


def record(address: object, timeout: float) -> Reference:
    """The fleet's own key is never sent there."""
    given = address if isinstance(address, Mapping) else {"url": address}
    if "url" not in given or set(given) - {"url", "model", "key"}:
        raise FleetError(f"vllm_record_from has the keys {', '.join(map(str, given))}. {_FORM}")
    client = _Remote(str(given["url"]), str(given.get("key") or "") or None)
    try:
        client.model = str(given.get("model") or client.model_card(timeout)["id"])
        answers = reference.ask(Asker(client, {}, timeout, is_serial=True), Numerics(None, None, None, None, None))
    except Refused as error:
        raise FleetError(f"{client.url} wants a key, or another one. {_FORM}") from error
    except FleetError as error:
        why = str(error.__cause__ if "probe" in error.details else error).rstrip(".")
        why = why.replace(client.key, "********") if client.key else why
        raise FleetError(f"Nothing was recorded from {client.url}: {why}. Check vllm_record_from.") from error
    return reference.of(f"{client.model} at {client.url}", Fingerprint(), answers)
