"""The one way between typed records and JSON: for what a node stores, and for what crosses to the controller.

A record is a dataclass. A field that is added later has a default. It is left out while it has that value, so what an
earlier release wrote still opens, and is written back unchanged.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import Any, Mapping, TypeVar, Union, cast, get_args, get_origin, get_type_hints

_T = TypeVar("_T")
_SCALARS: dict[object, tuple[type, ...]] = {str: (str,), bool: (bool,), int: (int,), float: (int, float)}


class Malformed(ValueError):
    """The message names the field."""


def _default(field: dataclasses.Field[Any]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: encode(item) for field, item in pairs if item != _default(field)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {name: encode(item) for name, item in value.items()}
    return list(map(encode, value)) if isinstance(value, (list, tuple)) else value


def decode(kind: type[_T], value: object) -> _T:
    """Keys that `kind` does not know are passed over, so a module's options and results decode as they are."""
    return cast(_T, _decode(kind, value, ""))


_hints = functools.lru_cache(maxsize=None)(get_type_hints)


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Union:  # only ever Optional
        return None if value is None else _decode(inner[0], value, where)
    if origin is list:
        return [_decode(inner[0], item, f"{where}[{i}]") for i, item in enumerate(_expect(value, (list,), where))]
    if origin is dict:
        items = _expect(value, (Mapping,), where).items()
        return {name: _decode(inner[1], item, f"{where}.{name}") for name, item in items}
    if kind in _SCALARS:
        return _expect(value, _SCALARS[kind], where)
    if issubclass(kind, enum.Enum):
        return kind(_expect(value, (type(None), str), where, among=[member.value for member in kind]))
    if dataclasses.is_dataclass(kind):
        _require(
            [each.name for each in dataclasses.fields(kind) if _default(each) is dataclasses.MISSING], value, where
        )
        given = ((name, hint) for name, hint in _hints(cast(Any, kind)).items() if name in value)
        return cast(Any, kind)(**{name: _decode(hint, value[name], f"{where}.{name}") for name, hint in given})
    _require(list(kind.__annotations__), value, where)  # a TypedDict
    return value


def _expect(value: Any, kinds: tuple[type, ...], where: str, among: list[object] | None = None) -> Any:
    if not isinstance(value, kinds) or (among is not None and value not in among):
        raise Malformed(f"{where.lstrip('.') or 'its content'} cannot be {str(value)[:40]!r}")
    return value


def _require(names: list[str], value: object, where: str) -> None:
    missing = [f"{where}.{name}".lstrip(".") for name in names if name not in _expect(value, (Mapping,), where)]
    if missing:
        raise Malformed(f"it lacks {', '.join(missing[:3])}{', and more' * (len(missing) > 3)}")
