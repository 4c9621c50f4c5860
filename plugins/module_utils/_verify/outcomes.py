"""How the requests of vllm_load's file ended, and whether a new release ends them worse. No client's text is kept."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Optional

from .._base.json_text import parsed
from .._engine.client import Answer
from . import replies

CHANCE = 1e-3  # that two equal releases differ so one-sidedly
MOST_RETRIED, RETRIES = 8, 5
SHARE = 0.1  # of the requests that showed something, which may lose it by chance
FAR, FEW_TOKENS = 4, 32


@dataclass(frozen=True)
class Outcome:
    has_ended: bool = False  # by itself
    has_call: bool = False
    fits: bool = False  # its calls fit their schemas, or its answer fits the request's
    prompt_tokens: Optional[int] = None
    tokens: Optional[int] = None
    refusal: Optional[int] = None  # its status, if the request itself was at fault


class Pair(NamedTuple):
    """One request's."""

    number: int  # of its line
    is_greedy: bool
    old: Outcome
    new: Outcome
    again: Callable[[], Outcome]  # asks the new release, with sampling


class Aspect(NamedTuple):
    lost: str
    applies: Callable[[Outcome], bool]  # to the earlier outcome
    is_lost: Callable[[Outcome, Outcome], bool]


def _tokens(outcome: Outcome) -> int:
    return outcome.tokens or 0


ASPECTS = (
    Aspect("no longer call a tool", lambda old: old.has_call, lambda old, new: not new.has_call),
    Aspect("no longer fit their schema", lambda old: old.fits, lambda old, new: not new.fits),
    Aspect(
        "no longer end by themselves",
        lambda old: old.has_ended,
        lambda old, new: not new.has_ended and _tokens(new) >= 2 * _tokens(old),
    ),
    Aspect(
        "get far shorter answers",
        lambda old: _tokens(old) >= FEW_TOKENS,
        lambda old, new: FAR * _tokens(new) < _tokens(old),
    ),
    Aspect(
        "get far longer answers",
        lambda old: bool(old.tokens),
        lambda old, new: _tokens(new) > max(FAR * _tokens(old), FEW_TOKENS),
    ),
)


def of(body: Mapping[str, Any], answer: Answer) -> Outcome:
    try:
        reply = replies.read(answer)
    except ValueError:  # as from a route that does not generate
        usage = answer["body"].get("usage") if isinstance(answer["body"], dict) else None
        return Outcome(prompt_tokens=(usage or {}).get("prompt_tokens"))
    shape = body.get("response_format")
    wanted = shape.get("json_schema") if isinstance(shape, dict) else None
    schema = wanted.get("schema") if isinstance(wanted, dict) else None
    is_shaped = bool(schema) and reply.has_ended and replies.fits(parsed(reply.content), schema)
    fits = is_shaped or replies.calls_fit(reply, body.get("tools"))
    return Outcome(reply.has_ended, bool(reply.calls), fits, reply.prompt_tokens, reply.tokens)


def differences(pairs: list[Pair], has_same_prompts: bool) -> Iterator[str]:
    """Answers are drawn by chance, and tip over by roundings. So one request's loss counts only if it is for good."""
    counted = [each for each in pairs if each.old.prompt_tokens and each.old.prompt_tokens != each.new.prompt_tokens]
    if counted and has_same_prompts:
        yield _said(counted, len(pairs), "have another number of tokens in their prompt")
    for aspect in ASPECTS:
        had = [each for each in pairs if aspect.applies(each.old)]
        lost = [each for each in had if aspect.is_lost(each.old, each.new)]
        gained = sum(aspect.applies(each.new) and aspect.is_lost(each.new, each.old) for each in pairs)
        if lost and (_is_one_sided(len(lost), gained) or _is_for_good(aspect, lost, len(had), gained)):
            yield _said(lost, len(had), aspect.lost)
            return  # the others mostly follow from it


def _is_one_sided(lost: int, gained: int) -> bool:
    total = lost + gained
    return bool(sum(math.comb(total, hits) for hits in range(gained + 1)) / 2**total < CHANCE)


def _is_for_good(aspect: Aspect, lost: list[Pair], had: int, gained: int) -> bool:
    needed = max(SHARE * had, gained + 1)
    if min(len(lost), MOST_RETRIED) < needed:
        return False
    stay = [
        each for each in lost[:MOST_RETRIED] if all(aspect.is_lost(each.old, each.again()) for __ in range(RETRIES))
    ]
    return sum(3 if each.is_greedy else 1 for each in stay) >= 3 * needed  # a drawn answer may have been a lucky one


def _said(pairs: list[Pair], total: int, what: str) -> str:
    first = pairs[0]
    return (
        f"{len(pairs)} of {total} requests {what}. Line {first.number} had {_described(first.old)} from the last good "
        f"release, and now has {_described(first.new)}."
    )


def _described(outcome: Outcome) -> str:
    call = (", with a call that fits" if outcome.fits else ", with a call that does not fit") * outcome.has_call
    ending = "ended by themselves" if outcome.has_ended else "were cut off"
    answer = f" and {outcome.tokens} that {ending}{call}" if outcome.tokens is not None else ""
    return f"{outcome.prompt_tokens} tokens in its prompt{answer}"
