"""Reads a JSON schema as a list of cases, without references or combinations. A value must fit one of them."""

from __future__ import annotations

import itertools
import math
import urllib.parse
from typing import Any, Callable, Sequence

TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
_MOST_CASES = 2_000
_MOST_WORK = 200_000
_LONGEST_MINIMUM = 100_000


def _is_schema(value: Any) -> bool:
    return isinstance(value, (dict, bool))


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_type(value: Any) -> bool:
    return isinstance(value, str) and value in TYPES


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: _is_type(value) or _list_of(_is_type)(value),
    "const": lambda value: True,
    "enum": lambda value: isinstance(value, list),
    "required": _list_of(lambda name: isinstance(name, str)),
    "properties": lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())),
    "items": lambda value: _is_schema(value) or _list_of(_is_schema)(value),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "minLength": lambda value: _is_count(value) and value <= _LONGEST_MINIMUM,
    "uniqueItems": lambda value: isinstance(value, bool),
    **dict.fromkeys(("$ref", "pattern", "format"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _list_of(_is_schema)),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _is_schema),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _is_count),
}
# The rest of the standard's assertions. Any other keyword is an annotation, which the standard says to pass over.
_NOT_ENFORCED = frozenset(
    (
        *("not", "if", "contains", "patternProperties", "unevaluatedProperties", "unevaluatedItems"),
        *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    )
)


class Case:
    """Schemas that all apply to one value."""

    def __init__(self, parts: Sequence[dict[str, Any]]) -> None:
        self.parts = list({id(part): part for part in parts}.values())
        self.key = frozenset(map(id, parts))

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, what: str) -> tuple[int, float]:
        return int(max(self.each(f"min{what}"), default=0)), min(self.each(f"max{what}"), default=math.inf)

    def types(self) -> set[str]:
        types = set(TYPES)
        for names in self.each("type"):
            named = {names} if isinstance(names, str) else set(names)
            types &= named | ({"integer"} if "number" in named else set())
        return types

    def values(self) -> list[Any] | None:
        """All that `enum` and `const` allow, if there is one."""
        lists = self.each("enum") + [[value] for value in self.each("const")]
        if not lists:
            return None
        types = self.types()
        values = [value for value in lists[0] if type_of(value) in types]
        for others in lists[1:]:
            values = [value for value in values if _is_among(value, others)]
        return values

    def required(self) -> list[str]:
        return [name for names in self.each("required") for name in names]

    def names(self) -> list[str]:
        """Of the properties, in the order of the schema."""
        return list(dict.fromkeys([*itertools.chain(*self.each("properties")), *self.required()]))

    def is_open(self) -> bool:
        """Whether an answer may invent properties. Where some are listed, the schema must ask for that."""
        return bool(self.each("additionalProperties") or not self.each("properties"))

    def property(self, name: str | None) -> list[Any]:
        """The schemas of a property. None stands for any that is not listed."""
        return [part.get("properties", {}).get(name, part.get("additionalProperties", True)) for part in self.parts]

    def item(self, index: float) -> list[Any]:
        return [first[int(index)] if index < len(first) else rest for first, rest in map(_items, self.parts)]

    def listed_items(self) -> int:
        return max((len(_items(part)[0]) for part in self.parts), default=0)


class Reader:
    """With `strict`, refuses what cannot be enforced. Without, passes over it, as a tool that is not strict allows."""

    def __init__(self, root: Any, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._known: dict[int, tuple[Any, list[Case]]] = {}  # keeps the schema alive, so that its id stays its own
        self._reading: set[int] = set()
        self._exclusive: list[list[list[Case]]] = []
        self._work = 0

    def cannot_enforce(self, reason: str) -> None:
        if self._strict:
            raise ValueError(reason)

    def cases(self, schemas: Sequence[Any]) -> list[Case]:
        """Of a value that must fit all of these."""
        cases = [Case([])]
        for schema in schemas:
            cases = self._both(cases, self._read(schema))
        return cases

    def check_exclusive(self) -> None:
        """`oneOf` is read as `anyOf`, which is right only if no value fits two branches. Call this last."""
        while self._exclusive and self._strict:
            for ones, others in itertools.combinations(self._exclusive.pop(), 2):
                if not (self._excludes(ones, others) and self._excludes(others, ones)):
                    raise ValueError("a value might fit two branches of oneOf. Use anyOf")

    def _read(self, schema: Any) -> list[Case]:
        if isinstance(schema, bool):
            return [Case([])] if schema else []
        if id(schema) in self._reading:
            raise ValueError("a $ref leads back to itself with no object or array between")
        if id(schema) not in self._known:
            self._reading.add(id(schema))
            self._known[id(schema)] = schema, self._expand(self._assertions(schema))
            self._reading.remove(id(schema))
        return self._known[id(schema)][1]

    def _expand(self, part: dict[str, Any]) -> list[Case]:
        combined = part.pop("allOf", []) + ([self._resolve(part.pop("$ref"))] if "$ref" in part else [])
        choices = {keyword: part.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in part}
        cases = self._both([Case([part] if part else [])], self.cases(combined))
        for keyword, schemas in choices.items():
            branches = [self._both(cases, self._read(schema)) for schema in schemas]
            if keyword == "oneOf":
                self._exclusive.append(branches)
            cases = list(itertools.chain(*branches))
        return cases

    def _assertions(self, schema: dict[str, Any]) -> dict[str, Any]:
        part = {}
        for keyword, value in schema.items():
            if keyword in _NOT_ENFORCED:
                self.cannot_enforce(f"this server cannot enforce the keyword {keyword!r}. Leave it out")
            elif keyword in _KEYWORDS and _KEYWORDS[keyword](value):
                part[keyword] = value
            elif keyword in _KEYWORDS:
                self.cannot_enforce(f"the keyword {keyword!r} cannot be {value!r:.80}. Correct it")
        return part

    def _resolve(self, reference: str) -> Any:
        start, *names = urllib.parse.unquote(reference).split("/")
        target = self._root if start == "#" else None
        for name in names:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if not _is_schema(target):
            self.cannot_enforce(f"the $ref {reference!r} is no path in this schema. Write it as #/$defs/NAME")
            return True
        return target

    def _both(self, ones: list[Case], others: list[Case]) -> list[Case]:
        self._spend(len(ones) * len(others))
        if len(ones) * len(others) > _MOST_CASES:
            raise ValueError(f"it combines into more than {_MOST_CASES} alternatives. Simplify it")
        return [Case(one.parts + other.parts) for one in ones for other in others]

    def _excludes(self, written: list[Case], judged: list[Case], depth: int = 3) -> bool:
        """Whether nothing that we write for the first can fit the second."""
        self._spend(1)
        return depth > 0 and all(self._differs(one, other, depth) for one in written for other in judged)

    def _differs(self, written: Case, judged: Case, depth: int) -> bool:
        values, allowed = written.values(), judged.values()
        if values is not None and allowed is not None:
            return not any(_is_among(value, allowed) for value in values)
        shared = written.types() & judged.types()
        for listed in (values, allowed):
            shared &= TYPES if listed is None else set(map(type_of, listed))
        if shared != {"object"} or values is not None:
            return not shared
        if not written.is_open() and set(judged.required()) - set(written.names()):
            return True
        return any(
            self._excludes(self.cases(written.property(name)), self.cases(judged.property(name)), depth - 1)
            for name in written.required() + judged.required()
        )

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise ValueError("it is too large. Simplify it")


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}.get(type(value), "null")


def _is_among(value: Any, others: list[Any]) -> bool:
    return any(value == other and type_of(value) == type_of(other) for other in others)


def _items(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of the rest. Older drafts list the first under `items`."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)
