"""A release's answers to the fixed prompts, which its successor's are compared with."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Dict, Iterable, List

from .._base import digests, durable, paths
from .._base.errors import given
from .._engine.tasks import Task
from .._model import contents
from .._records.release import Release
from .._slot import secrets
from .._slot.slot import Slot
from .._store import migrations
from .._store.records import RootRecord, view_of
from .._store.store import Store
from . import numerics, pooled, samples, texts
from .asking import GROUP, Asker
from .numerics import Numerics
from .outcomes import Outcome
from .samples import Sample

FOLDER = "baselines"
_PLACES = ("host", "port", "device-ids", "master-addr", "master-port", "data-parallel-address", "kv-transfer-config")
TOKENS, CHAT_TOKENS = 6, 12
GOING_ON = 4  # one window in so many is continued. Of the others, only the next token counts.
# The probes that every server gets. Baselines hold these names.
ODDS, FIXED, CHAT, CHAT_ODDS = "log-probabilities", "fixed prompts", "a chat", "a chat's log-probabilities"
VECTORS = "fixed texts"


@dataclass
class Baseline:
    """Samples lie under the digest of their prompt. A server that gives no log-probabilities has none."""

    numerics: Numerics
    noise: float = 0  # how far a request alone is from the same request in a batch, or from itself
    fixed: Dict[str, Sample] = field(default_factory=dict)
    chat: Dict[str, Sample] = field(default_factory=dict)
    long: Dict[str, Sample] = field(default_factory=dict)
    offers: Dict[str, bool] = field(default_factory=dict)  # whether it took each probe that it was sent
    ledger_lines: int = 0  # of its long prompt
    task: Task = Task.GENERATE
    vectors: Dict[str, List[float]] = field(default_factory=dict)
    features: Dict[str, str] = field(default_factory=dict)  # each one's state
    adapters: Dict[str, Dict[str, Sample]] = field(default_factory=dict)
    load: Dict[str, Outcome] = field(default_factory=dict)  # by the digest of the request

    @property
    def has_numbers(self) -> bool:
        return bool(self.fixed or self.vectors)

    @property
    def is_whole(self) -> bool:
        """Of one that a user may have edited. NaN would exceed no limit."""
        found = [*self.fixed.values(), *self.chat.values(), *self.long.values()]
        tops = [top.values() for sample in found for top in sample.tops]
        return (
            self.has_numbers
            and all(0 < len(sample.tokens) == len(sample.tops) for sample in found)
            and all(top and all(-100 < each < 1 for each in top) for top in tops)
            and all(abs(each) < 1e30 for vector in self.vectors.values() for each in vector)
        )


@dataclass(frozen=True)
class Answers:
    """A node's baseline, as the controller compares it with others."""

    setup: str  # equal on nodes that should answer alike
    baseline: Baseline
    configuration: str = ""  # of a server that is an example to new ones


def key(prompt: object) -> str:
    return digests.of_value(prompt)[:16]


def load(store: Store, release_id: str | None) -> Baseline | None:
    if not release_id:
        return None
    return store.read_disposable(Baseline, FOLDER, f"{release_id}.json", migrate=migrations.baseline)


def save(store: Store, release_id: str, baseline: Baseline) -> None:
    store.write(baseline, FOLDER, f"{release_id}.json")


def predecessors(slot: Slot) -> list[str]:
    """The last good release, and those that served before it, the latest first."""
    earlier = (deploy.release for deploy in reversed(slot.service.history) if not deploy.undone)
    return list(dict.fromkeys(filter(None, [slot.service.last_good, *earlier])))


def latest(store: Store, release_ids: Iterable[str]) -> tuple[str | None, Baseline | None]:
    """The first numbers that any of these has given, and whose they are, with what the first known one offered."""
    first = None
    for release_id in release_ids:
        found = load(store, release_id)
        first = first or found
        if first and found and found.has_numbers:
            return release_id, replace(found, offers=first.offers, features=first.features, task=first.task)
    return None, first


def collect(store: Store, keep: Iterable[str]) -> None:
    """The latest numbers outlive their release."""
    names = paths.names(store.path(FOLDER))
    unused = set(names).difference(f"{release_id}.json" for release_id in keep)
    if unused:
        source, __ = latest(store, predecessors(Slot(store)))
        for name in unused - {f"{source}.json"}:
            durable.remove(store.path(FOLDER, name))


def setup_of(release: Release) -> str:
    """Its environment is left out, which says more of the node than of the answers."""
    server = given(release.server)
    flags = {name: it for name, it in server.args.items() if name not in _PLACES and not os.path.isabs(str(it))}
    model = release.contents.get(contents.MODEL) or server.model
    packs = [pack.digest for pack in release.packs]
    return key([model, release.contents, flags, packs, release.vendors_version, release.locked])


def in_service(slot: Slot) -> Answers | None:
    release = slot.kept_release(slot.service.last_good) if slot.service.last_good == slot.service.release else None
    found = load(slot.store, release.id) if release and release.server else None
    return Answers(setup_of(release), found) if release and found else None


def _edited(release: Release) -> list[RootRecord]:
    return [root for root in release.roots.values() if root["top"] == paths.MODEL and root["files"]]


def model_folder(store: Store, release: Release) -> str | None:
    """Where its server reads the model's files."""
    server, env = given(release.server), {"HOME": store.path("home"), **release.env, **secrets.load(store)}
    return next(filter(None, map(view_of, _edited(release))), None) or numerics.model_folder(
        server.model, server.args, env
    )


def numerics_of(store: Store, release: Release) -> Numerics:
    server, served = given(release.server), model_folder(store, release)
    edits = [root["files"] for root in _edited(release)]
    parts = [release.contents.get(part) for part in (contents.MODEL, "tokenizer", "hf-config-path")]
    known = numerics.of(server.model, parts[0] and key([parts, edits]), server.args, release.platform, served)
    template = release.contents.get("chat-template", known.template)
    # What a pack does to the model is a patch like any other, and makes no new model.
    tokenizer = str(server.args.get("tokenizer") or "")
    deciding = [
        *map(release.numbers.get, ("weights", "config", "tokenizer")),
        not os.path.isabs(tokenizer) and tokenizer,
    ]
    numbers = key([each for each in deciding if each]) if release.numbers else None
    weights = key([deciding[0], *deciding[2:]]) if release.numbers else None
    return replace(
        known, template=template, numbers=numbers, weights=weights, adapters=release.contents.get("lora-modules")
    )


def repetition(asker: Asker) -> str:
    """The name of the probe that sends the short prompts a second time."""
    return "the same request twice" if asker.is_serial else "alone and in a batch"


def prompts() -> dict[str, int]:
    """The fixed ones, each with the number of tokens that it gets."""
    windows = [window.prompt for window in texts.WINDOWS]
    return {**dict.fromkeys(windows, 1), **dict.fromkeys([*texts.SHORT, *windows[::GOING_ON]], TOKENS)}


def take(asker: Asker, own: Baseline, patience: float = 1) -> list[samples.Gap]:
    """Fills `own` as the answers come. The prompts are short, and none begins like another.

    Returns how each short prompt differs from itself the second time.
    """
    if own.task is not Task.GENERATE:
        if own.task is not Task.TRANSCRIBE:
            with asker.probing(VECTORS):
                own.vectors = pooled.take(asker, own.task)
        return []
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
            for count in (TOKENS, 1):
                left = [each for each, tokens in prompts().items() if tokens == count and key(each) not in own.fixed]
                _answer(asker, own, left, count)
    return gaps


def _answer(asker: Asker, own: Baseline, prompts: list[str], tokens: int) -> None:
    """A server in service may be too busy for all of them."""
    step = GROUP if asker.is_serial else len(prompts)
    for at in range(0, len(prompts), step):
        group = prompts[at : at + step]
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
