"""Keeps the collection's own compiled code from one run to the next.

Ansible has no bytecode cache for a collection. It compiles each file that the controller imports, and a node compiles
each one twice, since it imports from a zip. That was half of a deploy with nothing to do.
"""

from __future__ import annotations

import _imp
import marshal
import os
import sys
import zlib
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import source_hash, spec_from_file_location
from types import CodeType
from typing import Any, Sequence

from . import durable

NAME = "compiled"  # in a state folder
_PLUGINS = __name__.rsplit(".", 3)[0]
_read_source = getattr(globals()["__loader__"], "get_data")  # noqa: B009  # in the zip, or in the collection's folder


def read(file: str) -> dict[Any, Any]:
    """Nothing if it is missing or damaged, or if another account could have written it: what it holds will run."""
    with suppress(OSError, zlib.error, ValueError, EOFError), open(file, "rb") as stream:
        about = os.fstat(stream.fileno())
        if about.st_uid == os.geteuid() and not about.st_mode & 0o022:
            return dict(marshal.loads(zlib.decompress(stream.read())))
    return {}


def write(file: str, kept: dict[Any, Any]) -> None:
    """Where that fails, the next run does the work again."""
    with suppress(OSError):
        durable.write(file, zlib.compress(marshal.dumps(kept), 1), 0o600)


class Cache:
    """An import hook. Code is taken only for the very source and Python that it was compiled from."""

    def __init__(self, file: str) -> None:
        self.file, self.has_news = file, False
        self.known: dict[str, tuple[bytes, bytes]] = read(file)  # by module: its source's hash, and its code

    def __enter__(self) -> Cache:
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *error: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not (path and name.startswith((f"{_PLUGINS}.module_utils.", f"{_PLUGINS}.plugin_utils."))):
            return None
        loader = _Loader(name, os.path.join(path[0], name.rpartition(".")[2] + ".py"))
        try:
            source = loader.get_data(loader.path)
        except OSError:  # a package, which has no code
            return None
        if source is None:  # the same, in the words of Ansible's loader
            return None
        digest, known = source_hash(source), self.known.get(name)
        if known is None or known[0] != digest:
            known = self.known[name] = digest, marshal.dumps(loader.source_to_code(source, loader.path))
            self.has_news = True
        loader.code = marshal.loads(known[1])
        # As importlib does, since it may have been compiled in another folder.
        _imp._fix_co_filename(loader.code, loader.path)  # type: ignore[attr-defined]
        return spec_from_file_location(name, loader.path, loader=loader)

    def save(self) -> None:
        if self.has_news:
            write(self.file, self.known)

    def save_on_node(self) -> None:
        """Only beside a state: not before there is one, and not after its removal."""
        if os.path.exists(os.path.join(os.path.dirname(self.file), "state.json")):
            self.save()


class _Loader(SourceFileLoader):
    code: CodeType

    def get_data(self, path: str) -> Any:
        return _read_source(path)

    def get_code(self, fullname: str) -> CodeType:
        return self.code
