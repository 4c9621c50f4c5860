"""The grammar of the JSON texts that fit a schema."""

from __future__ import annotations

import functools
import json
import math
from typing import Any, Iterator, NamedTuple, Sequence

from .automaton import Automaton
from .cases import Case, Reader
from .grammar import NEVER, NOTHING, Option, Rule, either, literal, optional, repeated, sequence, text
from .languages import ANY_TEXT, Language, matching, other_than
from .numbers import number

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z\d]+(-+[A-Za-z\d]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = r"[\da-fA-F]{1,4}"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[\da-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@({_LABEL}\.)+[A-Za-z]{{2,}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "ipv6": rf"({_GROUP}:){{7}}{_GROUP}|(({_GROUP}:){{0,3}}{_GROUP})?::(({_GROUP}:){{0,2}}{_GROUP})?",
    "uri": rf"[a-z][a-z\d+.-]*:(//{_LABEL}(\.{_LABEL})*(:\d{{1,4}})?([/?]{_IN_URI})?|\w{_IN_URI})(#{_IN_URI})?",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_GAP = r" ?|\n[ \t]{0,40}"  # bounded, since a model that is kept from what it wants to say writes blanks for ever


class Member(NamedTuple):
    rule: Rule
    required: bool


class Schema:
    """`within` holds every string to a further language. `gap` is a pattern for the space around members and items."""

    def __init__(self, root: Any, strict: bool, within: Language = ANY_TEXT, gap: str | None = None) -> None:
        self.reader = Reader(root, strict)
        self._within = within
        self._gap = text(matching(_GAP if gap is None else gap))
        self._comma = sequence(literal(","), self._gap)
        self._colon = sequence(literal(":"), literal("", " ") if gap is None else self._gap)
        self._rules: dict[frozenset[int], Rule] = {}
        self._recursive: set[frozenset[int]] = set()

    def value(self, schemas: Sequence[Any]) -> Rule:
        """A value that fits all of these parts of the root."""
        return either(*map(self._case, self.reader.cases(schemas)))

    def string(self, schemas: Sequence[Any], within: Language, quoted: bool) -> Rule:
        """The same for a string of this language. Without quotes it has no escapes either."""
        rules = []
        for case in self.reader.cases(schemas):
            if (values := self._values(case)) is not None:
                texts = [value for value in values if isinstance(value, str) and value in within]
                rules.append(literal(*(map(_json, texts) if quoted else texts)))
            elif "string" in case.types():
                rules.append(self._string(case, within, quoted))
        return either(*rules)

    def members(self, case: Case, listed: list[Member], other: Rule, separator: Rule) -> Rule:
        """An object's listed properties in their order, then any number of others. At least one of all these."""
        least, most = case.counts("Properties")
        if least > max(1, sum(member.required for member in listed)):
            self.reader.cannot_enforce("this server cannot enforce minProperties. List the properties under required")
        if most < (len(listed) if other is NEVER else math.inf):
            self.reader.cannot_enforce("this server cannot enforce maxProperties. List the properties that may occur")
        following = repeated(separator, other)
        first = sequence(other, following)
        for rule, required in reversed(listed):
            first = either(sequence(rule, following), NEVER if required else first)
            following = either(sequence(separator, rule, following), NEVER if required else following)
        return first

    def _case(self, case: Case) -> Rule:
        if case.key in self._rules:
            self._recursive.add(case.key)
            return self._rules[case.key]
        self._rules[case.key] = Rule(lambda: [(self._rules[case.key],)])  # for the references to it from within
        values = self._values(case)
        rule = self._typed(case) if values is None else literal(*map(_json, values))
        if rule is NEVER and case.key in self._recursive:
            raise ValueError("no value fits one of its recursive parts. Correct it")
        self._rules[case.key] = rule
        return rule

    def _values(self, case: Case) -> list[Any] | None:
        values = case.values()
        if values is None or all(part.keys() <= {"type", "enum", "const"} for part in case.parts):
            return values
        automaton = Automaton()
        start = automaton.start(self._typed(case))
        return [value for value in values if automaton.accepts(automaton.after(start, _json(value).encode()))]

    def _typed(self, case: Case) -> Rule:
        types = case.types()
        rules = [literal(*["null"] * ("null" in types), *["true", "false"] * ("boolean" in types))]
        if "integer" in types:
            rules.append(number("number" not in types, *map(case.each, _BOUNDS)))
        if "string" in types:
            rules.append(self._string(case, self._within, quoted=True))
        if "array" in types:
            rules.append(self._array(case))
        if "object" in types:
            rules.append(self._object(case))
        return either(*rules)

    def _string(self, case: Case, language: Language, quoted: bool) -> Rule:
        for name in case.each("format"):
            if name in _FORMATS:
                language &= matching(_FORMATS[name])
        for pattern in case.each("pattern"):
            try:
                language &= matching(pattern, anywhere=True)
            except ValueError as error:
                self.reader.cannot_enforce(str(error))
        inside = text(language, *case.counts("Length"), escaped=quoted)
        return sequence(literal('"'), inside, literal('"')) if quoted else inside

    def _array(self, case: Case) -> Rule:
        least, most = case.counts("Items")
        items = [self.value(case.item(index)) for index in [*range(case.listed_items()), math.inf]]
        if NEVER in items:
            most = min(most, items.index(NEVER))
        if any(case.each("uniqueItems")) and most > 1:
            self.reader.cannot_enforce("this server cannot enforce uniqueItems. Leave it out")
        last = max(least, len(items)) if most == math.inf else most  # past which the count makes no difference

        @functools.lru_cache(maxsize=None)
        def after(count: int) -> Rule:
            return Rule(lambda: options(count))

        def options(count: int) -> Iterator[Option]:
            if count >= least:
                yield self._gap if count else NOTHING, literal("]")
            if count < most:
                item = items[min(count, len(items) - 1)]
                yield self._comma if count else self._gap, item, after(int(min(count + 1, last)))

        return sequence(literal("["), after(0)) if least <= most else NEVER

    def _object(self, case: Case) -> Rule:
        names, required, naming = case.names(), case.required(), case.each("propertyNames")
        listed = []
        for name in names:
            key = self.value([{"const": name}, *naming]) if naming else literal(_json(name))
            listed.append(Member(sequence(key, self._colon, self.value(case.property(name))), name in required))
        other = NEVER
        if case.is_open() and (value := self.value(case.property(None))) is not NEVER:
            other = sequence(self.string(naming, self._within & other_than(names), quoted=True), self._colon, value)
        inside = sequence(self._gap, self.members(case, listed, other, self._comma), self._gap)
        return sequence(literal("{"), inside if needs_members(case) else optional(inside), literal("}"))


def needs_members(case: Case) -> bool:
    return bool(case.required() or case.counts("Properties")[0])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
