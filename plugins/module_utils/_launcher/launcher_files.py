"""Puts the launcher and the witness into the state folder. Neither is part of a release."""

from __future__ import annotations

import inspect

from .._base import durable
from .._runtime import programs
from .._store.store import Store
from . import guard, launcher, loopback, witness


def witness_files() -> dict[str, bytes]:
    """The witness comes last, since it imports the others."""
    modules = {f"{witness.GUARD}.py": guard, f"{witness.LOOPBACK}.py": loopback, "sitecustomize.py": witness}
    return {name: inspect.getsource(module).encode() for name, module in modules.items()}


def install(store: Store, python: str) -> None:
    durable.make_folder(store.path("witness"))
    for name, content in witness_files().items():
        durable.write(store.path("witness", name), content)
    durable.write(store.path("launcher"), programs.archive(launcher, python), 0o755)
