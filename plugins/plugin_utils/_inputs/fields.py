"""Typed access to a mapping that a user wrote, collecting every problem instead of stopping at the first.

Ansible's ArgumentSpecValidator is not used because it converts: `replace: no` would become the text "False", and
"-Wl,-z,now" a list of three flags.
"""

from __future__ import annotations

import difflib
import reprlib
from contextlib import contextmanager
from typing import Any, Collection, Iterator, Mapping, TypeVar

from ...module_utils._base.errors import FleetError

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a mapping"}


def suggest(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word.lower().strip(), list(known), n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Expected one of: {', '.join(known)}."


def describe(value: object) -> str:
    if value is None:
        return "nothing"
    return str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


class Fields:
    """A mapping, and the place that messages about it name.

    A getter that finds a wrong value records a problem and returns an empty one, so that reading can go on.
    A key whose value is null counts as absent.
    """

    def __init__(self, value: object, where: str, problems: list[str]) -> None:
        self.where = where
        self.problems = problems
        self._usable = isinstance(value, Mapping)
        self.raw: Mapping[str, Any] = value if isinstance(value, Mapping) else {}
        if not self._usable:
            self.problem(f"expected a mapping of keys to values, found {describe(value)}.")

    def __contains__(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def problem(self, message: str) -> None:
        self.problems.append(f"{self.where}: {message}")

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Record a FleetError from the block as this mapping's problem."""
        try:
            yield
        except FleetError as error:
            for message in error.problems:
                self.problem(message)

    def allow(self, *keys: str) -> None:
        for key in self.raw:
            if key not in keys:
                self.problem(f"unknown key {str(key)!r}. {suggest(str(key), keys)}")

    def one_of(self, *keys: str) -> str | None:
        """The one key of these that is given."""
        given = [key for key in keys if key in self]
        if len(given) != 1 and self._usable:
            self.problem(f"give exactly one of {', '.join(keys)}; found {' and '.join(given) or 'none'}.")
        return given[0] if len(given) == 1 else None

    def get(self, key: str, kind: type[T], required: bool = False) -> T | None:
        value = self.raw.get(key)
        if value is None:
            if required and self._usable:
                self.problem(f"{key!r} is missing. Give it as {_KINDS[kind]}.")
            return None
        return self.typed(repr(key), value, kind)

    def typed(self, name: str, value: object, kind: type[T]) -> T | None:
        if isinstance(value, kind) and isinstance(value, bool) == (kind is bool):
            return value
        advice = " Put it in quotes." if kind is str and not isinstance(value, list) else ""
        self.problem(f"{name} must be {_KINDS[kind]}, found {describe(value)}.{advice}")
        return None

    def text(self, key: str, required: bool = False, choices: Collection[str] = ()) -> str:
        """Text, or "" if it is absent or wrong. Required text may not be empty."""
        value = self.get(key, str, required)
        if value == "" and required:
            self.problem(f"{key!r} is empty. Give it a value.")
        return str(value) if value and self._chosen(key, value, choices) else ""

    def texts(self, key: str, required: bool = False, choices: Collection[str] = ()) -> list[str]:
        """A list of texts, none of them empty. One text stands for a list of one."""
        value = self.raw.get(key)
        items = [value] if isinstance(value, str) else self.get(key, list, required)
        if "" in (items or []) or (required and items == []):
            self.problem(f"{key!r} is empty or has an empty item. Give it a value.")
        typed = [self.typed(f"item {number} of {key!r}", item, str) for number, item in enumerate(items or [], 1)]
        return [str(item) for item in typed if item and self._chosen(key, item, choices)]

    def _chosen(self, key: str, value: str, choices: Collection[str]) -> bool:
        if choices and value not in choices:
            self.problem(f"{key!r} cannot be {value!r}. {suggest(value, choices)}")
            return False
        return True

    def child(self, key: str) -> Fields:
        """A nested mapping; an empty one if it is absent."""
        return Fields(self.raw[key] if key in self else {}, f"{self.where}, {key}", self.problems)

    def children(self, key: str, noun: str) -> list[Fields]:
        """A list of mappings, which messages call "`noun` 1" and so on."""
        items = self.get(key, list) or []
        return [Fields(item, f"{self.where}, {noun} {number}", self.problems) for number, item in enumerate(items, 1)]
