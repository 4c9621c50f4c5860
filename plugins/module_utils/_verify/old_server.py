"""Asks the server in service what is not known of its release, just before it stops."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any, Mapping

from .._base import ports, processes
from .._base.blanking import Blanker
from .._base.errors import FleetError
from .._engine import progress, tasks
from .._engine.client import Client, NoAnswer, Refused
from .._engine.traits import API_KEY
from .._records.calls import Inquiry
from .._records.release import Release, Server
from .._slot import secrets
from .._slot.slot import Slot
from . import baseline, load, numerics
from .asking import Asker, Busy
from .baseline import Baseline
from .clients.talk import Subject
from .features import NOT_SHOWN, Features
from .numerics import Numerics


def ask(slot: Slot, old: Release, server: Server, key: str | None, new: Release, inquiry: Inquiry) -> None:
    """Keeps what comes in time. A server that works and cannot be asked is not replaced unseen."""
    store, client = slot.store, Client(server, key)
    own = baseline.load(store, old.id)
    checks = [each["name"] for each in new.checks if each.get("feature")]
    lines = load.unknown(inquiry.lines, own.load if own else {})
    if own and (own.features or not checks) and not lines:
        return
    work = _work_done(client)
    try:
        card = client.model_card(inquiry.timeout / 4)
        client.model = card["id"]
        flags, env = (server.args, {}) if server.argv else _in_use(server)

        def asker() -> Asker:
            return Asker(client, flags or {}, inquiry.timeout, time.monotonic() + inquiry.timeout, is_serial=True)

        if own is None:
            known = (
                baseline.numerics_of(store, old) if server.argv else _numerics_by_hand(card, flags, env, old.platform)
            )
            first = asker()
            own = Baseline(known, offers=first.offers, task=tasks.detect(client, inquiry.timeout / 4))
            baseline.take(first, own, patience=0.25)  # a hung server should not keep its successor waiting
    except FleetError as error:
        if not (own and own.has_numbers):
            is_busy = _is_due_to(error, NoAnswer) and _work_done(client) not in (None, work)
            if (
                (is_busy or _is_due_to(error, Busy, Refused))
                and not inquiry.expect_change
                and _is_needed(slot, old, new)
            ):
                _refuse(Blanker(*secrets.known(store), {API_KEY: key or ""})(str(error).rpartition("\n")[2])[:300])
            return
    else:
        with suppress(FleetError):  # which leaves the new release to be judged by itself
            if not own.features and flags is not None:
                folder = baseline.model_folder(store, old) if server.argv else own.numerics.model
                files = numerics.read_checkpoint(folder, flags)
                subject = Subject(own.numerics, files, card, own.task, checks, is_in_service=True)
                found = Features(asker(), subject).attempt({})
                own.features = {each.name: it.state for each, it in found.items() if it.state != NOT_SHOWN}
            load.ask_gently(asker(), lines, own.load)
    baseline.save(store, old.id, own)


def _work_done(client: Client) -> list[str] | None:
    with suppress(NoAnswer):
        return progress.COUNTERS.findall(str(client.send({"path": "/metrics"}, 2)["body"]))
    return None


def _is_due_to(error: FleetError, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in (error, error.__cause__))


def _is_needed(slot: Slot, old: Release, new: Release) -> bool:
    """Not if an earlier release's answers will do, or the model is another one anyway."""
    if baseline.latest(slot.store, baseline.predecessors(slot))[0]:
        return False
    if not (old.server and old.server.argv):
        return True
    now, before = (baseline.numerics_of(slot.store, each) for each in (new, old))
    return "model" not in now.changes_since(before)


def _refuse(why: str) -> None:
    raise FleetError(
        f"The old server's answers could not be recorded, so nothing was stopped: {why.rstrip('.')}.\n"
        "If it is busy, raise vllm_request_timeout. To go on without comparing the new release with it, deploy with "
        "vllm_expect_change=true."
    )


def _in_use(server: Server) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """A hand-started server's flags, each with the next word, and its environment, if they can be read."""
    for process in ports.holders(server.host, server.port):
        line, block = (processes.read(process.pid, name).decode(errors="replace") for name in ("cmdline", "environ"))
        words = [part for word in line.split("\0") for part in (word.split("=", 1) if word[:1] == "-" else [word])]
        if "vllm" in line and "--config" not in words:
            pairs = ((name.replace("_", "-"), value) for name, value in zip(words, [*words[1:], ""]) if name[:1] == "-")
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
