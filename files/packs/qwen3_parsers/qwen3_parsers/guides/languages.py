"""Regular sets of texts: what a pattern matches, and the intersections and complements of such sets."""

from __future__ import annotations

import collections
import functools
import importlib
import re
import sys
from typing import Any, Callable, Hashable, Iterable, Iterator, Tuple, TypeVar

Ranges = Tuple[Tuple[int, int], ...]  # of code points, sorted, with both ends included
_State = TypeVar("_State", bound=Hashable)

CHARACTERS: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_MOST_STATES = 5_000
_MOST_WORK = 1_000_000
_PARSER = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_LINE_ENDS: Ranges = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_CATEGORIES = {"DIGIT": r"\d+", "WORD": r"\w+", "SPACE": r"\s+"}
_TOO_LARGE = "it is too large. Use smaller counts in {...}, or minLength and maxLength"


class Language:
    """A deterministic automaton over characters, which starts in state 0."""

    def __init__(
        self,
        start: _State,
        moves: Callable[[_State], Iterable[tuple[int, int, _State]]],
        accepts: Callable[[_State], bool],
    ) -> None:
        numbers, states = {start: 0}, [start]
        self.edges: list[list[tuple[int, int, int]]] = []
        for state in states:
            self.edges.append([])
            for low, high, target in moves(state):
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                self.edges[-1].append((low, high, numbers[target]))
            if len(states) > _MOST_STATES:
                raise ValueError(_TOO_LARGE)
        self.accepting = frozenset(number for state, number in numbers.items() if accepts(state))
        self._sources: list[set[int]] = [set() for __ in states]
        for source, edges in enumerate(self.edges):
            for __, __, end in edges:
                self._sources[end].add(source)
        self._shortest = self._distances()
        self._exactly = [self.accepting]  # at index n, the states from which n more characters can end a text
        self._before: dict[frozenset[int], frozenset[int]] = {}

    def __and__(self, other: Language) -> Language:
        def moves(pair: tuple[int, int]) -> Iterator[tuple[int, int, tuple[int, int]]]:
            for low, high, mine in self.edges[pair[0]]:
                for other_low, other_high, theirs in other.edges[pair[1]]:
                    if low <= other_high and other_low <= high:
                        yield max(low, other_low), min(high, other_high), (mine, theirs)

        return Language((0, 0), moves, lambda pair: pair[0] in self.accepting and pair[1] in other.accepting)

    def __invert__(self) -> Language:
        def moves(state: int) -> list[tuple[int, int, int]]:
            edges = self.edges[state] if state >= 0 else []
            return edges + [(low, high, -1) for low, high in without(CHARACTERS, [edge[:2] for edge in edges])]

        return Language(0, moves, lambda state: state not in self.accepting)

    def __contains__(self, text: str) -> bool:
        states = [0]
        for code in map(ord, text):
            states = [end for state in states for low, high, end in self.edges[state] if low <= code <= high]
        return not self.accepting.isdisjoint(states)

    def can_end(self, state: int, least: int, most: float) -> bool:
        """Whether a text can be completed from this state with so many more characters."""
        if state not in self._shortest or max(least, self._shortest[state]) > most:
            return False
        if self._shortest[state] >= least:
            return True
        last = int(min(most, least + len(self.edges)))  # a longer path has a loop that it can do without
        return any(state in self._ending_after(length) for length in range(least, last + 1))

    def _ending_after(self, length: int) -> frozenset[int]:
        while len(self._exactly) <= length:
            last = self._exactly[-1]
            if last not in self._before:
                self._before[last] = frozenset(source for state in last for source in self._sources[state])
            self._exactly.append(self._before[last])
        return self._exactly[length]

    def _distances(self) -> dict[int, int]:
        distances = dict.fromkeys(self.accepting, 0)
        queue = list(distances)
        for state in queue:
            for source in self._sources[state] - distances.keys():
                distances[source] = distances[state] + 1
                queue.append(source)
        return distances


ANY_TEXT = Language(0, lambda __: [(low, high, 0) for low, high in CHARACTERS], lambda __: True)


@functools.lru_cache(maxsize=64)
def matching(pattern: str, anywhere: bool = False) -> Language:
    """The texts that match as a whole, or with `anywhere` those that contain a match, as JSON Schema has it."""
    try:
        return _Pattern(pattern, anywhere).language()
    except (ValueError, OverflowError, re.error) as error:
        raise ValueError(f"the pattern {pattern!r} cannot be used: {error}") from None


@functools.lru_cache(maxsize=None)
def avoiding(*words: str) -> Language:
    """The texts that contain none of these."""
    return ~matching("|".join(map(re.escape, words)), anywhere=True)


def other_than(words: Iterable[str]) -> Language:
    following: dict[str, set[str]] = collections.defaultdict(set)
    whole = set(words)
    for word in whole:
        for length, character in enumerate(word):
            following[word[:length]].add(character)
    return ~Language("", lambda begun: [(ord(c), ord(c), begun + c) for c in following[begun]], whole.__contains__)


def without(ranges: Iterable[tuple[int, int]], removed: Iterable[tuple[int, int]]) -> Ranges:
    gaps = sorted(removed)
    kept = []
    for low, high in sorted(ranges):
        for gap_low, gap_high in gaps:
            if gap_low <= high and low <= gap_high:
                kept.append((low, gap_low - 1))
                low = gap_high + 1
        kept.append((low, high))
    return tuple((low, high) for low, high in kept if low <= high)


class _Pattern:
    """A nondeterministic automaton, made from the tree that Python's own parser gives."""

    def __init__(self, pattern: str, anywhere: bool) -> None:
        self._edges: list[list[tuple[int, int, int]]] = []
        self._skips: list[list[tuple[str, int]]] = []  # without a character: "^" and "$" only at that end of the text
        self._work = 0
        tree = _PARSER.parse(pattern)
        _refuse_flags(tree.state.flags)
        first = self._state()
        self._last = self._skip(self._sequence(tree, self._skip(first)))
        if anywhere:
            for state in (first, self._last):
                self._edges[state] += [(low, high, state) for low, high in CHARACTERS]

    def language(self) -> Language:
        start = self._closure([0], "^")

        def accepts(states: frozenset[int]) -> bool:
            return self._last in self._closure(states, "$")

        return Language(start, self._moves, accepts)

    def _moves(self, states: frozenset[int]) -> Iterator[tuple[int, int, frozenset[int]]]:
        targets: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        for state in states:
            for low, high, target in self._edges[state]:
                targets[low, high].append(target)
        cuts = sorted({cut for low, high in targets for cut in (low, high + 1)})
        for low, end in zip(cuts, cuts[1:]):
            if reached := [state for span in targets if span[0] <= low <= span[1] for state in targets[span]]:
                yield low, end - 1, self._closure(reached)

    def _closure(self, states: Iterable[int], at: str = "") -> frozenset[int]:
        found = set(states)
        queue = list(found)
        for state in queue:
            for condition, target in self._skips[state]:
                if condition in ("", at) and target not in found:
                    found.add(target)
                    queue.append(target)
        self._spend(len(found))
        return frozenset(found)

    def _sequence(self, items: Any, state: int) -> int:
        for kind, value in items:
            state = self._item(kind.name, value, state)
        return state

    def _item(self, kind: str, value: Any, state: int) -> int:
        if kind in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            end = self._state()
            ranges = _characters(kind, value)
            self._spend(len(ranges))
            self._edges[state] += [(low, high, end) for low, high in ranges]
            return end
        if kind == "BRANCH":
            end = self._state()
            for branch in value[1]:
                self._skips[self._sequence(branch, self._skip(state))].append(("", end))
            return end
        if kind == "SUBPATTERN":
            _refuse_flags(value[1] | value[2])
            return self._sequence(value[3], state)
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            return self._repeat(state, *value)
        if kind == "AT" and "BOUNDARY" not in value.name:
            return self._skip(state, "^" if "BEGINNING" in value.name else "$")
        raise ValueError("write it without look-arounds, back-references, word boundaries and atomic groups")

    def _repeat(self, state: int, least: int, most: int, items: Any) -> int:
        for __ in range(least):
            state = self._sequence(items, self._skip(state))
        end = self._skip(state)
        if most == _PARSER.MAXREPEAT:
            self._skips[self._sequence(items, self._skip(end))].append(("", end))
            return self._skip(end)
        for __ in range(most - least):
            state = self._sequence(items, self._skip(state))
            self._skips[state].append(("", end))
        return end

    def _skip(self, state: int, condition: str = "") -> int:
        end = self._state()
        self._skips[state].append((condition, end))
        return end

    def _state(self) -> int:
        self._spend(10)
        self._edges.append([])
        self._skips.append([])
        return len(self._edges) - 1

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise ValueError(_TOO_LARGE)


def _refuse_flags(flags: int) -> None:
    if flags & ~re.UNICODE:
        raise ValueError("write it without flags such as (?i)")


def _characters(kind: str, value: Any) -> Ranges:
    """Where Python's patterns and JavaScript's differ, only what both match, since either may judge the answer."""
    if kind == "ANY":
        return without(CHARACTERS, _LINE_ENDS)
    items = [(item.name, argument) for item, argument in value] if kind == "IN" else [("LITERAL", value)]
    negated = kind == "NOT_LITERAL" or items[0][0] == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for item, argument in items:
        if item == "CATEGORY":
            inverse = "_NOT_" in argument.name
            category = _category(argument.name.rpartition("_")[2], wide=inverse != negated)
            ranges += without(CHARACTERS, category) if inverse else category
        elif item != "NEGATE":
            ranges.append(argument if item == "RANGE" else (argument, argument))
    others = without(CHARACTERS, ranges)
    return others if negated else without(CHARACTERS, others)


@functools.lru_cache(maxsize=None)
def _category(name: str, wide: bool) -> Ranges:
    """The ASCII characters of a class such as digits, or with `wide` all that may be taken for one."""
    if wide and name == "WORD":  # spares the automaton some 700 ranges
        return (*_category(name, wide=False), (0x80, 0x10FFFF))
    characters = "".join(map(chr, range(0x110000 if wide else 0x80)))
    runs = re.finditer(_CATEGORIES[name], characters, 0 if wide else re.ASCII)
    return tuple((run.start(), run.end() - 1) for run in runs)
