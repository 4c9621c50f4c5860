"""Every install of a package that an interpreter can see, each real root once."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any, Mapping, NamedTuple

from .._base import children
from .._base.errors import FleetError
from . import distributions, installs_helper

TIMEOUT = 60


class Root(NamedTuple):
    path: str  # the real path of a package's folder, or of a top-level module's file
    spellings: list[str]  # the paths under which the interpreter meets it
    site: str  # the real path of the folder in which it was found
    version: str | None
    dist_info: str | None


def describe_root(site: str, top: str, sites: list[str], spellings: list[str]) -> Root:
    metadata = distributions.providing(site, top) or distributions.editable(sites, top)
    version = distributions.version(metadata) if metadata else None
    return Root(os.path.realpath(os.path.join(site, top)), spellings, site, version, metadata)


class Installs:
    def __init__(self, python: str, env: Mapping[str, str]) -> None:
        self.python = python
        self.env = env
        self._found: dict[str, list[Root]] = {}

    @cached_property
    def interpreter(self) -> dict[str, Any]:
        return self._ask([])

    def find(self, top: str) -> list[Root]:
        """The roots of a top-level package (`vllm`) or module file (`six.py`), the one that is imported first."""
        if top not in self._found:
            spellings: dict[str, list[str]] = {}
            for location in dict.fromkeys(self._locations(top)):
                spellings.setdefault(os.path.realpath(location), []).append(location)
            self._found[top] = [
                describe_root(
                    os.path.realpath(os.path.dirname(names[0])), top, self.interpreter["path"], names
                )._replace(path=path)
                for path, names in spellings.items()
            ]
        return self._found[top]

    def is_standard(self, top: str) -> bool:
        """Whether `top` would collide with Python's own library."""
        names = (top, top.split(".")[0] + ".py")
        return any(os.path.exists(os.path.join(base, name)) for base in self.interpreter["standard"] for name in names)

    def _locations(self, top: str) -> list[str]:
        found = [
            path for path in (os.path.join(site, top) for site in self.interpreter["path"]) if os.path.exists(path)
        ]
        module = top[:-3] if top.endswith(".py") else top
        if self.interpreter["has_hooks"] and module.isidentifier():
            answer = self._ask([module])
            found = answer["before_path"][module] + found + answer["after_path"][module]
            found = [path for path in found if path.endswith(".py") == top.endswith(".py")]
        # A folder without __init__.py counts only if no real package has its name.
        return [path for path in found if os.path.isfile(os.path.join(path, "__init__.py"))] or found

    def _ask(self, names: list[str]) -> dict[str, Any]:
        finished, answer = children.run_helper(installs_helper, names, self.python, self.env, TIMEOUT)
        if not finished.ok or answer is None:
            raise FleetError(f"The interpreter {self.python} {finished.explain()}\nName a working Python 3.8 or newer.")
        return dict(answer)
