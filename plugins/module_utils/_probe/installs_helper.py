"""Runs under the service's interpreter, and says where that would look for packages. Imports none of them."""

from __future__ import annotations

import importlib.machinery
import json
import os
import platform
import sys
import sysconfig
from typing import Any

# Hooks that setuptools and virtualenv install everywhere. They find no package of interest.
PASSIVE_HOOKS = ("_frozen_importlib", "_frozen_importlib_external", "_distutils_hack", "_virtualenv")


def hooked_locations(name: str, hooks: list[Any]) -> list[str]:
    """Where import hooks, such as those of editable installs, find `name`."""
    locations = []
    for hook in hooks:
        spec = hook.find_spec(name, None)
        if spec and spec.origin and os.path.isfile(spec.origin):
            locations.append(os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin)
    return locations


def describe(names: list[str]) -> dict[str, Any]:
    order = [hook for hook in sys.meta_path if hasattr(hook, "find_spec")]
    hooks = [hook for hook in order if hook.__module__ not in PASSIVE_HOOKS]
    early = [hook for hook in hooks if order.index(hook) < order.index(importlib.machinery.PathFinder)]
    paths = sysconfig.get_paths()
    own = os.path.dirname(os.path.abspath(__file__))
    standard = (paths["stdlib"], os.path.join(paths["stdlib"], "lib-dynload"))
    return {
        "executable": sys.executable,
        "version": platform.python_version(),
        "path": [entry for entry in map(os.path.abspath, sys.path) if entry != own and entry not in standard],
        "standard": standard,
        "purelib": paths["purelib"],
        "abi": sysconfig.get_config_var("SOABI"),
        "include": paths["include"],
        "ext_suffix": sysconfig.get_config_var("EXT_SUFFIX"),
        "has_hooks": bool(hooks),
        "before_path": {name: hooked_locations(name, early) for name in names},
        "after_path": {name: hooked_locations(name, hooks[len(early) :]) for name in names},
    }


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as request, open(sys.argv[2], "w", encoding="utf-8") as answer:
        json.dump(describe(json.load(request)), answer)
