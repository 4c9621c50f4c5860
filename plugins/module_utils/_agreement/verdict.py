"""Which probes a server gets, against which baseline, and what is kept of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from .._base.errors import given
from .._engine.client import Client
from .._engine.tasks import Task
from .._release.record import Release
from .._slot.records import Intent
from .._slot.slot import Slot
from . import baseline
from .asking import Asker
from .probes import Agreement, Probes, Wanted

# Past 8,192 tokens, where vLLM changes its attention kernel and splits a prefill. A CPU needs seconds for far fewer.
LONGEST, LONGEST_ON_CPU = 9000, 1400


def reach(
    slot: Slot, release: Release, client: Client, card: Mapping[str, Any], task: Task, wanted: Wanted, timeout: float
) -> Agreement | None:
    """None for a release that was good before, and only starts again. One that is in service is asked gently."""
    service, server = slot.service, given(release.server)
    is_new = release.id != service.last_good
    if service.attempt and not (is_new and service.attempt.intent is Intent.DEPLOY):
        return None
    if task is not Task.GENERATE:
        return Agreement(notes=["Not compared: any answers, since it does not generate"])
    old = baseline.load(slot.store, service.last_good)
    asker, known = Asker(client, server.args, timeout), baseline.numerics_of(release, server)
    probes = Probes(asker, known, old, replace(wanted, is_gentle=not is_new))
    has_gpu = release.platform != "cpu"
    longest = LONGEST if has_gpu else LONGEST_ON_CPU
    found = probes.run(min(longest, card.get("max_model_len") or longest), has_gpu)
    last_good = slot.kept_release(service.last_good)
    if probes.own and is_new:
        if old is None and last_good and last_good.server:
            found.notes.append("Not compared with the last good release, whose answers are not known")
        if not found.problems:
            baseline.save(slot.store, release.id, probes.own)
    return found
