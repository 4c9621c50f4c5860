"""A release's answers to the fixed prompts, which its successor's are compared with."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping

from .._base import digests, durable, paths, ports, processes
from .._base.blanking import Blanker
from .._base.errors import FleetError, given
from .._engine.client import Client
from .._engine.traits import API_KEY
from .._model import contents
from .._records.release import Release, Server
from .._slot import secrets
from .._slot.slot import Slot
from .._store.records import view_of
from .._store.store import Store
from . import numerics, samples, texts
from .asking import GROUP, Asker
from .numerics import Numerics
from .samples import Sample

FOLDER = "baselines"
_DECIDING = re.compile(r"config\.json|tokenizer\.\w+|.*\.(safetensors|bin|pt|gguf)")
TOKENS, CHAT_TOKENS = 6, 12
GOING_ON = 4  # one window in so many is continued. Of the others, only the next token counts.
# The probes that every server gets. Baselines hold these names.
ODDS, FIXED, CHAT, CHAT_ODDS = "log-probabilities", "fixed prompts", "a chat", "a chat's log-probabilities"


@dataclass
class Baseline:
    """Samples lie under the digest of their prompt. A server that gives no log-probabilities has none."""

    numerics: Numerics
    noise: float = 0  # how far a request alone is from the same request in a batch, or from itself
    fixed: Dict[str, Sample] = field(default_factory=dict)
    chat: Dict[str, Sample] = field(default_factory=dict)
    long: Dict[str, Sample] = field(default_factory=dict)
    offers: Dict[str, bool] = field(default_factory=dict)  # whether it took each probe that it was sent


def key(prompt: object) -> str:
    return digests.of_value(prompt)[:16]


def load(store: Store, release_id: str | None) -> Baseline | None:
    return store.read_disposable(Baseline, FOLDER, f"{release_id}.json") if release_id else None


def save(store: Store, release_id: str, baseline: Baseline) -> None:
    store.write(baseline, FOLDER, f"{release_id}.json")


def predecessors(slot: Slot) -> list[str]:
    """The last good release, and those that served before it, the latest first."""
    earlier = (deploy.release for deploy in reversed(slot.service.history) if not deploy.undone)
    return list(dict.fromkeys(filter(None, [slot.service.last_good, *earlier])))


def reference(slot: Slot, release_ids: Iterable[str]) -> tuple[str | None, Baseline | None]:
    """The first numbers that any of these has given, and whose they are, with what the first known one offered."""
    first = None
    for release_id in release_ids:
        found = load(slot.store, release_id)
        if found and not found.offers:
            found = _completed(slot, release_id, found)
        first = first or found
        if first and found and found.fixed:
            return release_id, replace(found, offers=first.offers)
    return None, first


def _completed(slot: Slot, release_id: str, stored: Baseline) -> Baseline:
    """An earlier collection noted less. The samples and the release's record tell the rest."""
    shown = {ODDS: stored.fixed, CHAT: stored.chat, CHAT_ODDS: stored.chat}
    stored = replace(stored, offers={name: True for name, found in shown.items() if found})
    release = slot.kept_release(release_id)
    if not (release and release.server and release.server.argv):
        return stored
    now = numerics_of(slot.store, release)
    known = replace(stored.numerics, dtype=now.dtype, quantisation=now.quantisation, cache=now.cache)
    model = known.model if os.path.isabs(str(now.model)) else now.model  # a link may lead elsewhere by now
    numbers, successor = now.numbers, slot.release(given(slot.service.release))
    if numbers is None and _has_same_weights(
        release.server, given(successor.server), slot.store.path(FOLDER, f"{release_id}.json")
    ):
        numbers = numerics_of(slot.store, successor).numbers
    return replace(stored, numerics=replace(known, model=model, numbers=numbers))


def _has_same_weights(old: Server, new: Server, witness: str) -> bool:
    """Without digests: in the same folder, nothing that decides its numbers is younger than `witness`."""
    if not (new.model and os.path.isdir(new.model) and old.model == new.model):
        return False
    files = [each for each in Path(new.model).iterdir() if _DECIDING.fullmatch(each.name)]
    is_young = any(each.stat().st_mtime > os.path.getmtime(witness) for each in files if each.exists())
    return not is_young and old.args.get("tokenizer") == new.args.get("tokenizer")


def collect(store: Store, keep: Iterable[str]) -> None:
    """The latest numbers outlive their release."""
    names = os.listdir(store.path(FOLDER)) if os.path.isdir(store.path(FOLDER)) else []
    unused = set(names).difference(f"{release_id}.json" for release_id in keep)
    if unused:
        known = (each for each in predecessors(Slot(store)) if (found := load(store, each)) and found.fixed)
        for name in unused - {f"{next(known, None)}.json"}:
            durable.remove(store.path(FOLDER, name))


def numerics_of(store: Store, release: Release) -> Numerics:
    server = given(release.server)
    edited = [root for root in release.roots.values() if root["top"] == paths.MODEL and root["files"]]
    edits = [root["files"] for root in edited]
    parts = [release.contents.get(part) for part in (contents.MODEL, "tokenizer", "hf-config-path")]
    env = {"HOME": store.path("home"), **release.env, **secrets.load(store)}
    served = next(filter(None, map(view_of, edited)), None) or numerics.model_folder(server.model, server.args, env)
    known = numerics.of(server.model, parts[0] and key([parts, edits]), server.args, release.platform, served)
    template = release.contents.get("chat-template", known.template)
    # What a pack does to the model is a patch like any other, and makes no new model.
    tokenizer = str(server.args.get("tokenizer") or "")
    deciding = [
        *map(release.numbers.get, ("weights", "config", "tokenizer")),
        not os.path.isabs(tokenizer) and tokenizer,
    ]
    numbers = key([each for each in deciding if each]) if release.numbers else None
    return replace(known, template=template, numbers=numbers)


def repetition(asker: Asker) -> str:
    """The name of the probe that sends the short prompts a second time."""
    return "the same request twice" if asker.is_serial else "alone and in a batch"


def take(asker: Asker, own: Baseline, patience: float = 1) -> list[samples.Gap]:
    """Fills `own` as the answers come. The prompts are short, and none begins like another.

    Returns how each short prompt differs from itself the second time.
    """
    with asker.probing(ODDS, is_optional=True):
        asker.begin(patience)
    _chat(asker, own)
    gaps: list[samples.Gap] = []
    if asker.offers[ODDS]:
        with asker.probing(FIXED):
            alone = [asker.complete([prompt], TOKENS)[0] for prompt in texts.SHORT]
            own.fixed.update(zip(map(key, texts.SHORT), alone))
            with asker.probing(repetition(asker)):
                again = asker.complete(texts.SHORT, TOKENS)
                gaps = [gap for pair in zip(alone, again) for gap in samples.gaps(*pair)]
                own.noise = samples.size(gaps)
            prompts = [window.prompt for window in texts.WINDOWS]
            _answer(asker, own, prompts[::GOING_ON], TOKENS)
            _answer(asker, own, [prompt for prompt in prompts if key(prompt) not in own.fixed], 1)
    return gaps


def _answer(asker: Asker, own: Baseline, prompts: list[str], tokens: int) -> None:
    for at in range(0, len(prompts), GROUP):
        group = prompts[at : at + GROUP]
        own.fixed.update(zip(map(key, group), asker.complete(group, tokens)))


def _chat(asker: Asker, own: Baseline) -> None:
    """Only one chat reaches the engine, since a second would meet a cached prefix."""
    with asker.probing(CHAT, is_optional=True):
        if asker.offers[ODDS] and not asker.has_dated_template():
            with asker.probing(CHAT_ODDS, is_optional=True):
                own.chat[key(texts.CHAT)] = asker.chat(CHAT_TOKENS)
        if not own.chat:
            asker.plain_chat()
    if not asker.offers[CHAT]:  # which says it all
        asker.refusals.pop(CHAT_ODDS, None)


def ask_old_server(store: Store, release: Release, server: Server, api_key: str | None, timeout: float) -> list[str]:
    """For a release that has no baseline, before its server stops. Keeps what comes in time. Returns warnings."""
    client, own, warnings = Client(server, api_key), None, []
    try:
        card = client.model_card(timeout / 4)
        client.model = card["id"]
        flags, env = (server.args, {}) if server.argv else _in_use(server)
        known = numerics_of(store, release) if server.argv else _numerics_by_hand(card, flags, env, release.platform)
        asker = Asker(client, flags or {}, timeout, time.monotonic() + timeout, is_serial=True)
        own = Baseline(known, offers=asker.offers)
        take(asker, own, patience=0.25)  # a hung server should not keep its successor waiting
    except FleetError as error:
        why = Blanker(*secrets.known(store), {API_KEY: api_key or ""})(str(error).rpartition("\n")[2])[:300]
        warnings = [f"The old server's answers were not recorded, so the new release is not compared with them: {why}."]
    if own and (own.fixed or not warnings):
        save(store, release.id, own)
        return []
    return warnings


def _in_use(server: Server) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """A hand-started server's flags that have a value, and its environment, if they can be read."""
    for process in ports.holders(server.host, server.port):
        line, block = (processes.read(process.pid, name).decode(errors="replace") for name in ("cmdline", "environ"))
        words = [part for word in line.split("\0") for part in (word.split("=", 1) if word[:1] == "-" else [word])]
        if "vllm" in line and "--config" not in words:
            pairs = ((name.replace("_", "-"), value) for name, value in zip(words, words[1:]) if name[:1] == "-")
            flags = {"quantization" if name == "-q" else name.lstrip("-"): value for name, value in pairs}
            return flags, dict(entry.partition("=")[::2] for entry in block.split("\0"))
    return None, {}


def _numerics_by_hand(
    card: dict[str, Any], flags: dict[str, Any] | None, env: Mapping[str, str], platform: str
) -> Numerics:
    model = (flags or {}).get("model") or card.get("root")
    if model and not os.path.isabs(model) and model.count("/") != 1:  # a relative path, and no name on a hub
        model = None
    known = numerics.of(model, None, flags or {}, platform, numerics.model_folder(model, flags or {}, env))
    return known if flags is not None else Numerics(known.model, None, None, None, None)
