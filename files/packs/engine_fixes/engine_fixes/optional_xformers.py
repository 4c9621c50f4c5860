"""Lets vLLM's XFormers backend be imported where xformers is not installed.

Forks spell the backend's imports differently, so they cannot be edited. Placeholders satisfy them, and are withdrawn
at the end of that module, so that no other code takes xformers for installed.
"""

from __future__ import annotations

import importlib.util
import sys
import types

INSTALLED = importlib.util.find_spec("xformers") is not None

_MODULES = ("xformers", "xformers.ops", "xformers.ops.fmha", "xformers.ops.fmha.attn_bias")


class _Missing:
    """Good for a type annotation and nothing else."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ModuleNotFoundError("This operation needs xformers, which is not installed.", name="xformers")


class _Placeholder(types.ModuleType):
    def __getattr__(self, name: str) -> type[_Missing]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing


def add_placeholders() -> None:
    if not INSTALLED:
        sys.modules.update({name: _Placeholder(name) for name in _MODULES})


def remove_placeholders() -> None:
    if not INSTALLED:
        for name in _MODULES:
            del sys.modules[name]
