"""Puts the launcher and the witness into the state folder. Neither is part of a release."""

from __future__ import annotations

import ast
import inspect
import io
import os
import sys
import zipfile
from types import ModuleType

from .._base import durable
from .._store.store import Store
from . import guard, launcher, loopback, witness

_NODE_SIDE = __name__.rsplit(".", 2)[0] + "."
_MAIN = "import sys\nfrom fleetops_vllm._launcher.launcher import main\nsys.exit(main())\n"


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


def archive(python: str) -> bytes:
    """An executable zip of the launcher's modules. The same sources give the same bytes."""
    files = {"__main__.py": _MAIN, "fleetops_vllm/__init__.py": ""}
    for name, module in _imported_by(launcher, {}).items():
        path = "fleetops_vllm/" + name[len(_NODE_SIDE) :].replace(".", "/")
        files.update({path + ".py": inspect.getsource(module), os.path.dirname(path) + "/__init__.py": ""})
    content = io.BytesIO()
    content.write(f"#!{python} -IS\n".encode())
    with zipfile.ZipFile(content, "w") as zipped:
        for path in sorted(files):
            zipped.writestr(zipfile.ZipInfo(path), files[path])
    return content.getvalue()


def witness_files() -> dict[str, bytes]:
    """The witness comes last, since it imports the others."""
    modules = {f"{witness.GUARD}.py": guard, f"{witness.LOOPBACK}.py": loopback, "sitecustomize.py": witness}
    return {name: inspect.getsource(module).encode() for name, module in modules.items()}


def install(store: Store, python: str) -> None:
    durable.make_folder(store.path("witness"))
    for name, content in witness_files().items():
        durable.write(store.path("witness", name), content)
    durable.write(store.path("launcher"), archive(python), 0o755)
