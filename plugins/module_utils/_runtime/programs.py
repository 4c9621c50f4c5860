"""One of our modules as a program of its own, for where Ansible's files are not: a boot, or a container."""

from __future__ import annotations

import ast
import inspect
import io
import os
import sys
import zipfile
from types import ModuleType

_NODE_SIDE = __name__.rsplit(".", 2)[0] + "."


def archive(module: ModuleType, python: str) -> bytes:
    """An executable zip that calls the module's `main`. The same sources give the same bytes."""
    start = f"import sys\nfrom fleetops_vllm.{module.__name__[len(_NODE_SIDE) :]} import main\nsys.exit(main())\n"
    files = {"__main__.py": start, "fleetops_vllm/__init__.py": ""}
    for name, needed in _imported_by(module, {}).items():
        path = "fleetops_vllm/" + name[len(_NODE_SIDE) :].replace(".", "/")
        files.update({path + ".py": inspect.getsource(needed), os.path.dirname(path) + "/__init__.py": ""})
    content = io.BytesIO()
    content.write(f"#!{python} -IS\n".encode())
    with zipfile.ZipFile(content, "w") as zipped:
        for path in sorted(files):
            zipped.writestr(zipfile.ZipInfo(path), files[path])
    return content.getvalue()


def _imported_by(module: ModuleType, found: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """`module`, and every node-side module whose names it uses."""
    found[module.__name__] = module
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.ImportFrom) and statement.level:
            source = f"{module.__name__.rsplit('.', statement.level)[0]}.{statement.module or ''}".rstrip(".")
            for name in (source, *(f"{source}.{alias.name}" for alias in statement.names)):
                if name not in found and name in sys.modules and not hasattr(sys.modules[name], "__path__"):
                    _imported_by(sys.modules[name], found)
    return found
