"""Compares a server's answers with those of the last good release, and with its own."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

from .._base.errors import FleetError
from .._engine.tasks import Task
from . import baseline, features, pooled, sampler, samples, texts
from .asking import Asker, Broken, Declined, TooLong, Unsuitable
from .baseline import CHAT, CHAT_ODDS, FIXED, ODDS, VECTORS, Baseline, key
from .clients.talk import Subject
from .features import Feature, Features, Finding
from .samples import Gap, Sample

LONG_TOKENS = 28
NAMES = 16  # about so many of them repeat the ledger's names
RECALLED = 3  # so many that are decoded first end a name which stands only in the ledger's middle
PATIENCE = 5  # a long prompt may take so many times a request's timeout
BETTER = 5  # nats: the fixed text is 150 times as likely, which chance alone gives less than once in 150
FEW, FEWEST = 2, 3  # a probe of a few dozen tokens, or of a handful, has so many times the usual limit
STORY_TOKENS = 256  # the most that the cached prefix needs
SHORT_CONTEXT = 512  # tokens, below which not every probe fits
LAST_GOOD = "the last good release"
# Past 8,192 tokens, where vLLM changes its attention kernel and splits a prefill. A CPU needs seconds for far fewer.
LONGEST, LONGEST_ON_CPU = 9000, 1400
_TASK_FLAGS = ("task", "runner", "convert")  # which put a model to another use
LONG = "a long prompt"
IF_MEANT = "If that is meant, deploy with vllm_expect_change=true."


@dataclass(frozen=True)
class Wanted:
    expect_change: bool = False
    limit: Optional[float] = None
    ledger_lines: int = 0  # of a reference's long prompt


@dataclass
class Agreement:
    sizes: Dict[str, float] = field(default_factory=dict)  # by probe
    limit: Optional[float] = None
    works: List[str] = field(default_factory=list)  # the features that were shown
    not_shown: List[str] = field(default_factory=list)
    matches: List[str] = field(default_factory=list)  # whose answers
    notes: List[str] = field(default_factory=list)  # what differs and is accepted, and what was not compared
    problems: List[str] = field(default_factory=list)
    seconds: Dict[str, float] = field(default_factory=dict)  # by step

    @property
    def sentences(self) -> list[str]:
        """For the report."""
        lists = {"Works for clients": self.works, "Could not be shown": self.not_shown}
        said = [f"{what}: {', '.join(names)}" for what, names in lists.items() if names]
        if self.matches:
            said.append(f"Its answers match those of {' and of '.join(self.matches)}")
        elif self.sizes and FIXED not in self.sizes and VECTORS not in self.sizes:
            said.append("It answers alike when asked again, and had no earlier release or reference to match")
        return said + self.notes


class Step(NamedTuple):
    name: str
    run: Callable[[], None]


class Difference(NamedTuple):
    """Between two baselines, in one probe."""

    probe: str
    size: float
    limit: float
    extent: str
    where: Callable[[tuple[str, str]], str]  # takes the names of the two sides

    @property
    def is_too_large(self) -> bool:
        return self.size > self.limit

    def __str__(self) -> str:
        return f"{self.size:g} over {self.extent}, and the limit is {self.limit:.2g}"


def _difference(probe: str, gaps: Sequence[Gap], limit: float) -> Difference:
    return Difference(
        probe, float(f"{samples.size(gaps):.2g}"), limit, f"{len(gaps)} tokens", partial(samples.parting, gaps)
    )


def differences(old: Baseline, own: Baseline, limit: float) -> Iterator[Difference]:
    """In each probe that both have answered."""
    is_partial = 2 * len(old.fixed.keys() & own.fixed.keys()) < max(len(old.fixed), len(own.fixed))  # one was too busy
    parts = [(FIXED, old.fixed, own.fixed, FEW if is_partial else 1), (CHAT, old.chat, own.chat, FEW)]
    parts.append((LONG, old.long, own.long, FEW))
    if old.numerics.adapters == own.numerics.adapters:
        parts += [
            (f"the adapter {name}", old.adapters.get(name, {}), now, FEWEST) for name, now in own.adapters.items()
        ]
    for probe, before, now, factor in parts:
        gaps = [gap for prompt in before if prompt in now for gap in samples.gaps(before[prompt], now[prompt])]
        if gaps:
            yield _difference(probe, gaps, limit * factor)
    if old.vectors.keys() & own.vectors.keys():
        size, text = pooled.distance(old.vectors, own.vectors)

        def where(names: tuple[str, str]) -> str:
            sides = (f"\n  {name} gives {each.vectors[text][:6]}" for name, each in zip(names, (old, own)))
            return f"For {text!r}:{''.join(sides)}"

        yield Difference(VECTORS, float(f"{size:.2g}"), limit, f"{2 * len(texts.PAIRS)} texts", where)


class Probes:
    def __init__(
        self, asker: Asker, subject: Subject, old: Baseline | None, wanted: Wanted | None, against: str = LAST_GOOD
    ) -> None:
        """`against` says whose numbers `old` has. Without `wanted` nothing is compared, and only features are tried."""
        self.asker, self.subject, self.known, self.old, self.against = asker, subject, subject.known, old, against
        self.wanted, self.compares, self.is_gentle = wanted or Wanted(), wanted is not None, subject.is_in_service
        asker.is_serial = asker.is_serial or self.is_gentle
        self.changes = self.known.changes_since(old.numerics) if old else []
        if old and "model" not in self.changes:  # of two dtypes or quantisations, the coarser one counts
            before = old.numerics if self.changes else replace(self.known, cache=old.numerics.cache)
            usual = max(self.known.limit(old.noise), before.limit(old.noise))
        else:
            usual = self.known.limit(0)
        self.limit = self.wanted.limit or usual
        self.found = Agreement(limit=self.limit if wanted else None)
        self.own = Baseline(self.known, task=subject.task, offers=asker.offers)

    def resume(self, found: Agreement, own: Baseline) -> None:
        """With what an earlier call's steps have left."""
        self.found, self.own, self.asker.offers = found, own, own.offers

    def steps(self) -> list[Step]:
        """One that raises FleetError is the last, since the others would only wait for the same dead engine."""
        steps = [Step("answers to fixed texts", self._fixed)] if self.compares else []
        if self.compares and self.subject.task is Task.GENERATE and not self.is_gentle:
            steps += [
                Step(name, partial(self._probe, name, run))
                for name, run in (
                    ("decoding and prefill", self._short_context),
                    ("a cached prefix", self._cached_prefix),
                    ("sampling", lambda: self.found.problems.extend(sampler.problems(self.asker))),
                    ("a long context", self._long_context),
                )
            ]
        return [*steps, Step("what clients see", self._conclude)]

    def run(self) -> Agreement:
        try:
            for step in self.steps():
                step.run()
        except FleetError as error:
            self.found.problems.insert(0, str(error))
        return self.found

    @property
    def _longest(self) -> int:
        """In tokens."""
        longest = LONGEST if self.subject.has_gpu else LONGEST_ON_CPU
        return int(min(longest, self.subject.card.get("max_model_len") or longest))

    @property
    def _is_free_to_change(self) -> bool:
        return self.wanted.expect_change or "model" in self.changes

    def _fixed(self) -> None:
        old, task = self.old, self.subject.task
        had_a_use = old and (old.offers.get(ODDS) or old.vectors)
        is_meant = self._is_free_to_change or any(map(self.asker.flags.get, _TASK_FLAGS))
        if old and had_a_use and old.task is not task and not is_meant:
            self.found.problems.append(
                f"The server does not {old.task.value}, as the last good release did with this model: it can "
                f"{task.value}.\n{IF_MEANT}"
            )
        twice = baseline.take(self.asker, self.own)
        if twice:
            sides = ("first, it", "then, it") if self.asker.is_serial else ("alone, it", "in a batch, it")
            self._against_itself(baseline.repetition(self.asker), twice, sides)
        self._greedy(list(self.own.fixed.values()))
        self._judge_refusals()

    def _probe(self, name: str, run: Callable[[], None]) -> None:
        try:
            if self.own.offers.get(FIXED):
                with self.asker.probing(name):
                    run()
        except Unsuitable as error:
            self.found.notes.append(f"Not compared: {name}, since {error}")
        self._judge_refusals()

    def _conclude(self) -> None:
        if self.found.problems:  # the features would only repeat them
            return self._against_old()
        trial, before = Features(self.asker, self.subject), self.old.features if self.old else {}
        findings = trial.attempt(before)
        self.own.adapters = trial.talk.adapters
        self._against_old()
        for feature, finding in findings.items():
            self._judge_feature(feature, finding, before.get(feature.name))

    def _judge_feature(self, feature: Feature, finding: Finding, was: str | None) -> None:
        failed, (state, said, may_be_meant, is_news) = f"Check {feature.check} failed, on {feature.name}", finding
        is_base_model = "weights" in self.changes and not (self.known.has_template or self.own.offers.get(CHAT))
        is_owed = was in features.WERE_RIGHT and not (self._is_free_to_change or is_base_model)
        is_fading = is_owed and state in (features.PARTLY, features.NOT_SHOWN)
        self.own.features[feature.name] = features.RIGHT_BEFORE if is_fading else state
        was_firm = was == features.RIGHT or not self.is_gentle  # in service, it only has to do what its deploy showed
        is_due = is_owed and was_firm and self.compares and not may_be_meant
        if state == features.WRONG and (was == features.WRONG or (may_be_meant and self.wanted.expect_change)):
            self.found.notes.append(f"Wrong, {'as before' if was == state else 'as expected'}: {feature.name}")
        elif state == features.WRONG:
            way_on = IF_MEANT if may_be_meant else f"To serve it as it is, add -{feature.check} to vllm_checks."
            self.found.problems.append(f"{failed}: {said}.\n{way_on}")
        elif state == features.NOT_SHOWN and is_due:
            who = LAST_GOOD if was == features.RIGHT else "an earlier release"
            self.found.problems.append(f"{failed}, which {who} got right: {said}.\n{IF_MEANT}")
        elif state == features.NOT_SHOWN:
            self.found.not_shown.append(f"{feature.name} ({said})" if is_news else feature.name)
        elif not feature.is_detail:
            self.found.works.append(feature.name)

    def _judge_refusals(self) -> None:
        while self.asker.refusals:
            name = next(iter(self.asker.refusals))
            self._judge_refusal(name, self.asker.refusals.pop(name))

    def _judge_refusal(self, name: str, refusal: Declined) -> None:
        """What the last good release could do, this one must do."""
        could = self.old.offers.get(name) if self.old else None
        is_new_model = "model" in self.changes or "weights" in self.changes
        may_be_meant = name != CHAT and not isinstance(refusal, Broken)
        is_kept_short = "max-model-len" in self.asker.flags and self._longest < SHORT_CONTEXT
        if isinstance(refusal, TooLong) and (is_kept_short or not could):
            is_due = False
        elif name == CHAT and is_new_model:
            is_due = self.known.has_template
        elif name == CHAT_ODDS and is_new_model:
            is_due = False
        elif could is None and not self.is_gentle:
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
            why = "max_model_len is too small for it" if isinstance(refusal, TooLong) else refusal
            self.found.notes.append(f"Not compared: {'any answers' if name == ODDS else name}, since {why}")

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

    def _cached_prefix(self) -> None:
        if self._longest < STORY_TOKENS:
            raise Unsuitable("it takes too few tokens")
        cold, cached = (self.asker.complete([texts.STORY], baseline.TOKENS)[0] for __ in range(2))
        factor = 2 * FEW if self.known.quantisation else FEW  # activations may be scaled by what is computed together
        self._against_itself("a cached prefix", list(samples.gaps(cold, cached)), ("cold, it", "cached, it"), factor)

    def _short_context(self) -> None:
        gaps: list[Gap] = []
        for window in texts.ENGLISH[:: baseline.GOING_ON]:
            decoded = self.own.fixed[key(window.prompt)]
            gaps += self._as_prefill(window.prompt, decoded, _rereadable(decoded)[-1:])
        if not gaps:
            raise Unsuitable("its answers cannot be sent back as the same tokens")
        self._against_itself("decoding and prefill at a short context", gaps, ("prefill", "decoding"))

    def _long_context(self) -> None:
        recalled = RECALLED if self.subject.has_gpu else 0
        lines = texts.ledger_lines(self.asker.count, self._longest - LONG_TOKENS)
        if lines is None:
            raise Unsuitable("it does not count tokens, or takes too few")
        prompt, self.own.ledger_lines = texts.ledger(lines), lines
        (decoded,) = self.asker.complete([prompt], LONG_TOKENS, PATIENCE)
        length, self.own.long[key(prompt)] = self.asker.prompt_tokens, decoded
        if 0 < self.wanted.ledger_lines < lines:
            shorter = texts.ledger(self.wanted.ledger_lines)
            (self.own.long[key(shorter)],) = self.asker.complete([shorter], LONG_TOKENS, PATIENCE)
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

    def _against_itself(self, name: str, gaps: Sequence[Gap], sides: tuple[str, str], factor: float = FEW) -> None:
        found = _difference(name, gaps, self.limit * factor)
        self.found.sizes[name] = found.size
        if found.is_too_large:
            self.found.problems.append(
                f"The probe '{name}' failed: the server disagrees with itself by {found}.\n{found.where(sides)}\n"
                "If it is meant to approximate, raise vllm_agreement_limit, or set vllm_agreement to false."
            )

    def _against_old(self) -> None:
        old, own = self.old, self.own
        if not (self.compares and old and old.has_numbers and own.has_numbers and old.task is own.task):
            return
        found, differing = list(differences(old, own, self.limit)), []
        self.found.sizes.update((each.probe, each.size) for each in found)
        for name, before in ((FIXED, old.fixed), (CHAT, old.chat), (LONG, {} if self.is_gentle else old.long)):
            if before and name not in self.found.sizes:
                self.found.notes.append(f"Not compared with {self.against}: {name}")
        excuse, damage = self._excuse(old, own), self._damage(old, own)
        for each in (each for each in found if each.is_too_large):
            where = each.where((self.against, "this one"))
            if damage:
                self.found.problems.append(f"The probe '{each.probe}' failed: {damage}.\n{where}\n{IF_MEANT}")
                return
            if excuse or (each.probe == CHAT and own.numerics.prompts_otherwise(old.numerics)):
                differing.append(f"{each.size:g} on {each.probe}")
            else:
                self.found.problems.append(
                    f"The probe '{each.probe}' failed: the answers differ from {self.against}'s by {each}.\n{where}\n"
                    "If they are meant to change, deploy with vllm_expect_change=true."
                )
        if differing:
            self.found.notes.append(f"The answers differ by {', '.join(differing)} ({excuse or 'new chat template'})")
        elif found and not any(each.is_too_large for each in found):
            self.found.matches.append("this release when it was deployed" if self.is_gentle else self.against)

    def _damage(self, old: Baseline, own: Baseline) -> str | None:
        """New weights may answer otherwise, but not much worse."""
        if "weights" not in self.changes or self._is_free_to_change:
            return None
        if own.vectors:
            before, now = (pooled.matched(each.vectors, own.task) or 0 for each in (old, own))
            pairs = f"{now} of {len(texts.PAIRS)} pairs of texts that mean the same, and the old ones {before}"
            return f"the new weights find {pairs}" if 2 * now < before else None
        sequels = {key(window.prompt): window.sequel for window in texts.WINDOWS}
        common = sequels.keys() & old.fixed.keys() & own.fixed.keys()
        lost = samples.loss((old.fixed[name], own.fixed[name], sequels[name]) for name in common)
        limit = samples.WEIGHTS_LOSS
        worse = f"the new weights predict real text worse by {lost:.2g} nats a token, and the limit is {limit:g}"
        return worse if lost > limit else None

    def _excuse(self, old: Baseline, own: Baseline) -> str | None:
        for change in ("model", "weights"):
            if change in self.changes:
                return f"new {change}"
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
