"""Which probes a server gets, against which baseline, and what is kept of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from .._base.errors import given
from .._engine.tasks import Task
from .._records.release import Release
from .._records.service import Intent
from .._slot.slot import Slot
from . import baseline
from .asking import Asker
from .probes import LAST_GOOD, Agreement, Probes, Wanted

# Past 8,192 tokens, where vLLM changes its attention kernel and splits a prefill. A CPU needs seconds for far fewer.
LONGEST, LONGEST_ON_CPU = 9000, 1400
_TASK_FLAGS = ("task", "runner", "convert")  # which put a model to another use


def is_on_trial(slot: Slot, release: Release) -> bool:
    """Whether it is a new release. Any other is in service, or was good before and only starts again."""
    attempt = slot.service.attempt
    return release.id != slot.service.last_good and (attempt is None or attempt.intent is Intent.DEPLOY)


def reach(
    slot: Slot, release: Release, asker: Asker, card: Mapping[str, Any], task: Task, wanted: Wanted
) -> Agreement | None:
    """None for a release that only starts again. One that is in service is asked gently."""
    service, server, is_new = slot.service, given(release.server), is_on_trial(slot, release)
    if service.attempt and not is_new:
        return None
    source, old = baseline.reference(slot, baseline.predecessors(slot) if is_new else [release.id])
    known = baseline.numerics_of(slot.store, release)
    if task is not Task.GENERATE:
        is_meant = wanted.expect_change or any(map(server.args.get, _TASK_FLAGS))
        if old and old.offers.get(baseline.ODDS) and not (is_meant or "model" in known.changes_since(old.numerics)):
            lost = f"The server does not generate, as the last good release did with this model: it can {task.value}."
            return Agreement(problems=[f"{lost}\nIf that is meant, deploy with vllm_expect_change=true."])
        return Agreement(notes=["Not compared: any answers, since it does not generate"])
    against = LAST_GOOD if source in (None, service.last_good) else f"the earlier release {source}"
    probes = Probes(asker, known, old, replace(wanted, is_gentle=not is_new), against)
    has_gpu = release.platform != "cpu"
    longest = LONGEST if has_gpu else LONGEST_ON_CPU
    found = probes.run(min(longest, card.get("max_model_len") or longest), has_gpu)
    if is_new and not found.problems:
        last_good = slot.kept_release(service.last_good)
        if probes.own.fixed and source is None and last_good and last_good.server:
            found.notes.append("Not compared with the last good release, whose answers are not known")
        baseline.save(slot.store, release.id, probes.own)
    return found
