"""The form that a request asks of its answer, and the grammar for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, Iterator, NamedTuple, Sequence

from ..arguments import allowed_types
from ..calls import CALL, END_CALL, END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER
from .cases import TYPES, Case
from .grammar import NEVER, NOTHING, Rule, either, literal, optional, repeated, sequence, text
from .languages import ANY_TEXT, Language, avoiding, matching, other_than
from .schemas import Member, Schema, needs_members

_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_NO_STRING = {"type": sorted(TYPES - {"string"})}
# The bare strings that `arguments.typed` would take for a value of another type, if the parameter may have that type.
_LOOKS_LIKE = {
    "null": r"[nN][uU][lL][lL]",
    "boolean": r"[tT][rR][uU][eE]|[fF][aA][lL][sS][eE]",
    "integer": r"-?\d+(\.\d+)?([eE][+-]?\d+)?",
    "number": r"-?\d+(\.\d+)?([eE][+-]?\d+)?",
    "array": r"\[[\s\S]*",
    "object": r"\{[\s\S]*",
}


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any] | None
    strict: bool


@dataclasses.dataclass(frozen=True)
class Form:
    """Plain data, since it travels to the engine's process. With none of the first four, the content is free."""

    schema: Any = None
    pattern: str | None = None
    choices: Sequence[str] | None = None
    arguments_of: Tool | None = None  # the content is this tool's arguments, as JSON
    gap: str | None = None
    tools: Sequence[Tool] | None = None  # that may be called in Qwen's format; None if no parser looks for calls
    must_call: bool = False
    several_calls: bool = True

    @property
    def is_fixed(self) -> bool:
        """Whether free text is no answer."""
        return self.must_call or (self.schema, self.pattern, self.choices, self.arguments_of) != (None,) * 4

    def grammar(self) -> Rule:
        """Raises a ValueError for the client if the form cannot be enforced."""
        within = ANY_TEXT if self.tools is None else avoiding(CALL, FUNCTION)
        call = either(*map(_call, self.tools or ()))
        if not self.is_fixed:
            prose = text(within)
            return sequence(prose, repeated(call, prose) if self.several_calls else optional(call))
        calls = sequence(call, repeated(literal("\n"), call) if self.several_calls else NOTHING)
        return calls if self.must_call else either(self._content(within), calls)

    def _content(self, within: Language) -> Rule:
        if self.arguments_of is not None:
            name, parameters, strict = self.arguments_of
            with _about(f"The parameters of the tool {name!r}"):
                schema = Schema(parameters, strict, gap=self.gap)
                return _checked(schema, schema.value([parameters or _NO_PARAMETERS, _OBJECT]))
        if self.pattern is not None:
            with _about("guided_regex"):
                return _possible(text(matching(self.pattern) & within))
        if self.choices is not None:
            with _about("guided_choice"):
                return _possible(literal(*self.choices))
        with _about("The JSON schema"):
            schema = Schema(self.schema, True, within, self.gap)
            return _checked(schema, schema.value([self.schema]))


def _call(tool: Tool) -> Rule:
    with _about(f"The parameters of the tool {tool.name!r}"):
        schema = Schema(tool.parameters, tool.strict, _in_value(frozenset()))
        cases = schema.reader.cases([tool.parameters or _NO_PARAMETERS])
        parameters = either(*(_parameters(tool, schema, case) for case in cases if "object" in case.types()))
        opening, closing = f"{CALL}\n{FUNCTION}{tool.name}>\n", f"{END_FUNCTION}\n{END_CALL}"
        return sequence(literal(opening), _checked(schema, parameters), literal(closing))


def _parameters(tool: Tool, schema: Schema, case: Case) -> Rule:
    def parameter(key: Rule, name: str | None) -> Rule:
        types = {"string"} if name is None else allowed_types(name, tool.parameters) or TYPES
        value = schema.string(case.property(name), _in_value(frozenset(types - {"string"})), quoted=False)
        if types != {"string"}:
            value = either(value, schema.value([*case.property(name), _NO_STRING]))
        return sequence(literal(PARAMETER), key, literal(">\n"), value, literal(f"\n{END_PARAMETER}\n"))

    if case.values() is not None or case.each("propertyNames"):
        schema.reader.cannot_enforce(
            "this server cannot enforce enum, const or propertyNames on all parameters at once"
        )
    names, required = case.names(), case.required()
    listed = [Member(parameter(literal(name), name), name in required) for name in names]
    other = parameter(text(matching(r"[\w.-]+") & other_than(names)), None) if case.is_open() else NEVER
    members = schema.members(case, listed, other, NOTHING)
    return members if needs_members(case) else optional(members)


@functools.lru_cache(maxsize=None)
def _in_value(other_types: frozenset[str]) -> Language:
    """The strings that `CallExtractor` reads back as they were written."""
    language = avoiding(PARAMETER, END_PARAMETER, END_FUNCTION)
    lookalikes = "|".join(pattern for name, pattern in _LOOKS_LIKE.items() if name in other_types)
    return language & ~matching(rf"\s*({lookalikes})\s*") if lookalikes else language


def _checked(schema: Schema, rule: Rule) -> Rule:
    schema.reader.check_exclusive()
    return _possible(rule)


def _possible(rule: Rule) -> Rule:
    if rule is NEVER:
        raise ValueError("no answer fits. Look for limits that contradict each other")
    return rule


@contextlib.contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ValueError(f"{subject} cannot be enforced: it is nested too deeply. Simplify it.") from None
    except ValueError as error:
        raise ValueError(f"{subject} cannot be enforced: {error}.") from None
