"""Lets vLLM's XFormers backend be imported where xformers is not installed.

Forks spell the backend's imports differently, so they cannot be edited. Placeholders satisfy them, and are withdrawn
at the end of that module, so that no other code takes xformers for installed.
"""

from __future__ import annotations

import importlib.util
import sys
import types

_INSTALLED = importlib.util.find_spec("xformers") is not None

_MODULES = ("xformers", "xformers.ops", "xformers.ops.fmha", "xformers.ops.fmha.attn_bias")


class _Missing:
    """Good for a type annotation and nothing else."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ModuleNotFoundError("This operation needs xformers, which is not installed.", name="xformers")


class _Placeholder(types.ModuleType):
    used = False

    def __getattr__(self, name: str) -> type[_Missing]:
        if name.startswith("__"):
            raise AttributeError(name)
        self.used = True
        return _Missing


def add_placeholders() -> None:
    if not _INSTALLED:
        sys.modules.update({name: _Placeholder(name) for name in _MODULES})


def remove_placeholders() -> bool:
    """Returns whether the backend has its kernel. A fork that brings its own needs no placeholder."""
    if _INSTALLED:
        return True
    placeholders = [sys.modules.pop(name) for name in _MODULES]
    return not any(placeholder.used for placeholder in placeholders)
