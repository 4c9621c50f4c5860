"""Compares a server's answers with those of the last good release, and with its own."""

from __future__ import annotations

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence

from .._base.errors import FleetError, given
from .._engine.tasks import Task
from .._records.release import Release
from .._slot.slot import Slot
from . import baseline, checks, sampler, samples, texts
from .asking import Asker, Broken, Declined, Unsuitable
from .baseline import CHAT, CHAT_ODDS, ODDS, Baseline, key
from .numerics import Numerics
from .samples import Gap, Sample

LONG_TOKENS = 28
NAMES = 16  # about so many of them repeat the ledger's names
RECALLED = 3  # so many that are decoded first end a name which stands only in the ledger's middle
PATIENCE = 5  # a long prompt may take so many times a request's timeout
BETTER = 5  # nats: the fixed text is 150 times as likely, which chance alone gives less than once in 150
FEW, FEWEST = 2, 3  # a probe of a few dozen tokens, or of a handful, has so many times the usual limit
STORY_TOKENS = 256  # the most that the cached prefix needs
LAST_GOOD = "the last good release"
# Past 8,192 tokens, where vLLM changes its attention kernel and splits a prefill. A CPU needs seconds for far fewer.
LONGEST, LONGEST_ON_CPU = 9000, 1400
_TASK_FLAGS = ("task", "runner", "convert")  # which put a model to another use


@dataclass(frozen=True)
class Wanted:
    expect_change: bool = False
    limit: Optional[float] = None
    is_gentle: bool = False  # for a server in service, which gets no batch, long prompt or cached prefix


@dataclass
class Agreement:
    sizes: Dict[str, float] = field(default_factory=dict)  # by probe
    limit: Optional[float] = None
    agrees_with: str = ""
    notes: List[str] = field(default_factory=list)  # what differs and is accepted, and what was not compared
    problems: List[str] = field(default_factory=list)


class Probes:
    def __init__(
        self, asker: Asker, known: Numerics, old: Baseline | None, wanted: Wanted, against: str = LAST_GOOD
    ) -> None:
        """`against` says whose numbers `old` has."""
        self.asker, self.known, self.old, self.wanted, self.against = asker, known, old, wanted, against
        asker.is_serial = asker.is_serial or wanted.is_gentle
        self.changes = known.changes_since(old.numerics) if old else []
        if old and "model" not in self.changes:  # of two dtypes or quantisations, the coarser one counts
            before = old.numerics if self.changes else replace(known, cache=old.numerics.cache)
            usual = max(known.limit(old.noise), before.limit(old.noise))
        else:
            usual = known.limit(0)
        self.limit = wanted.limit or usual
        self.found = Agreement(limit=self.limit)
        self.own = Baseline(known, offers=asker.offers)

    def run(self, longest: int, has_gpu: bool = False) -> Agreement:
        """`longest` is the number of tokens that the long context may have."""
        try:
            twice = baseline.take(self.asker, self.own)
            if twice:
                sides = ("first, it", "then, it") if self.asker.is_serial else ("alone, it", "in a batch, it")
                self._against_itself(baseline.repetition(self.asker), twice, sides)
            self._greedy(list(self.own.fixed.values()))
            if self.own.offers.get(baseline.FIXED) and not self.wanted.is_gentle:
                self._out_of_service(longest, has_gpu)
        except FleetError as error:  # what follows would only wait for the same dead engine
            self.found.problems.insert(0, str(error))
            return self.found
        for name, refusal in self.asker.refusals.items():
            self._judge_refusal(name, refusal)
        if self.own.fixed:
            self.found.agrees_with = "itself"
        if self.own.fixed and self.old and self.old.fixed:
            self._against_old(self.old, self.own)
        return self.found

    def _out_of_service(self, longest: int, has_gpu: bool) -> None:
        with self._probing("decoding and prefill"):
            self._short_context(self.own)
        with self._probing("a cached prefix"):
            if longest < STORY_TOKENS:
                raise Unsuitable("it takes too few tokens")
            cold, cached = (self.asker.complete([texts.STORY], baseline.TOKENS)[0] for __ in range(2))
            self._against_itself("a cached prefix", list(samples.gaps(cold, cached)), ("cold, it", "cached, it"))
        with self._probing("sampling"):
            self.found.problems += sampler.problems(self.asker)
        with self._probing("a long context"):
            self._long_context(longest, RECALLED if has_gpu else 0)

    @contextmanager
    def _probing(self, name: str) -> Iterator[None]:
        try:
            with self.asker.probing(name):
                yield
        except Unsuitable as error:
            self.found.notes.append(f"Not compared: {name}, since {error}")

    def _judge_refusal(self, name: str, refusal: Declined) -> None:
        """What the last good release could do, this one must do."""
        could = self.old.offers.get(name) if self.old else None
        is_new_model = "model" in self.changes
        may_be_meant = name != CHAT and not isinstance(refusal, Broken)
        if name == CHAT and is_new_model:
            is_due = self.known.has_template
        elif name == CHAT_ODDS and is_new_model:
            is_due = False
        elif could is None and not self.wanted.is_gentle:
            is_due = self.known.has_template if name == CHAT else name not in (ODDS, CHAT_ODDS) or not may_be_meant
        else:
            is_due = bool(could)
        if is_due and not (may_be_meant and self.wanted.expect_change):
            which = "that the last good release answered" if could else "that it should answer"
            way_on = "vllm_expect_change=true" if may_be_meant else "vllm_agreement=false"
            self.found.problems.append(
                f"The probe '{name}' failed: the server refuses a request {which}: {refusal}.\n"
                f"If that is meant, deploy once with {way_on}."
            )
        elif name != CHAT or could:  # a base model has no template
            self.found.notes.append(f"Not compared: {'any answers' if name == ODDS else name}, since {refusal}")

    def _greedy(self, found: Sequence[Sample]) -> None:
        """A server's penalties may lower a token that it has generated, and do not show in what it reports."""
        for sample in found:
            for at, (token, top) in enumerate(zip(sample.tokens, sample.tops)):
                best = max(top, key=top.__getitem__)
                is_plain = samples.is_plain(token) and best not in sample.tokens[:at]
                if is_plain and top.get(token, math.inf) < top[best] - sampler.SLACK:
                    self.found.problems.append(
                        f"The probe 'sampling at temperature 0' failed: continuing {sample.prompt[-70:]!r}, the server "
                        f"chose {token!r} ({math.exp(top[token]):.1%}) over {best!r} ({math.exp(top[best]):.1%})."
                    )
                    return

    def _short_context(self, own: Baseline) -> None:
        gaps: list[Gap] = []
        for window in texts.ENGLISH[:: baseline.GOING_ON]:
            decoded = own.fixed[key(window.prompt)]
            gaps += self._as_prefill(window.prompt, decoded, _rereadable(decoded)[-1:])
        if not gaps:
            raise Unsuitable("its answers cannot be sent back as the same tokens")
        self._against_itself("decoding and prefill at a short context", gaps, ("prefill", "decoding"))

    def _long_context(self, longest: int, recalled: int) -> None:
        lines = texts.ledger_lines(self.asker.count, longest - LONG_TOKENS)
        if lines is None:
            raise Unsuitable("it does not count tokens, or takes too few")
        prompt = texts.ledger(lines)
        (decoded,) = self.asker.complete([prompt], LONG_TOKENS, PATIENCE)
        length, self.own.long[key(prompt)] = self.asker.prompt_tokens, decoded
        if len(decoded.tokens) < LONG_TOKENS:
            raise Unsuitable("it ends its answer early")
        # Decoding that has lost the middle may be sure of a wrong name, and agree with prefill on all that follows.
        gaps = list(self._as_prefill(prompt, decoded, range(1, 1 + recalled), length))
        # Each token costs a prefill. So take the one of which decoding was least sure: in the names, and after them.
        for part in (range(1 + recalled, NAMES), range(NAMES, LONG_TOKENS)):
            places = sorted(part, key=lambda at: max(decoded.tops[at].values()))[:3]
            gaps += itertools.islice(self._as_prefill(prompt, decoded, places, length), 1)
        if not gaps:
            raise Unsuitable("its answers cannot be sent back as the same tokens")
        name = "decoding and prefill at a long context"
        self._against_itself(name, gaps, ("prefill", "decoding"), FEWEST)

    def _as_prefill(self, prompt: str, decoded: Sample, places: Sequence[int], length: int = 0) -> Iterator[Gap]:
        """What prefill says where `decoded` has what decoding said. `length` is the prompt's, in tokens."""
        for at in places:
            if all(samples.is_plain(token) and not token.startswith("token_id:") for token in decoded.tokens[:at]):
                context = prompt + "".join(decoded.tokens[:at])
                (again,) = self.asker.complete([context], 1, PATIENCE)
                if not length or self.asker.prompt_tokens == length + at:
                    yield from samples.gaps(again, Sample("", decoded.tokens[at:], decoded.tops[at:]))

    def _exceeds(self, name: str, gaps: Sequence[Gap], factor: float) -> str | None:
        self.found.sizes[name] = size = float(f"{samples.size(gaps):.2g}")
        limit = self.limit * factor
        return f"{size:g} over {len(gaps)} tokens, and the limit is {limit:.2g}" if size > limit else None

    def _against_itself(self, name: str, gaps: Sequence[Gap], sides: tuple[str, str], factor: float = FEW) -> None:
        by = self._exceeds(name, gaps, factor)
        if by:
            self.found.problems.append(
                f"The probe '{name}' failed: the server disagrees with itself by {by}.\n"
                f"{samples.parting(gaps, sides)}\n"
                "If it is meant to approximate, raise vllm_agreement_limit, or set vllm_agreement to false."
            )

    def _against_old(self, old: Baseline, own: Baseline) -> None:
        excuse, differing = self._excuse(old, own), []
        is_partial = len(old.fixed) < len(own.fixed) / 2  # its server was too busy for all of them
        for name, before, now, factor in (
            ("fixed prompts", old.fixed, own.fixed, FEW if is_partial else 1),
            ("a chat", old.chat, own.chat, FEW),
            ("a long prompt", old.long, own.long, FEW),
        ):
            gaps = [gap for prompt in before if prompt in now for gap in samples.gaps(before[prompt], now[prompt])]
            if not gaps and before and not (self.wanted.is_gentle and before is old.long):
                self.found.notes.append(f"Not compared with {self.against}: {name}")
            by = self._exceeds(name, gaps, factor) if gaps else None
            is_new_template = before is old.chat and own.numerics.prompts_otherwise(old.numerics)
            if by and (excuse or is_new_template):
                differing.append(f"{self.found.sizes[name]:g} on {name}")
            elif by:
                self.found.problems.append(
                    f"The probe '{name}' failed: the answers differ from {self.against}'s by {by}.\n"
                    f"{samples.parting(gaps, (self.against, 'this one'))}\n"
                    "If they are meant to change, deploy with vllm_expect_change=true."
                )
        if differing:
            self.found.notes.append(f"The answers differ by {', '.join(differing)} ({excuse or 'new chat template'})")
        elif "fixed prompts" in self.found.sizes:
            self.found.agrees_with = "its baseline" if self.wanted.is_gentle else self.against

    def _excuse(self, old: Baseline, own: Baseline) -> str | None:
        if "model" in self.changes:
            return "new model"
        if self.wanted.expect_change:
            return "vllm_expect_change"
        sequels = {key(window.prompt): window.sequel for window in texts.WINDOWS}
        sequels.update(dict.fromkeys(own.long, texts.LEDGER_SEQUEL))
        before, now = {**old.fixed, **old.long}, {**own.fixed, **own.long}
        gain = sum(samples.gain(before[name], now[name], sequels[name]) for name in {*sequels} & {*before} & {*now})
        return "it predicts the fixed text better" if gain > BETTER else None


def _rereadable(sample: Sample) -> list[int]:
    """The places up to which the tokens are whole words and lone marks, which are read back as they were written."""
    places, before = [], "a"
    for at, token in enumerate(sample.tokens[:-1], 1):
        is_word = token[:1] == " " and token[1:].isalpha()
        if not (token.isascii() and (is_word or (token in (",", ".") and before.strip().isalpha()))):
            break
        places.append(at)
        before = token
    return places


def reach(
    slot: Slot, release: Release, asker: Asker, card: Mapping[str, Any], task: Task, wanted: Wanted
) -> Agreement | None:
    """None for a release that only starts again. One that is in service is asked gently."""
    service, server, is_new = slot.service, given(release.server), checks.is_on_trial(slot, release)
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
