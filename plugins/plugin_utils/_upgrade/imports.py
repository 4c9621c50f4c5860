"""Imports that a step adds, and that lead nowhere. A new file always applies, but it needs the vLLM around it."""

from __future__ import annotations

import ast
import posixpath
import re
import warnings
from functools import cached_property
from typing import Iterator

from ...module_utils._files.tree import Tree

Import = tuple[str, str]  # a module, and the name that is taken from it or ""


def added(path: str, before: bytes | None, after: bytes | None) -> list[Import]:
    return sorted(_of(path, after) - _of(path, before)) if path.endswith(".py") else []


def _of(path: str, content: bytes | None) -> set[Import]:
    """Only those that always run. One under `try`, `if` or `def` may be meant for another version."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body = ast.parse(content or b"").body
    except (
        SyntaxError,
        ValueError,
    ):  # the node's Python may be newer than the controller's, and the rehearsal compiles
        return set()
    found: set[Import] = set()
    for statement in body:
        if isinstance(statement, ast.Import):
            found.update((alias.name, "") for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            package = path.split("/")[: -statement.level] if statement.level else []
            module = ".".join(filter(None, (*package, statement.module)))
            found.update((module, alias.name.strip("*")) for alias in statement.names)
    return found


class Modules:
    """vLLM's, once all steps have run."""

    def __init__(self, tree: Tree, built: list[str]) -> None:
        self.tree, self.built = tree, built

    @cached_property
    def _names(self) -> set[str]:
        files = [*self.tree.files("vllm"), *self.built]
        stems = {re.sub(r"\.[^/]*$", "", path) for path in files if path.endswith((".py", ".pyc", ".so"))}
        return {name.replace("/", ".") for stem in stems for name in (stem, *_folders(stem))}

    def lacking(self, path: str, imports: list[Import]) -> Iterator[str]:
        for module, name in imports:
            if module.split(".")[0] != "vllm" or f"{module}.{name}" in self._names:
                continue
            if module not in self._names:
                yield f"{path} imports {module}, which does not exist."
            elif name and not self._may_define(module.replace(".", "/"), name):
                yield f"{path} imports {name} from {module}, which has no such name."

    def _may_define(self, stem: str, name: str) -> bool:
        source = next(filter(self.tree.exists, (f"{stem}/__init__.py", f"{stem}.py")), None)
        sign = rb"\b%s\b|import \*|^def __getattr__" % re.escape(name.encode())
        return source is None or bool(re.search(sign, self.tree.read(source) or b"", re.MULTILINE))


def _folders(path: str) -> Iterator[str]:
    while path := posixpath.dirname(path):
        yield path
