"""Packages import one way. docs/architecture.md says what each one is for."""

import ast
from pathlib import Path

import graphlib
import pytest

PLUGINS = Path(__file__).parents[2] / "plugins"
LAYERS = {
    "module_utils": "_base _store _records _engine _probe _supervisor _runtime _files _model _slot _launcher _verify "
    "_operations _router",
    "plugin_utils": "_base _inputs _packs _supply _judge _rollout _reports _compare _export _upgrade _router _actions",
}


def imports(file):
    """The files of the collection that `file` imports."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                yield (source / alias.name if source.is_dir() else source).with_suffix(".py")


@pytest.mark.parametrize("side", LAYERS)
def test_every_file_is_in_a_layer(side):
    assert {file.relative_to(PLUGINS / side).parts[0] for file in (PLUGINS / side).glob("*/**/*.py")} == {
        *LAYERS[side].split()
    }


@pytest.mark.parametrize("side", LAYERS)
def test_a_package_imports_only_from_those_before_it(side):
    top, order = PLUGINS / side, LAYERS[side].split()
    upwards = [
        f"{file.relative_to(top)} imports {other.relative_to(top)}"
        for file in top.glob("*/**/*.py")
        for other in imports(file)
        if other.is_relative_to(top)
        and order.index(other.relative_to(top).parts[0]) > order.index(file.relative_to(top).parts[0])
    ]
    assert upwards == []


def test_a_node_gets_nothing_of_the_controller():
    on_node = [*(PLUGINS / "module_utils").rglob("*.py"), *(PLUGINS / "modules").glob("*.py")]
    assert [each for file in on_node for each in imports(file) if "module_utils" not in each.parts] == []


def test_no_files_import_each_other():
    graph = {file: set(imports(file)) for file in PLUGINS.rglob("*.py")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
