"""The grammar of a JSON number, within bounds."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Iterator, Sequence

from .grammar import NEVER, Option, Rule, either, sequence, text
from .languages import matching

_DIGITS = 30  # on each side of the point, at most: a model can loop on digits for ever
_INTEGER = rf"-?(0|[1-9]\d{{0,{_DIGITS - 1}}})"
_NUMBER = rf"{_INTEGER}(\.\d{{1,{_DIGITS}}})?([eE][+-]?\d\d?)?"
_ROUNDING = Fraction(1, 2**51)  # a client's float must not round to an excluded bound


def number(
    whole: bool,
    minimum: Sequence[float],
    maximum: Sequence[float],
    above: Sequence[float],
    below: Sequence[float],
    multiple_of: Sequence[float],
) -> Rule:
    """A number that meets all of these. With a bound it has no exponent."""
    if not (minimum or maximum or above or below or multiple_of):
        return text(matching(_INTEGER if whole else _NUMBER))
    step = functools.reduce(_common_multiple, map(_exact, multiple_of), Fraction(1, 1 if whole else 10**_DIGITS))
    margin = 0 if whole else _ROUNDING
    limit = (10**_DIGITS - 1) // step
    lows = [math.ceil(_exact(bound) / step) for bound in minimum]
    lows += [(bound + abs(bound) * margin) // step + 1 for bound in map(_exact, above)]
    highs = [_exact(bound) // step for bound in maximum]
    highs += [math.ceil((bound - abs(bound) * margin) / step) - 1 for bound in map(_exact, below)]
    low, high = max([-limit, *lows]), min([limit, *highs])
    positive, negative = _Magnitude(step, max(low, 0), high, whole), _Magnitude(step, max(-high, 1), -low, whole)
    return either(positive.rule(), sequence(1 << ord("-"), negative.rule()))


class _Magnitude:
    """A multiple of `step`, from `low` to `high` steps. Allows a digit if some such number begins with it."""

    def __init__(self, step: Fraction, low: int, high: int, whole: bool) -> None:
        self._step, self._low, self._high, self._whole = step, low, high, whole

    def rule(self) -> Rule:
        return self._after("") if self._low <= self._high else NEVER

    def _after(self, begun: str) -> Rule:
        return Rule(lambda: self._options(begun))

    def _options(self, begun: str) -> Iterator[Option]:
        if begun[-1:].isdigit():
            steps = Fraction(begun) / self._step
            if steps.denominator == 1 and self._low <= steps <= self._high:
                yield ()
        characters = "" if begun == "0" or len(begun.partition(".")[2]) == _DIGITS else "0123456789"
        for character in characters + ("." if begun.isdigit() and not self._whole else ""):
            if self._can_begin(begun + character):
                yield 1 << ord(character), self._after(begun + character)

    def _can_begin(self, begun: str) -> bool:
        integer, point, decimals = begun.partition(".")
        start, width = Fraction(f"{integer}.{decimals}0"), Fraction(1, 10 ** len(decimals))
        while (first := math.ceil(start / self._step)) <= self._high:
            if max(first, self._low) <= min(math.ceil((start + width) / self._step) - 1, self._high):
                return True
            if point or not start:
                break
            start, width = start * 10, width * 10
        return False


def _exact(value: float) -> Fraction:
    """The decimal number that the client wrote, and not the float that is nearest to it."""
    return Fraction(str(value))


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    return one * (one / other).denominator
