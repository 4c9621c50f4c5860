"""The words in which pack.yml is defined. One definition gives both the validator and the JSON Schema.

A mapping is a `Record`, and each of its keys a `Key` in the class's body. Reading the attribute validates the value,
in the manner of `Fields`. The schema holds what can be told from the file alone.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, ClassVar, Collection, Generic, Iterator, NamedTuple, TypeVar

from ...module_utils._base import paths
from .._inputs.fields import Fields, describe
from .sources import Sources

T = TypeVar("T")
R = TypeVar("R", bound="Record")
Schema = dict[str, Any]

# For the schema's patterns. To an editor, \w is ASCII alone.
LETTER = r"(?:\w|[^\x00-\x7f])"
IDENTIFIER = rf"(?![0-9]){LETTER}+"
DOTTED = rf"{IDENTIFIER}(?:\.{IDENTIFIER})*"
Body = dict[str, Any]  # a step's own keys, as a node wants them
Render = Callable[[str], str]  # the text of the template at an absolute path


class Spelling(NamedTuple):
    """What a text must look like."""

    accepts: Callable[[str], object]
    pattern: str  # the same for the schema; it may accept more
    complaint: str  # may name {text} and {key}

    def check(self, fields: Fields, key: str, text: str) -> bool:
        accepted = bool(self.accepts(text))
        if not accepted:
            fields.problem(self.complaint.format(text=text, key=key))
        return accepted

    def schema(self) -> Schema:
        return {"pattern": f"^(?:{self.pattern})$"}


_PACKAGE = Spelling(
    str.isidentifier, IDENTIFIER, "{text!r} is no import name. Name the package as `import` does, without dots."
)


def is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


class Key(ABC, Generic[T]):
    """Of a record's `exclusive` keys, exactly one must be given. Read that one only: it counts as required."""

    def __init__(self, description: str, required: bool = False, exclusive: bool = False) -> None:
        self.description = description
        self.required = required or exclusive
        self.exclusive = exclusive

    def __set_name__(self, record: type[Record], name: str) -> None:
        self.name = name

    def __get__(self, record: Record, owner: type[Record]) -> T:
        return self.read(record.fields)

    @abstractmethod
    def read(self, fields: Fields) -> T:
        """This key's value in `fields`."""

    @abstractmethod
    def shape(self) -> Schema:
        """The schema of a value that is given."""

    def schema(self) -> Schema:
        shape = {"description": self.description, **self.shape()}
        if self.required and not self.exclusive:
            return shape
        # A key without a value counts as absent.
        shape["type"] = [*([shape["type"]] if isinstance(shape["type"], str) else shape["type"]), "null"]
        return {**shape, "enum": [*shape["enum"], None]} if "enum" in shape else shape


class Record:
    """A mapping that has the keys of its class, in their order, and no others."""

    keys: ClassVar[dict[str, Key[Any]]] = {}

    def __init_subclass__(cls) -> None:
        cls.keys = {**cls.keys, **{name: key for name, key in vars(cls).items() if isinstance(key, Key)}}

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        fields.allow(*self.keys)

    @classmethod
    def _exclusive(cls) -> list[str]:
        return [name for name, key in cls.keys.items() if key.exclusive]

    def chosen(self) -> str | None:
        """The one exclusive key that is given."""
        return self.fields.one_of(*self._exclusive())

    @classmethod
    def schema(cls) -> Schema:
        schema: Schema = {
            "type": "object",
            "properties": {name: key.schema() for name, key in cls.keys.items()},
            "required": [name for name, key in cls.keys.items() if key.required and not key.exclusive],
            "additionalProperties": False,
        }
        given = [{"required": [name], "properties": {name: {"not": {"type": "null"}}}} for name in cls._exclusive()]
        return {**schema, "oneOf": given} if given else schema


class _Textual(Key[T]):
    def __init__(
        self,
        description: str,
        required: bool = False,
        exclusive: bool = False,
        choices: Collection[str] = (),
        spelling: Spelling | None = None,
    ) -> None:
        super().__init__(description, required, exclusive)
        self.choices = choices
        self.spelling = spelling

    def _spelled(self, fields: Fields, text: str) -> str:
        if text and self.spelling:
            self.spelling.check(fields, self.name, text)
        return text

    def _rules(self, filled: bool) -> Schema:
        if self.choices:
            return {"enum": list(self.choices)}
        return self.spelling.schema() if self.spelling else {"minLength": 1} if filled else {}


class Text(_Textual[str]):
    def read(self, fields: Fields) -> str:
        return self._spelled(fields, fields.text(self.name, self.required, self.choices))

    def shape(self) -> Schema:
        return {"type": "string", **self._rules(filled=self.required)}


class Texts(_Textual[list[str]]):
    """A list of texts. One text stands for a list of one."""

    def read(self, fields: Fields) -> list[str]:
        return [self._spelled(fields, text) for text in fields.texts(self.name, self.required, self.choices)]

    def shape(self) -> Schema:
        item = {"type": "string", **self._rules(filled=True)}
        listed = {"type": "array", "items": item, "minItems": int(self.required)}
        return {"type": ["string", "array"], "anyOf": [item, listed, {"type": "null"}]}


class Verbatim(Key["str | None"]):
    """Text for a file. Unlike other required text, it may be empty."""

    def read(self, fields: Fields) -> str | None:
        return fields.get(self.name, str, self.required)

    def shape(self) -> Schema:
        return {"type": "string"}


class Flag(Key[bool]):
    def read(self, fields: Fields) -> bool:
        return bool(fields.get(self.name, bool))

    def shape(self) -> Schema:
        return {"type": "boolean"}


class Count(Key["int | None"]):
    def read(self, fields: Fields) -> int | None:
        count = fields.get(self.name, int, self.required)
        if count is not None and count < 0:
            fields.problem(f"{self.name!r} must be 0 or more, found {count}.")
        return count

    def shape(self) -> Schema:
        return {"type": "integer", "minimum": 0}


class Target(Key[str]):
    """A target path, cleaned."""

    def read(self, fields: Fields) -> str:
        path = fields.text(self.name, self.required)
        with fields.guard():
            return paths.target(path) if path else ""
        return ""

    def shape(self) -> Schema:
        return {"type": "string", "minLength": 1, "pattern": r"^(?!/|(?:.*/)?\.\.(?:/|$))"}


class Mode(Key["int | None"]):
    """Permission bits in octal, with or without quotes and the leading zero."""

    def read(self, fields: Fields) -> int | None:
        if self.name not in fields:
            return None
        value = fields.raw[self.name]
        digits = str(value).replace("0o", "0", 1)
        if len(digits) in (3, 4) and set(digits) <= set("01234567") and int(digits, 8) <= 0o777:
            return int(digits, 8)
        fields.problem(f'{self.name!r} must be octal permissions up to "0777", found {describe(value)}.')
        return None

    def shape(self) -> Schema:
        # An editor reads an unquoted 0644 as 644 or as 420, by its version of YAML.
        return {"type": ["string", "integer"], "pattern": "^(?:0?[0-7]{3}|0o[0-7]{2,3})$", "minimum": 0, "maximum": 777}


class Environment(Key[dict[str, str]]):
    """Environment variables. A whole number stands for its digits."""

    _NAME = Spelling(
        lambda name: name.isascii() and name.isidentifier(),
        "[A-Za-z_][A-Za-z0-9_]*",
        "{text!r} is no variable name. Use letters, digits and underscores.",
    )

    def read(self, fields: Fields) -> dict[str, str]:
        variables = fields.child(self.name)
        result = {}
        for name, value in variables.raw.items():
            is_whole = isinstance(value, int) and not isinstance(value, bool)
            text = str(value) if is_whole else variables.typed(repr(name), value, str)
            if not self._NAME.check(variables, self.name, name) or text is None:
                continue
            if "\0" in text:
                variables.problem(f"{name!r} holds a NUL character, which no environment can. Remove it.")
            else:
                result[name] = text
        return result

    def shape(self) -> Schema:
        values = {"type": ["string", "integer"]}
        return {"type": "object", "propertyNames": self._NAME.schema(), "additionalProperties": values}


class Packages(Key[dict[str, str]]):
    """Import names, each with a version specifier."""

    def read(self, fields: Fields) -> dict[str, str]:
        listed = fields.child(self.name)
        if not listed.raw:
            return {}
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        packages = {}
        for name, value in listed.raw.items():
            _PACKAGE.check(listed, self.name, name)
            try:
                packages[name] = "" if value is None else str(SpecifierSet(str(value)))
            except InvalidSpecifier:
                listed.problem(
                    f'{name} has {describe(value)}, which is no version specifier. Write "==0.6.3" or ">=1,<2".'
                )
        return packages

    def shape(self) -> Schema:
        specifier = {"type": ["string", "null"], "pattern": r"^[\s,]*(?:[<>]|[=!~]=|$)"}
        return {"type": "object", "propertyNames": _PACKAGE.schema(), "additionalProperties": specifier}


class Nested(Key[R]):
    """A record inside another. An empty one if it is absent."""

    def __init__(self, record: type[R], description: str) -> None:
        super().__init__(description)
        self.record = record

    def read(self, fields: Fields) -> R:
        return self.record(fields.child(self.name))

    def shape(self) -> Schema:
        return self.record.schema()


class Records(Key[Iterator[R]]):
    """A list of records, which messages call "`noun` 1" and so on. The reader says why a required one is needed."""

    def __init__(self, record: type[R], noun: str, description: str, required: bool = False) -> None:
        super().__init__(description, required)
        self.record = record
        self.noun = noun

    def read(self, fields: Fields) -> Iterator[R]:
        return map(self.record, fields.children(self.name, self.noun))

    def shape(self) -> Schema:
        return {"type": "array", "items": self.record.schema(), "minItems": int(self.required)}


class StepKind(Record, ABC):
    @abstractmethod
    def body(self, sources: Sources, render: Render) -> Body:
        """Reads every key. Problems go to `fields`, or are raised as a FleetError."""
