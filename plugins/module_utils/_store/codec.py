"""The one way between typed records and JSON: for what a node stores, and for what crosses to the controller.

A record is a dataclass. A field that is added later has a default. It is left out while it has that value, so what an
earlier release wrote still opens, and is written back unchanged.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import Any, Callable, Iterable, TypeVar, Union, cast, get_args, get_origin, get_type_hints

_T = TypeVar("_T")
_SCALARS: dict[object, tuple[type, ...]] = {str: (str,), bool: (bool,), int: (int,), float: (int, float)}
_Decoder = Callable[[Any, str], Any]  # takes a value, and the name of its field


class Malformed(ValueError):
    """The message names the field."""


@functools.lru_cache(maxsize=None)
def _defaults(kind: Any) -> dict[str, object]:
    """MISSING for a field that has none."""
    fields = dataclasses.fields(kind)
    return {f.name: f.default if f.default_factory is dataclasses.MISSING else f.default_factory() for f in fields}


def encode(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    defaults = _defaults(value.__class__)
    return {name: encode(item) for name, item in vars(value).items() if item != defaults[name]}


def decode(kind: type[_T], value: object) -> _T:
    """Keys that `kind` does not know are passed over, so a module's options and results decode as they are."""
    return cast(_T, _decoder(cast(Any, kind))(value, ""))


@functools.lru_cache(maxsize=None)
def _decoder(kind: Any) -> _Decoder:
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value, where: value
    if kind in _SCALARS:
        return functools.partial(_expect, _SCALARS[kind])
    if origin is Union:  # only ever Optional
        present = _decoder(inner[0])
        return lambda value, where: None if value is None else present(value, where)
    if origin is list:
        item = _decoder(inner[0])
        return lambda value, where: [item(each, where) for each in _expect((list,), value, where)]
    if origin is dict:
        item = _decoder(inner[1])
        return lambda value, where: {name: item(each, where) for name, each in _expect((dict,), value, where).items()}
    if issubclass(kind, enum.Enum):
        return functools.partial(_member, kind)
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind)
    return functools.partial(_require, kind.__annotations__)  # a TypedDict


def _record_decoder(kind: Any) -> _Decoder:
    required = [name for name, default in _defaults(kind).items() if default is dataclasses.MISSING]
    fields = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}

    def record(value: Any, where: str) -> Any:
        given = _require(required, value, where)
        return kind(**{name: fields[name](item, f"{where}.{name}") for name, item in given.items() if name in fields})

    return record


def _wrong(value: object, where: str) -> Malformed:
    return Malformed(f"{where.lstrip('.') or 'its content'} cannot be {str(value)[:40]!r}")


def _expect(kinds: tuple[type, ...], value: Any, where: str) -> Any:
    if not isinstance(value, kinds):
        raise _wrong(value, where)
    return value


def _member(kind: type[enum.Enum], value: object, where: str) -> enum.Enum:
    try:
        return kind(value)
    except ValueError:
        raise _wrong(value, where) from None


def _require(names: Iterable[str], value: object, where: str) -> Any:
    record = _expect((dict,), value, where)
    missing = [f"{where}.{name}".lstrip(".") for name in names if name not in record]
    if missing:
        raise Malformed(f"it lacks {', '.join(missing[:3])}{', and more' * (len(missing) > 3)}")
    return record
