"""Follows a grammar through bytes, and finds the tokens with which it can go on."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import FrozenSet, Iterable

import numpy as np
from numpy.typing import NDArray

from .grammar import Option, Rule
from .vocabulary import Vocabulary

_Readings = FrozenSet[Option]  # for each way to read the bytes so far, the terms that must still follow
_MOST_READINGS = 2_048  # each can be completed alone, so an ambiguous schema loses only choices past this
_STUCK = 0


class Automaton:
    """A state is a number. Its row in the table, the next state for each byte, is made when it is first needed."""

    def __init__(self) -> None:
        self._readings: list[_Readings] = [frozenset()]
        self._numbers = {self._readings[_STUCK]: _STUCK}
        self._accepting: set[int] = set()
        self._table = np.zeros((64, 256), np.int32)
        self._has_row = np.zeros(64, np.bool_)

    def start(self, rule: Rule) -> int:
        return self._number([(rule,)])

    def after(self, state: int, data: bytes) -> int:
        for byte in data:
            self._make_row(state)
            state = int(self._table[state, byte])
        return state

    def accepts(self, state: int) -> bool:
        self._make_row(state)
        return state in self._accepting

    def tokens(self, state: int, vocabulary: Vocabulary) -> NDArray[np.intp]:
        """The ids of the tokens that may follow. All are walked together, a byte at a time."""
        found = []
        places = np.arange(len(vocabulary.ids))
        states = np.full(len(places), state, np.int32)
        for column in vocabulary.columns:
            longer = np.searchsorted(places, len(column))
            found.append(places[longer:])
            places, states = places[:longer], states[:longer]
            if not longer:
                break
            for new in np.unique(states[~self._has_row[states]]).tolist():
                self._make_row(new)
            states = self._table.ravel()[states * 256 + column[places]]
            going = states != _STUCK
            places, states = places[going], states[going]
        ids: NDArray[np.intp] = vocabulary.ids[np.concatenate([*found, places])]
        return ids

    def _make_row(self, state: int) -> None:
        if self._has_row[state]:
            return
        rests: dict[int, list[Option]] = collections.defaultdict(list)
        pending, seen = list(self._readings[state]), set()
        while pending:
            terms = pending.pop()
            if not terms:
                self._accepting.add(state)
            elif isinstance(terms[0], int):
                rests[terms[0]].append(terms[1:])
            elif terms not in seen:
                seen.add(terms)
                pending += [option + terms[1:] for option in terms[0].options]
        for alike in _partition(frozenset(rests)):
            target = self._number(rest for first in rests if first & alike for rest in rests[first])
            self._table[state, _members(alike)] = target
        self._has_row[state] = True

    def _number(self, readings: Iterable[Option]) -> int:
        key = frozenset(itertools.islice(dict.fromkeys(readings), _MOST_READINGS))
        if key not in self._numbers:
            self._numbers[key] = len(self._readings)
            self._readings.append(key)
            if len(self._readings) > len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
                self._has_row = np.concatenate([self._has_row, np.zeros_like(self._has_row)])
        return self._numbers[key]


@functools.lru_cache(maxsize=1024)
def _partition(sets: frozenset[int]) -> list[int]:
    """Cuts these sets of bytes into parts of which each lies wholly inside or outside each set."""
    parts: list[int] = []
    for members in sets:
        fresh = members & ~sum(parts)
        parts = [half for part in [*parts, fresh] for half in (part & members, part & ~members) if half]
    return parts


@functools.lru_cache(maxsize=1024)
def _members(bits: int) -> NDArray[np.intp]:
    return np.array([byte for byte in range(256) if bits >> byte & 1], np.intp)
