"""Grammars over bytes. A rule is worked out only when an answer reaches it, so it may count or recurse."""

from __future__ import annotations

import collections
import functools
import math
from typing import Callable, Iterable, Iterator, Sequence, Tuple, Union

from .languages import Language, Ranges, without

Term = Union[int, "Rule"]  # a number stands for one byte: any whose bit it has
Option = Tuple[Term, ...]

_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', '"\\/bfnrt'))
_NEED_ESCAPING = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_UTF8_LENGTHS = [(0, 0x7F), (0x80, 0x7FF), (0x800, 0xFFFF), (0x10000, 0x10FFFF)]


class Rule:
    """Any one of some sequences. None may start with the rule itself, and each must be one that can be completed."""

    def __init__(self, options: Callable[[], Iterable[Option]]) -> None:
        self._find = options

    @functools.cached_property
    def options(self) -> list[Option]:
        return list(self._find())


NEVER = Rule(list)
NOTHING = Rule(lambda: [()])


def sequence(*terms: Term) -> Rule:
    return NEVER if NEVER in terms else Rule(lambda: [terms])


def either(*terms: Term) -> Rule:
    options = [(term,) for term in terms if term is not NEVER]
    return Rule(lambda: options) if options else NEVER


def optional(*terms: Term) -> Rule:
    return either(NOTHING, sequence(*terms))


def repeated(*terms: Term) -> Rule:
    again: Rule = Rule(lambda: [(), (*terms, again)])
    return NOTHING if NEVER in terms else again


def literal(*texts: str) -> Rule:
    """One of these texts. They share their beginnings, so thousands cost no more than a few."""

    def after(endings: list[bytes]) -> Iterator[Option]:
        groups = collections.defaultdict(list)
        for ending in endings:
            groups[ending[:1]].append(ending[1:])
        for first, rests in groups.items():
            yield (1 << first[0], Rule(functools.partial(after, rests))) if first else ()

    return Rule(functools.partial(after, [text.encode() for text in texts])) if texts else NEVER


def text(language: Language, least: int = 0, most: float = math.inf, escaped: bool = False) -> Rule:
    """A text of the language with so many characters. `escaped` spells it as the inside of a JSON string."""

    @functools.lru_cache(maxsize=None)
    def rest(state: int, least: int, most: float) -> Rule:
        return Rule(lambda: options(state, least, most)) if language.can_end(state, least, most) else NEVER

    def options(state: int, least: int, most: float) -> Iterator[Option]:
        if state in language.accepting and least == 0:
            yield ()
        ranges = collections.defaultdict(list)
        for low, high, target in language.edges[state]:
            ranges[target].append((low, high))
        for target, characters in ranges.items():
            if (after := rest(target, max(least - 1, 0), most - 1)) is not NEVER:
                yield _character(tuple(characters), escaped), after

    return rest(0, least, most)


@functools.lru_cache(maxsize=1024)
def _character(ranges: Ranges, escaped: bool) -> Rule:
    options = list(_utf8(without(ranges, _NEED_ESCAPING) if escaped else ranges))
    if escaped and (escapes := _escapes(ranges)):
        options.append((_one_of("\\"), Rule(lambda: escapes)))
    return Rule(lambda: options)


def _utf8(ranges: Ranges) -> Iterator[Option]:
    for low, high in ranges:
        for first, last in _UTF8_LENGTHS:
            if low <= last and first <= high:
                ends = chr(max(low, first)).encode(), chr(min(high, last)).encode()
                for spans in _between(*ends, 0x80, 0xBF):
                    yield tuple((2 << top) - (1 << bottom) for bottom, top in spans)


def _escapes(ranges: Ranges) -> list[Option]:
    """What may follow a backslash."""
    letters = "".join(letter for code, letter in _ESCAPES.items() if any(a <= code <= b for a, b in ranges))
    options: list[Option] = [(_one_of(letters),)] if letters else []
    options += [escape for low, high in ranges if low <= 0xFFFF for escape in _hexadecimal(low, min(high, 0xFFFF))]
    if not without([_UTF8_LENGTHS[-1]], ranges):
        pair = *_hexadecimal(0xD800, 0xDBFF)[0], _one_of("\\"), *_hexadecimal(0xDC00, 0xDFFF)[0]
        options.append(pair)
    return options


def _hexadecimal(low: int, high: int) -> list[Option]:
    first, last = ([int(digit, 16) for digit in f"{end:04x}"] for end in (low, high))
    return [
        (_one_of("u"), *(_one_of("".join(f"{n:x}{n:X}" for n in range(bottom, top + 1))) for bottom, top in spans))
        for spans in _between(first, last, 0, 15)
    ]


def _between(low: Sequence[int], high: Sequence[int], zero: int, nine: int) -> Iterator[list[tuple[int, int]]]:
    """Cuts the numerals from `low` to `high` into sets with one span for each digit. Later digits are zero to nine."""
    if not low:
        yield []
        return
    first, last = low[0], high[0]
    zeros, nines = [zero] * (len(low) - 1), [nine] * (len(low) - 1)
    if first == last:
        yield from ([(first, first), *rest] for rest in _between(low[1:], high[1:], zero, nine))
        return
    if list(low[1:]) != zeros:
        yield from _between(low, [first, *nines], zero, nine)
        first += 1
    if list(high[1:]) != nines:
        yield from _between([last, *zeros], high, zero, nine)
        last -= 1
    if first <= last:
        yield [(first, last), *[(zero, nine)] * len(zeros)]


def _one_of(characters: str) -> int:
    return sum(1 << code for code in set(characters.encode()))
