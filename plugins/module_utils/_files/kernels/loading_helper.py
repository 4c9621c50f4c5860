"""Loads built kernels, under the service's interpreter. A bad binary may crash this process, which is its purpose."""

from __future__ import annotations

import ctypes
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any


def locate(target: str) -> str:
    """The file behind a target path. Imports nothing, since a package may load the binary itself."""
    top, __, rest = target.partition("/")
    spec = importlib.util.find_spec(top) if rest else None
    folders = list(spec.submodule_search_locations or []) if spec else sys.path
    for folder in folders:
        path = os.path.join(folder, rest if spec else target)
        if os.path.isfile(path):
            return path
    raise ImportError(f"it is in none of {folders}")


def load(file: dict[str, Any]) -> object:
    path = locate(file["path"])
    if file["load"] == "library":
        return ctypes.CDLL(path)
    loader = importlib.machinery.ExtensionFileLoader(file["module"], path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(file["module"], loader, origin=path))
    loader.exec_module(module)
    return module


def main(request_path: str, answer_path: str) -> None:
    with open(request_path, encoding="utf-8") as stream:
        request = json.load(stream)

    def report(doing: str, problems: list[str] | None = None) -> None:
        with open(answer_path, "w", encoding="utf-8") as answer:
            json.dump({"doing": doing, "problems": problems}, answer)

    if importlib.util.find_spec("torch"):
        report("importing torch")
        importlib.import_module("torch")
    usual = sys.getdlopenflags()
    sys.setdlopenflags(usual | os.RTLD_GLOBAL)
    for name in request["preload"]:
        report(f"importing {name}")
        importlib.import_module(name)
    sys.setdlopenflags(usual)

    problems = []
    for file in request["files"]:
        report(f"loading {file['path']}")
        try:
            loaded = load(file)
        except (ImportError, OSError) as error:
            problems.append(f"{file['path']} does not load: {error}")
            continue
        missing = [name for name in file["exports"] if not hasattr(loaded, name)]
        if missing:
            problems.append(f"{file['path']} lacks {', '.join(missing)}, which the pack lists under `exports`.")
    report("unloading it", problems)


if __name__ == "__main__":
    main(*sys.argv[1:])
