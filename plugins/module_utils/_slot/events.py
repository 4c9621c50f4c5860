"""events.jsonl: the latest runs that changed this node, or failed on it.

Lines are only appended, so a run that was refused needs no lock of the store, and a full disk loses no earlier line.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import replace

from .._base import durable
from .._base.blanking import Blanker
from .._base.errors import Damaged
from .._records.calls import Event
from .._store import codec
from .._store.store import Store
from . import secrets

FILE = "events.jsonl"
KEPT = 200
MOST_BYTES = 1 << 20
LONGEST_FAILURE = 300


def read(store: Store) -> list[Event]:
    """Oldest first, each with its first time and its last ending."""
    found: dict[str, Event] = {}
    with suppress(FileNotFoundError), open(store.path(FILE), "rb") as stream:
        for line in stream:
            with suppress(ValueError):  # a power cut has torn it
                event = codec.decode(Event, json.loads(line))
                found[event.id] = replace(event, time=found.get(event.id, event).time)
    return list(found.values())[-KEPT:]


def note(store: Store, event: Event) -> None:
    """Only a node that has state of ours keeps any."""
    path = store.path(FILE)
    if not os.path.exists(store.path("state.json")):
        return
    event = replace(event, failure=_without_secrets(store, event.failure))
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as stream:
        stream.write(_line(event))
    durable.sync(path)
    if os.path.getsize(path) > MOST_BYTES:
        durable.write(path, b"".join(map(_line, read(store))), 0o600)


def _without_secrets(store: Store, failure: str) -> str:
    """A hook's error may show one, also in a run without the vault. It is cut only then, or half of one would stay."""
    with suppress(Damaged):
        return str(Blanker(*secrets.known(store))(failure))[:LONGEST_FAILURE] if failure else ""
    return ""


def _line(event: Event) -> bytes:
    """It also ends one that was torn."""
    return b"\n" + json.dumps(codec.encode(event), ensure_ascii=False).encode(errors="replace")
