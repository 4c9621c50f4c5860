"""Gives a parameter's text the type that its tool's JSON schema asks for."""

from __future__ import annotations

import json
from typing import Any

from .python_spelling import as_json

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_TYPE_NAMES = {
    **{name: name for name in _JSON_TYPES.values()},
    **{kind.__name__: name for kind, name in _JSON_TYPES.items()},  # tools that were written by hand use Python's
    **{"long": "integer", "int32": "integer", "int64": "integer", "double": "number", "tuple": "array"},
    **{"text": "string", "enum": "string"},
}
# Qwen's chat templates write earlier calls with Python's spelling, and the model follows them.
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def typed(text: str, key: str, tool_schema: Any) -> Any:
    """Text that does not fit its type stays a string, for the client's validation to report."""
    allowed = allowed_types(key, tool_schema)
    if allowed == {"string"}:
        return text
    word = text.strip().lower()
    try:
        value: Any = _WORDS[word] if word in _WORDS else _load(text, allowed)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # NaN or half a surrogate cannot be sent
    except (ValueError, RecursionError):
        return text
    found = _JSON_TYPES[type(value)]
    if found == "string" or (word == "none" and (not allowed or "string" in allowed)):
        return text
    if not allowed or found in allowed or (found == "integer" and "number" in allowed):
        return value
    if found == "number" and "integer" in allowed and value.is_integer():
        return int(value)
    return text


def _load(text: str, allowed: set[str]) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if not text.lstrip().startswith(("[", "{", "(") if allowed == {"array"} else ("[", "{")):
            raise
    return json.loads(as_json(text))


def allowed_types(key: str, tool_schema: Any) -> set[str]:
    """Empty for any type. A parameter for which the tool has no schema is a string."""
    objects = _alternatives([tool_schema], tool_schema)
    declared = _declared(key, objects) or [
        schema["additionalProperties"] for schema in objects if isinstance(schema.get("additionalProperties"), dict)
    ]
    if not declared:
        return {"string"}
    allowed: set[str] = set()
    for schema in _alternatives(declared, tool_schema):
        names = (name.lower() for name in _as_list(schema.get("type")) if isinstance(name, str))
        allowed.update(_TYPE_NAMES[name] for name in names if name in _TYPE_NAMES)
        examples = [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))
        allowed.update(_JSON_TYPES[type(example)] for example in examples)
    return allowed


def is_declared(key: str, tool_schema: Any) -> bool:
    return bool(_declared(key, _alternatives([tool_schema], tool_schema)))


def _declared(key: str, objects: list[dict[str, Any]]) -> list[Any]:
    listed = (schema.get("properties") for schema in objects)
    return [properties[key] for properties in listed if isinstance(properties, dict) and key in properties]


def _alternatives(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These schemas and all that they combine or refer to. A client's schema may be malformed, or circular."""
    found: dict[int, dict[str, Any]] = {}
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending.append(_resolve(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _as_list(schema.get(keyword))
    return list(found.values())


def _resolve(reference: Any, root: Any) -> Any:
    """Follows a reference within the tool's own schema. Nothing is fetched."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target = root
    for name in reference.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
