"""A view's `sitecustomize`. It does what a folder on PYTHONPATH cannot: hide packages, and have .pth files read.

It imports nothing of ours, and runs the `sitecustomize` that it hides.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import site
import sys
from typing import Any


def main() -> None:
    own = os.path.dirname(__file__)
    with open(os.path.join(own, "hidden"), encoding="utf-8") as stream:
        hidden: dict[str, Any] = dict.fromkeys(stream.read().split())
    sys.modules.update(hidden)  # Python takes None for a module that is not there
    site.addsitedir(os.path.join(os.path.dirname(own), "path"))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(own) + 1 :])
    if spec and spec.loader and "sitecustomize" not in hidden:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    main()
