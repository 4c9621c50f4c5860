"""A release's answers to the fixed prompts, which its successor's are compared with."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Dict, Iterable

from .._base import digests, durable, paths, ports, processes
from .._base.blanking import Blanker
from .._base.errors import FleetError
from .._engine.client import Client
from .._engine.traits import API_KEY
from .._model import contents
from .._release.record import Release, Server
from .._slot import secrets
from .._store.store import Store
from . import numerics, samples, texts
from .asking import Asker, Declined
from .numerics import Numerics
from .samples import Sample

FOLDER = "baselines"
TOKENS, CHAT_TOKENS = 6, 12
GOING_ON = 4  # one window in so many is continued. Of the others, only the next token counts.


@dataclass(frozen=True)
class Baseline:
    """Samples lie under the digest of their prompt."""

    numerics: Numerics
    noise: float  # how far a request alone is from the same request in a batch
    fixed: Dict[str, Sample]
    chat: Dict[str, Sample]
    long: Dict[str, Sample] = field(default_factory=dict)


def key(prompt: object) -> str:
    return digests.of_value(prompt)[:16]


def load(store: Store, release_id: str | None) -> Baseline | None:
    return store.read_disposable(Baseline, FOLDER, f"{release_id}.json") if release_id else None


def save(store: Store, release_id: str, baseline: Baseline) -> None:
    store.write(baseline, FOLDER, f"{release_id}.json")


def collect(store: Store, keep: Iterable[str]) -> None:
    names = os.listdir(store.path(FOLDER)) if os.path.isdir(store.path(FOLDER)) else []
    for name in set(names).difference(f"{release_id}.json" for release_id in keep):
        durable.remove(store.path(FOLDER, name))


def numerics_of(release: Release, server: Server) -> Numerics:
    edits = [root["files"] for root in release.roots.values() if root["top"] == paths.MODEL and root["files"]]
    parts = [release.contents.get(part) for part in (contents.MODEL, "tokenizer", "hf-config-path")]
    known = numerics.of(server.model, parts[0] and key([parts, edits]), server.args, release.platform)
    template = release.contents.get("chat-template", known.template)
    return replace(known, shape=key([server.model_id, edits]), template=template)


def take(asker: Asker, known: Numerics) -> tuple[Baseline, list[samples.Gap]]:
    """Gentle enough for a server in service: short prompts, of which none begins like another.

    Also returns how each short prompt alone differs from itself in a batch.
    """
    prompts = [window.prompt for window in texts.WINDOWS]
    continued = prompts[::GOING_ON]
    rest = [prompt for prompt in prompts if prompt not in continued]
    found = [*asker.complete(continued, TOKENS), *asker.complete(rest, 1)]
    together = asker.complete(texts.SHORT, TOKENS)
    alone = [asker.complete([prompt], TOKENS)[0] for prompt in texts.SHORT]
    gaps = [gap for pair in zip(alone, together) for gap in samples.gaps(*pair)]
    chat = {}
    with suppress(Declined):  # a base model has no template
        if not asker.has_dated_template():
            chat[key(texts.CHAT)] = asker.chat(CHAT_TOKENS)
    fixed = dict(zip(map(key, [*continued, *rest, *texts.SHORT]), [*found, *alone]))
    return Baseline(known, samples.size(gaps), fixed, chat), gaps


def ask_old_server(store: Store, release: Release, server: Server, api_key: str | None, timeout: float) -> list[str]:
    """For a release that has no baseline, before its server stops. Returns warnings."""
    client = Client(server, api_key)
    try:
        card = client.model_card(timeout / 4)
        client.model = card["id"]
        flags = server.args if server.argv else _flags_in_use(server)
        known = numerics_of(release, server) if server.argv else _numerics_by_hand(card, flags, release.platform)
        asker = Asker(client, flags or {}, timeout, time.monotonic() + timeout)
        asker.begin(patience=0.25)  # a hung server should not keep its successor waiting
        save(store, release.id, take(asker, known)[0])
    except Declined:  # the new release's summary says that there was nothing to compare with
        return []
    except FleetError as error:
        why = Blanker(*secrets.known(store), {API_KEY: api_key or ""})(str(error))[:300]
        return [f"The old server's answers were not recorded, so the new release is not compared with them: {why}."]
    return []


def _flags_in_use(server: Server) -> dict[str, Any] | None:
    """Those of a hand-started server that have a value, if its command line can be read."""
    for process in ports.holders(server.host, server.port):
        line = processes.read(process.pid, "cmdline").decode(errors="replace")
        words = [part for word in line.split("\0") for part in (word.split("=", 1) if word[:1] == "-" else [word])]
        if "vllm" in line and "--config" not in words:
            pairs = ((name.replace("_", "-"), value) for name, value in zip(words, words[1:]) if name[:1] == "-")
            return {"quantization" if name == "-q" else name.lstrip("-"): value for name, value in pairs}
    return None


def _numerics_by_hand(card: dict[str, Any], flags: dict[str, Any] | None, platform: str) -> Numerics:
    model = (flags or {}).get("model") or card.get("root")
    is_relative = model and not os.path.isabs(model) and model.count("/") != 1  # unlike a name on a hub
    known = numerics.of(None if is_relative else model, None, flags or {}, platform)
    return known if flags is not None else Numerics(known.model, None, None, None, None)
