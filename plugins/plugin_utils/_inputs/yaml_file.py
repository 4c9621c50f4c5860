"""YAML read as plain JSON values, within limits, and with no key given twice."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import yaml

from ...module_utils._base.errors import FleetError
from . import limits, text

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader as _Base
else:
    from yaml import CSafeLoader as _Base

_TAG = "tag:yaml.org,2002:"
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FINITE = re.compile(r"[-+]?[0-9]*\.?[0-9]+\.?([eE][-+]?[0-9]{1,2})?")


class _Loader(_Base):
    """Keys, dates and numbers such as 0755 or 12:30 stay the text that was typed."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.duplicates: list[str] = []
        self._checked: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Before `<<` is resolved, since a key may override a merged one.
        if node not in self._checked:
            self._checked.add(node)
            lines: dict[str, int] = {}
            for key, __ in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be text", problem_mark=key.start_mark)
                line = key.start_mark.line + 1
                if key.value in lines:
                    self.duplicates.append(
                        f"line {line}: the key {key.value!r} is already on line {lines[key.value]}. Keep one of them."
                    )
                lines.setdefault(key.value, line)
        super().flatten_mapping(node)

    def mapping(self, node: Any) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            self.unsupported(node)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}

    def integer(self, node: Any) -> int | str:
        typed = str(self.construct_scalar(node))
        return int(typed) if _DECIMAL.fullmatch(typed) else typed

    def fraction(self, node: Any) -> float | str:
        typed = str(self.construct_scalar(node))
        return float(typed) if _FINITE.fullmatch(typed) else typed

    def boolean(self, node: Any) -> bool | str:
        typed = str(self.construct_scalar(node))
        return self.bool_values.get(typed.lower(), typed)

    def unsupported(self, node: Any) -> NoReturn:
        raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not supported here", problem_mark=node.start_mark)


for _name, _constructor in {
    "map": _Loader.mapping,
    "int": _Loader.integer,
    "float": _Loader.fraction,
    "bool": _Loader.boolean,
    **dict.fromkeys(("timestamp", "value"), _Loader.construct_yaml_str),
    **dict.fromkeys(("binary", "set", "omap", "pairs"), _Loader.unsupported),
}.items():
    _Loader.add_constructor(_TAG + _name, _constructor)


def _check_limits(source: str, path: Path) -> None:
    """Measure the expanded document from the parser's events, before any of it is built."""
    size = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # size and height
    open_nodes: list[tuple[str | None, int]] = []  # anchor, and the size before it
    deepest = [0]  # the deepest level reached in the document, and in each open node
    for event in yaml.parse(source, _Base):
        height = 0
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, __ in open_nodes):
                raise FleetError(f"{path}: the alias *{event.anchor} is inside its own anchor. Remove it.")
            expanded, height = anchors.get(event.anchor, (0, 0))
            size += expanded
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (max(len(event.value), limits.VALUE_COST), 0)
            size += anchors[event.anchor][0]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, size))
            deepest.append(0)
            size += limits.VALUE_COST
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            height = deepest.pop() - len(open_nodes)
            anchors[anchor] = (size - before, height)
        deepest[-1] = max(deepest[-1], len(open_nodes) + height)
        if deepest[-1] > limits.MANIFEST_DEPTH:
            raise FleetError(
                f"{path} is nested more than {limits.MANIFEST_DEPTH} deep, which is the limit. Flatten it."
            )
        if size > limits.MANIFEST_EXPANDED:
            raise FleetError(
                f"{path} expands to more than {limits.MANIFEST_EXPANDED // limits.MIB} MiB, which is the limit. "
                "Use fewer YAML aliases, and move long texts into files."
            )


def read(path: Path, problems: list[str]) -> Any:
    """The file's value. Duplicate keys are added to `problems`; what makes the file unreadable is raised."""
    source = text.read(path, limits.MANIFEST_BYTES)
    try:
        _check_limits(source, path)
        loader = _Loader(source)
        value = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        line = "".join(source.splitlines()[mark.line : mark.line + 1]) if mark else ""
        advice = "Correct it."
        if "\t" in line:
            advice = "Indent with spaces: this line has a tab."
        elif line.startswith("```"):
            advice = "Remove the Markdown fence."
        elif "\u00a0" in source:
            number = source.count("\n", 0, source.index("\u00a0")) + 1
            advice = f"Use plain spaces: line {number} has a no-break space."
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise FleetError(f"{path}{place} is not valid YAML: {cause}. {advice}") from error
    except yaml.YAMLError as error:
        raise FleetError(f"{path} is not valid YAML: {str(error).splitlines()[0]}. Correct it.") from error
    problems.extend(f"{path}, {duplicate}" for duplicate in loader.duplicates)
    return value
